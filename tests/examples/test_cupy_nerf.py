"""The radiance field without a framework. Without a GPU its kernels run on the host."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.examples import host_cupy
from tests.extensions.test_device_source import nvrtc_errors

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {"MOST_STEPS": 64, "MOST_MARCHED": 2**13, "MOST_KEPT": 2**12, "GRID": 16, "PROBES": 512}

pytestmark = pytest.mark.posix


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    yield lambda: importlib.import_module("cupy_nerf")
    sys.modules.pop("cupy_nerf", None)


@pytest.fixture
def on_host(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", host_cupy)
    example = load()
    example.DEVICE, example.as_graph = "cpu", lambda work, _stream: work
    example.SIZES |= SIZES
    example.SETTINGS["STEP"] = 1 / 32
    example.GRID |= {"n_levels": 2, "log2_hashmap_size": 15, "max_resolution": 32}
    return example


@pytest.fixture
def run(monkeypatch, capsys):
    def psnr_of(example, *arguments):
        monkeypatch.setattr(sys, "argv", ["cupy_nerf.py", *map(str, arguments)])
        example.main()
        return float(re.search(r"PSNR (\S+) dB", capsys.readouterr().out)[1])

    return psnr_of


def test_nvrtc_compiles_its_kernels(on_host):
    assert nvrtc_errors(on_host.kernel_source(4.0), "-default-device", "-arch=sm_75") == ""


def test_it_learns_the_balls_on_the_host(on_host, run):
    assert run(on_host, "--steps", 200, "--max-side", 24) > 17  # a blank picture has about 11
    assert Image.open("held_out.png").size == (24, 24)


@pytest.mark.backends("cuda")
def test_it_learns_the_balls_from_a_graph(device, load, run):
    pytest.importorskip("cupy")
    assert run(load(), "--steps", 1000, "--max-side", 200) > 27


@pytest.mark.parametrize("side", [1.0, 4.0])
def test_the_gradient_is_that_of_the_loss(on_host, side):
    views = on_host.built_in_scene(4).training
    with host_cupy.cuda.Stream() as stream:
        nerf = on_host.Nerf(views, side, 1, stream)
    nerf.counts[2], rng = 1, np.random.default_rng(0)
    nerf.rays[0] = nerf.pixels[5]
    nerf.sample(nerf.counts, nerf.rays, nerf.params.data.ptr)
    n = nerf.counts[0]
    outputs, change = rng.random((n, 4)), rng.normal(size=(n, 4))

    def loss_at(values):
        nerf.outputs[:n], nerf.loss[0], nerf.counts[1] = values, 0, 0
        samples = nerf.spans, nerf.inputs, nerf.outputs, nerf.lengths
        results = nerf.kept, nerf.gradients, nerf.loss
        nerf.launch("differentiate", 1, nerf.counts, nerf.rays, *samples, *results)
        return float(nerf.loss[0])

    slope = (loss_at(outputs + 0.01 * change) - loss_at(outputs - 0.01 * change)) / 0.02
    loss_at(outputs)
    assert nerf.counts[1] == n > 20
    assert float((nerf.gradients[:n] * change).sum()) == pytest.approx(slope, rel=1e-2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "is no transforms.json"),
        ("{}", "lacks the key 'frames'"),
        ('{"frames": [{"file_path": "gone.png"}]}', "lists no picture that exists"),
    ],
)
def test_a_bad_scene_gets_one_line(on_host, run, text, cause):
    Path("transforms.json").write_text(text)
    with pytest.raises(SystemExit, match=rf"\A[^\n]*{cause}[^\n]*\Z"):
        run(on_host, "transforms.json")
