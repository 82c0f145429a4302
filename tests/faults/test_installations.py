"""A missing or unsuitable driver, NVRTC or card is an error that gives the remedy."""

import functools
import sys
from enum import IntEnum
from types import SimpleNamespace

import numpy as np
import pytest

import ngpnet
from ngpnet.jit import gpu, nvrtc, remedies, system

ORDINAL = 99  # of the imitated card, since a real one may be open already
LINUX = ("dev/nvidia0",)
WSL = ("dev/dxg", "usr/lib/wsl/lib/libcuda.so.1")
CONTAINER_IN_WSL = ("dev/dxg", "usr/lib/wsl/drivers/nv_dispi.inf_amd64_0/libcuda.so.1.1")
WSL_WITHOUT_NVIDIA = ("dev/dxg", "usr/lib/wsl/lib/libdxcore.so")
WINDOWS = ("Windows/System32/nvcuda.dll",)
FOR_CUDA_11 = r'PyTorch for CUDA 11 .* "ngpnet\[cu12\]" "cuda-bindings==12\.9\.4"$'
Result = IntEnum(
    "Result", {"NOT_INITIALIZED": 3, "STUB_LIBRARY": 34, "NO_DEVICE": 100, "DRIVER_MISMATCH": 803}
)


def missing_library(*_):
    raise RuntimeError("dlopen failed")


def driver_bindings(cuda, architecture, status, lacks):
    answers = {
        "COMPUTE_CAPABILITY_MAJOR": architecture // 10,
        "COMPUTE_CAPABILITY_MINOR": architecture % 10,
        "MULTIPROCESSOR_COUNT": 40,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 2**16,
        "L2_CACHE_SIZE": 2**22,
    }
    keys = {f"CU_DEVICE_ATTRIBUTE_{name}": answer for name, answer in answers.items()}
    bindings = SimpleNamespace(
        CUDA_VERSION=13050,
        CUdevice_attribute=SimpleNamespace(**keys),
        cuInit=lambda _: (status,),
        cuDriverGetVersion=lambda: (0, 1000 * cuda[0] + 10 * cuda[1]),
        cuCtxGetCurrent=lambda: (0, 1),
        cuCtxGetDevice=lambda: (0, ORDINAL),
        cuDeviceGetCount=lambda: (0, ORDINAL + 1),
        cuDeviceGet=lambda ordinal: (0, ordinal),
        cuDeviceGetAttribute=lambda key, _: (0, key),
    )
    for function in lacks if cuda else ("cuInit", "cuDriverGetVersion"):
        setattr(bindings, function, missing_library)
    return bindings


