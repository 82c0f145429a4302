"""The examples that use ngpnet from other CUDA code."""

import os
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ngpnet
from tests.field.cases import IMAGE_FIELD, over
from tests.field.subject import Subject

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.backends("cuda")


@pytest.fixture
def run(device, monkeypatch, capsys):
    def printed_by(script, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return printed_by


def numbers(pattern, printed):
    return [float(found) for found in re.findall(pattern, printed)]


def test_the_extension_trains_and_its_gradient_equals_the_adapters(run, monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    if not (torch.cuda.is_available() and shutil.which("nvcc") and shutil.which("ninja")):
        pytest.skip("needs a CUDA build of PyTorch, nvcc and ninja")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    printed = run("extension/train.py", "--steps", 100)
    in_python, in_cpp = (numbers(r"loss (\S+)", part) for part in printed.split("In C++:"))
    assert max(in_python[-1], in_cpp[-1]) < in_python[0] / 1000
    assert numbers(r"adapter's by (\S+)", printed)[0] < 1e-3


def test_both_sphere_tracers_see_the_shape(run, tmp_path):
    pytest.importorskip("cupy")
    printed = run("sphere_trace.py", "--size", 256, "--steps", 600, "--out", tmp_path / "out.png")
    assert numbers(r"agree on (\S+)%", printed)[0] > 99.5
    assert numbers(r"(\S+)x as fast", printed)[0] > 0
    with Image.open(tmp_path / "out.png") as written:
        picture = np.asarray(written)
    assert (picture != 255).any(axis=2).mean() == pytest.approx(0.37, abs=0.02)
    # In the middle of the picture, the ball faces the eye.
    normal = picture[120:136, 120:136].mean(axis=(0, 1)) / 127.5 - 1
    np.testing.assert_allclose(normal, [0, 0.6, 0.8], atol=0.15)


def test_the_cupy_loop_learns(run):
    pytest.importorskip("cupy")
    first, *_, last = numbers(r"loss (\S+)", run("cupy_pointers.py", "--steps", 150))
    assert last < first / 100


@over(IMAGE_FIELD)
def test_jax_arrays_serve_as_every_input(case, device, backend):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    subject = Subject(case, device, backend)
    batch = subject.batch(257)
    x, params, dy, ddx, ddparams = (
        2 * jax.numpy.asarray(np.float32(values) / 2)
        for values in (batch.x, batch.params, batch.dy, batch.ddx, batch.ddparams)
    )
    results = {"dx": x.shape, "dparams": params.shape, "ddy": dy.shape}
    results = {name: ngpnet.DeviceArray(shape, device=device) for name, shape in results.items()}
    subject.field.double_backward(257, x, params, dy, ddx=ddx, ddparams=ddparams, **results)
    results = {name: array.numpy() for name, array in results.items()}
    subject.assert_close(results, subject.expected_second_order(batch))
