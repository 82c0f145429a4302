"""Each way through the tutorial gives the results that its comments promise."""

import re
import subprocess

import pytest

import ngpnet
from tests.docs.pages import ROOT, run_samples, samples_of
from tests.extensions.test_device_source import nvrtc_errors

PAGE = ROOT / "docs" / "tutorial.md"
TASK, WITHOUT_A_FRAMEWORK, WITH_PYTORCH, LOADING, FROM_C, INSIDE_A_KERNEL = samples_of(PAGE)
(C_SOURCE,), (KERNEL,), (_, BUILD) = (samples_of(PAGE, language) for language in ("c", "cpp", "sh"))
FIND_INCLUDE = "$(python -c 'import ngpnet; print(ngpnet.get_include())')"


def printed_numbers(samples, folder, device):
    printed = run_samples(samples, folder, device)
    return {name: float(number) for name, number in re.findall(r"^(.+) (\S+)$", printed, re.M)}


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("training", [WITHOUT_A_FRAMEWORK, WITH_PYTORCH], ids=["numpy", "torch"])
def test_the_ring_is_fitted_and_c_evaluates_it(training, device, tmp_path):
    (tmp_path / "evaluate.c").write_text(C_SOURCE)
    build = BUILD.replace(FIND_INCLUDE, ngpnet.get_include())  # `python` may be another one
    subprocess.run(build, shell=True, cwd=tmp_path, check=True)
    printed = printed_numbers([TASK, training, LOADING, FROM_C], tmp_path, device)
    assert printed["mean error"] < 0.005
    assert printed["mean slope"] == pytest.approx(1, abs=0.1)
    assert printed["mean error from C"] == pytest.approx(printed["mean error"], abs=2e-4)


@pytest.mark.backends("cuda")
def test_the_kernel_moves_points_onto_the_ring(device, tmp_path):
    pytest.importorskip("cupy")
    (tmp_path / "project.cu").write_text(KERNEL)
    samples = [TASK, WITHOUT_A_FRAMEWORK, LOADING, INSIDE_A_KERNEL]
    assert printed_numbers(samples, tmp_path, device)["median distance after projecting"] < 0.01


@pytest.mark.parametrize("architecture", [75, 90])
def test_the_kernel_compiles_and_needs_no_opt_in_to_shared_memory(architecture):
    task = {}
    exec(TASK, task)
    field = ngpnet.Field(3, 1, task["encoding"], task["network"], device="cpu")
    assert nvrtc_errors(field.device_source("Sdf") + KERNEL, f"-arch=sm_{architecture}") == ""
    assert field.device_shared_bytes(4) <= 48 * 1024
    compile(INSIDE_A_KERNEL, PAGE, "exec")