def nvrtc_bindings(version):
    return SimpleNamespace(
        nvrtcVersion=(lambda: (0, *version)) if version else missing_library,
        nvrtcGetSupportedArchs=lambda: (0, [75, 80, 86, 89, 90, 100, 120]),
    )


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Puts an imitation of cuda-bindings in place, and makes ngpnet look at it afresh."""

    def install(
        driver=(13, 0), compiler=(13, 0), card=90, status=0, lacks=(), torch=None, files=LINUX
    ):
        bindings = SimpleNamespace(
            driver=driver_bindings(driver, card or 0, status, lacks), nvrtc=nvrtc_bindings(compiler)
        )
        monkeypatch.setitem(sys.modules, "cuda.bindings", bindings)
        monkeypatch.setattr(remedies, "torch_cuda", lambda: torch)
        monkeypatch.setattr(system, "ROOT", tmp_path)
        monkeypatch.setenv("SYSTEMROOT", str(tmp_path / "Windows"))
        for name in files if card else ():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("NGPNET_ARCHITECTURE", raising=False)
        for module, name in [(gpu, "is_present"), (gpu, "_start_driver"), (nvrtc, "_library")]:
            monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))

    return install


@pytest.mark.parametrize(("driver", "graphs_version"), [((12, 2), 0), ((12, 3), 12030)])
def test_a_driver_is_asked_only_for_functions_that_it_has(install, driver, graphs_version):
    install(driver=driver)
    sys.modules["cuda.bindings"].driver.cuGetProcAddress = lambda _, version, __: (0, version, 0)
    table = zip(gpu.DRIVER_FUNCTIONS.split(), gpu.driver_table.__wrapped__(), strict=True)
    versions = {(name.startswith("cuGraph"), address) for name, address in table}
    assert versions == {(False, 12000), (True, graphs_version)}


def identity(device):
    return ngpnet.Model(1, encoding={"otype": "Identity"}, device=device)


def assert_the_cpu_works(device):
    model, x = identity(device), np.float32([[0.25], [0.5]])
    assert model.field.device == "cpu"
    np.testing.assert_array_equal(model(x), x)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"driver": None, "compiler": None, "card": None}, "no NVIDIA driver was found"),
        ({"status": Result.STUB_LIBRARY, "card": None}, "STUB_LIBRARY"),
        ({"status": Result.NO_DEVICE}, "NO_DEVICE"),
        ({"driver": None, "files": WSL_WITHOUT_NVIDIA}, "no NVIDIA driver was found"),
        ({"status": Result.NO_DEVICE, "files": WSL_WITHOUT_NVIDIA}, "NO_DEVICE"),
    ],
)
def test_without_a_gpu_the_default_is_the_cpu_and_cuda_is_refused(install, machine, cause):
    install(**machine)
    assert_the_cpu_works(None)
    with pytest.raises(ngpnet.CudaError, match=f'{cause}.*device="cpu"'):
        identity("cuda")


@pytest.mark.parametrize("named", [None, "cuda", f"cuda:{ORDINAL}"])
@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"driver": None}, "no NVIDIA driver was found .*: install one"),
        ({"driver": None, "files": WINDOWS}, "no NVIDIA driver was found .*: install one"),
        ({"status": Result.DRIVER_MISMATCH}, r"driver did not start \(DRIVER_MISMATCH\)"),
        ({"status": Result.NOT_INITIALIZED}, 'forked .* "spawn"'),
        ({"driver": (11, 8)}, r"driver is for CUDA 11\.8: update it"),
        ({"compiler": None, "driver": (12, 4)}, r'NVRTC was not found.*"ngpnet\[cu12\]"$'),
        ({"compiler": None, "driver": (13, 0)}, r'NVRTC was not found.*"ngpnet\[cu13\]"$'),
        ({"compiler": None, "driver": (14, 0)}, r'NVRTC was not found.*"ngpnet\[cu13\]"$'),
        ({"driver": (12, 8)}, r'NVRTC 13\.0 is newer .* uninstall .*"ngpnet\[cu12\]"$'),
        ({"driver": (12, 8), "torch": 12}, "is newer .* run: pip uninstall nvidia-cuda-nvrtc$"),
        ({"driver": (12, 8), "torch": 13}, "is newer .* install a PyTorch for CUDA 12$"),
        ({"compiler": (12, 0)}, r'NVRTC 12\.0 is older than the 12\.1 .*"ngpnet\[cu13\]"$'),
        ({"compiler": (11, 8)}, rf"NVRTC 11\.8 is older .*{FOR_CUDA_11}"),
        ({"compiler": None, "torch": 11}, f"NVRTC was not found.*{FOR_CUDA_11}"),
        ({"driver": (12, 4), "lacks": ["cuInit"]}, r'13\.5 finds no cuInit .*bindings==12\.\*"$'),
        ({"driver": (12, 4), "lacks": ["cuDeviceGet"]}, r'no cuDeviceGet .*bindings==12\.\*"$'),
        ({"driver": (12, 4), "lacks": ["cuInit"], "torch": 13}, "a PyTorch for CUDA 12$"),
        ({"lacks": ["cuDeviceGet"]}, r"no cuDeviceGet .* CUDA 13\.0: update the driver$"),
        ({"driver": None, "files": WSL}, "no NVIDIA driver was found .* WSL2"),
        ({"driver": None, "files": CONTAINER_IN_WSL}, "no NVIDIA driver was found .* WSL2"),
        ({"status": Result.STUB_LIBRARY, "files": WSL}, "STUB_LIBRARY.* WSL2"),
        ({"status": Result.NO_DEVICE, "files": WSL}, "NO_DEVICE.*/usr/lib/wsl/lib"),
        ({"card": 70}, 'is sm_70, but ngpnet needs sm_75 .*device="cpu"'),
        ({"card": 61, "compiler": None, "driver": (12, 2)}, "is sm_61"),
    ],
)
def test_an_unusable_gpu_is_an_error_and_never_a_silent_cpu(install, machine, message, named):
    install(**machine)
    with pytest.raises(ngpnet.CudaError, match=message):
        identity(named)
    assert_the_cpu_works("cpu")


@pytest.mark.parametrize("files", [LINUX, WSL])
@pytest.mark.parametrize("machine", [{"driver": None}, {"status": Result.NO_DEVICE}])
def test_a_hidden_card_means_the_cpu(install, monkeypatch, machine, files):
    install(**machine, files=files)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert_the_cpu_works(None)


def test_broken_bindings_are_not_blamed_on_the_driver(install, monkeypatch):
    install()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(ngpnet.CudaError, match=r"cuda-bindings does not import .*: reinstall it"):
        identity(None)


def test_bindings_newer_than_the_driver_serve_while_they_find_every_function(install):
    install(driver=(12, 4), compiler=(12, 4))
    assert gpu.describe(ORDINAL)[0].architecture == 90
