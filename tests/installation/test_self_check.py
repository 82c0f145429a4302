"""`python -m ngpnet`, on this machine and on imitations of broken ones."""

import subprocess
import sys
from enum import IntEnum
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ngpnet
from ngpnet import __main__ as self_check
from ngpnet.jit import gpu, nvrtc, remedies


@pytest.fixture
def report(capsys, monkeypatch, tmp_path):
    """Runs the self-check, and gives its exit status and its lines by their first word."""
    monkeypatch.setenv("NGPNET_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("NGPNET_ARCHITECTURE", raising=False)
    monkeypatch.setattr(gpu, "is_present", gpu.is_present.__wrapped__)
    monkeypatch.setattr(gpu, "_driver", failing("no device", 100))
    monkeypatch.setattr(remedies, "torch_cuda", lambda: None)
    monkeypatch.setattr(self_check, "find_spec", lambda name: None)

    def run():
        status = self_check.main()
        lines = filter(None, capsys.readouterr().out.splitlines())
        return status, dict(line.split(maxsplit=1) for line in lines)

    return run


def failing(message, code=None):
    def fail():
        raise ngpnet.CudaError(message, code)

    return fail


def imitate_card(monkeypatch, major, minor, driver):
    """A driver that answers questions about one card, and a model that stops at those."""
    attributes = {
        "COMPUTE_CAPABILITY_MAJOR": major,
        "COMPUTE_CAPABILITY_MINOR": minor,
        "MULTIPROCESSOR_COUNT": 40,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 2**16,
        "L2_CACHE_SIZE": 2**22,
    }
    library = SimpleNamespace(
        CUdevice_attribute=IntEnum(
            "Attribute", {f"CU_DEVICE_ATTRIBUTE_{name}": v for name, v in attributes.items()}
        ),
        cuDriverGetVersion=lambda: (0, driver),
        cuDeviceGetCount=lambda: (0, 1),
        cuDeviceGet=lambda ordinal: (0, ordinal),
        cuDeviceGetName=lambda size, device: (0, b"Some Card\0".ljust(size)),
        cuDeviceGetAttribute=lambda key, device: (0, key),
    )

    def model(*arguments, device):
        if device != "cpu":
            gpu.describe(0)
        return ngpnet.Model(*arguments, device="cpu")

    monkeypatch.setattr(gpu, "_driver", lambda: library)
    monkeypatch.setattr(self_check, "Model", model)


@pytest.mark.backends("cpu", "cuda")
def test_the_command_trains_on_this_machine(backend):
    command, root = [sys.executable, "-m", "ngpnet"], Path(ngpnet.__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    assert any(s.startswith(backend) and "took the error" in s for s in done.stdout.splitlines())


@pytest.fixture
def install_torch(report, monkeypatch, tmp_path):
    """Makes `import torch` run `code`, in the processes that start from now on."""

    def install(code):
        (tmp_path / "torch.py").write_text(f"__version__ = '2.4.0'\n{code}")
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(ngpnet.__file__).parents[1]}")
        monkeypatch.setattr(self_check, "find_spec", lambda name: name == "torch")

    return install


def test_the_nvrtc_that_pytorch_loads_is_reported_too(report, install_torch, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    install_torch("import ngpnet.jit; ngpnet.jit.nvrtc.version = lambda: (12, 1)")
    status, lines = report()
    assert status == 0
    assert lines["NVRTC"].startswith("13.0")
    assert lines["torch"].startswith("2.4.0; a script that imports it first gets NVRTC: 12.1")


def test_an_nvrtc_of_pytorchs_that_the_card_cannot_use_fails(report, install_torch):
    install_torch(
        "import pytest, ngpnet.jit\n"
        "from tests.installation.test_self_check import imitate_card\n"
        "imitate_card(pytest.MonkeyPatch(), 8, 6, driver=13000)\n"
        "ngpnet.jit.nvrtc.version = lambda: (11, 8)"
    )
    status, lines = report()
    assert (status, lines["Failed:"]) == (1, "torch.")
    assert "NVRTC 11.8 is older" in lines["torch"]


def test_an_old_nvrtc_is_only_a_warning_without_a_card(report, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 0))
    status, lines = report()
    assert (status, lines["NVRTC"]) == (0, "12.0, but a GPU needs 12.1 or later")


def test_the_cpu_needs_neither_driver_nor_nvrtc(report, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", failing("NVRTC was not found"))
    status, lines = report()
    assert status == 0
    assert "no GPU is visible" in lines["driver"]
    assert "ngpnet[cu13]" in lines["NVRTC"]


def test_a_card_is_named(report, monkeypatch):
    imitate_card(monkeypatch, 8, 6, driver=13020)
    status, lines = report()
    assert status == 0
    assert lines["driver"] == "CUDA 13.2, GPUs: 1"
    assert lines["cuda:0"].startswith("Some Card, sm_86: 100 steps")


def test_a_broken_driver_fails_but_the_report_goes_on(report, monkeypatch):
    monkeypatch.setattr(gpu, "_driver", failing("the driver did not start", 803))
    status, lines = report()
    assert (status, lines["Failed:"]) == (1, "driver.")
    assert "did not start" in lines["driver"]
    assert "took the error" in lines["cpu"]


def test_a_card_needs_nvrtc(report, monkeypatch):
    imitate_card(monkeypatch, 8, 6, driver=13000)
    monkeypatch.setattr(nvrtc, "_library", failing("NVRTC was not found"))
    status, lines = report()
    assert (status, lines["Failed:"]) == (1, "NVRTC, cuda:0.")


@pytest.mark.parametrize(
    ("major", "driver", "remedy"), [(7, 13000, 'device="cpu"'), (8, 12080, "ngpnet[cu12]")]
)
def test_an_old_card_or_driver_gets_its_remedy(report, monkeypatch, major, driver, remedy):
    imitate_card(monkeypatch, major, 0, driver)
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    status, lines = report()
    assert status == 1
    assert lines["cuda:0"].startswith(f"FAILED: Some Card, sm_{major}0")
    assert remedy in lines["cuda:0"]


def test_the_cache_is_measured_and_left_as_it_was(report, tmp_path):
    (tmp_path / "entry").write_bytes(bytes(2**19))
    assert report()[1]["cache"] == f"{tmp_path}, kernels: 1, 0.5 MiB"
    assert [path.name for path in tmp_path.iterdir()] == ["entry"]


def test_an_unusable_cache_is_only_a_warning(report, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NGPNET_CACHE_DIR", str(tmp_path / "file" / "cache"))
    status, lines = report()
    assert status == 0
    assert "Set NGPNET_CACHE_DIR" in lines["cache"]


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_model_that_does_not_learn_fails(report, monkeypatch, value):
    monkeypatch.setattr(ngpnet.Model, "__call__", lambda self, x: np.full((len(x), 1), value))
    status, lines = report()
    assert (status, lines["Failed:"]) == (1, "cpu.")
