"""Asks the driver, through cuda-bindings, what it drives and what a `Device` is made of."""

import os
from array import array
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ngpnet.errors import CudaError
from ngpnet.jit import nvrtc, remedies, system
from ngpnet.jit.targets import choose_target
from ngpnet.plan.program import Kernel
from ngpnet.plan.request import DeviceLimits

# The members of DriverTable in pyx/driver_table.h, in order.
DRIVER_FUNCTIONS = """
    cuGetErrorName cuGetErrorString
    cuDevicePrimaryCtxRetain cuCtxGetCurrent cuCtxPushCurrent cuCtxPopCurrent cuCtxSynchronize
    cuModuleLoadData cuModuleGetFunction cuFuncSetAttribute cuLaunchKernelEx
    cuMemAlloc cuMemFree cuMemcpyAsync cuMemsetD8Async cuPointerGetAttribute
    cuMemPoolCreate cuMemPoolSetAttribute cuMemAllocFromPoolAsync cuMemFreeAsync cuMemPoolTrimTo
    cuStreamCreate cuStreamDestroy cuStreamSynchronize cuStreamQuery cuStreamWaitEvent
    cuStreamIsCapturing cuThreadExchangeStreamCaptureMode
    cuEventCreate cuEventDestroy cuEventRecord cuEventQuery
    cuGraphCreate cuGraphDestroy cuGraphAddKernelNode cuGraphAddDependencies
    cuGraphInstantiateWithFlags cuGraphExecDestroy cuGraphExecKernelNodeSetParams cuGraphLaunch
"""
_TABLE_VERSION, _GRAPHS_VERSION = 12000, 12030  # fix the signatures, whatever the driver's version
_LEGACY_STREAM = 1  # CU_GET_PROC_ADDRESS_LEGACY_STREAM: handle 0 is the default stream
_NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE = 3, 34, 100

_CPU_ADVICE = 'pass device="cpu" to work without a GPU'
FORK_ADVICE = (
    "CUDA does not work in a process that was forked after its parent had used it; "
    'start processes with multiprocessing\'s "spawn" method'
)


@cache
def is_present() -> bool:
    """Whether this process may use a GPU. If it has one that does not work, this raises."""
    try:
        _driver()
    except CudaError as error:
        if error.code == _NO_DEVICE:
            # Under WSL2 it is also the answer of a Linux driver that hides Windows' own.
            if system.has_wsl_card() and "CUDA_VISIBLE_DEVICES" not in os.environ:
                raise
            return False
        if error.code in (None, _STUB_LIBRARY) and not system.card_is_visible():
            return False
        raise
    return True


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    return _decoded(*_call("cuDriverGetVersion"))


def card_names() -> list[str]:
    """Each GPU's model and architecture, by ordinal."""
    names = []
    for ordinal in range(_call("cuDeviceGetCount")[0]):
        (padded,) = _call("cuDeviceGetName", 256, *_call("cuDeviceGet", ordinal))
        model = padded.partition(b"\0")[0].decode(errors="replace")
        names.append(f"{model}, sm_{_limits(ordinal).architecture}")
    return names


def current_ordinal() -> int:
    (context,) = _call("cuCtxGetCurrent")
    return int(_call("cuCtxGetDevice")[0]) if int(context) else 0


@cache
def driver_table() -> "array[int]":
    return array("Q", map(_address_of, DRIVER_FUNCTIONS.split()))


def _address_of(function: str) -> int:
    version = _GRAPHS_VERSION if function.startswith("cuGraph") else _TABLE_VERSION
    if version == _GRAPHS_VERSION and driver_version() < _decoded(version):
        return 0
    address, *_ = _call("cuGetProcAddress", function.encode(), version, _LEGACY_STREAM)
    if not address:
        raise CudaError(f"the NVIDIA driver has no {function}: update it")
    return int(address)


def describe(ordinal: int) -> tuple[DeviceLimits, Callable[[Kernel], bytes]]:
    """What plans may assume of a GPU, and the function that compiles for it."""
    (count,) = _call("cuDeviceGetCount")
    if ordinal >= count:
        raise ValueError(f"device is cuda:{ordinal}, but the last GPU is cuda:{count - 1}")
    limits, target = choose_target(_limits(ordinal), driver_version())
    return limits, partial(nvrtc.compile_kernel, target=target)


def _limits(ordinal: int) -> DeviceLimits:
    (device,) = _call("cuDeviceGet", ordinal)

    def attribute(name: str) -> int:
        key = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", key, device)[0])

    major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    return DeviceLimits(
        architecture=10 * major + minor,
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
    )


def _call(function: str, *arguments: Any) -> list[Any]:
    driver = _driver()
    try:
        status, *results = getattr(driver, function)(*arguments)
    except RuntimeError as error:
        raise _unreachable(driver, function) from error
    if status:
        raise CudaError(f"{function} failed with {status.name}", int(status))
    return list(results)


def _driver() -> Any:
    driver, process = _start_driver()
    if process != os.getpid():
        raise CudaError(FORK_ADVICE, _NOT_INITIALIZED)
    return driver


@cache
def _start_driver() -> tuple[Any, int]:
    """The bindings, and the process in which they work."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise CudaError(
            f"cuda-bindings does not import ({error}): reinstall it, or {_CPU_ADVICE}"
        ) from error
    try:
        (status,) = driver.cuInit(0)
    except Exception as error:  # its class depends on the version of cuda-bindings
        raise _unreachable(driver, "cuInit") from error
    if status:
        message = f"the NVIDIA driver did not start ({status.name}); {_CPU_ADVICE}"
        if status == _NOT_INITIALIZED:  # as when the parent used CUDA through another library
            raise CudaError(f"{message}. {FORK_ADVICE}", int(status))
        raise CudaError(_with_wsl_advice(message), int(status))
    return driver, os.getpid()


def _unreachable(driver: Any, function: str) -> CudaError:
    """Why the bindings found no `function`. Newer ones than the driver work until this happens."""
    try:
        version = _decoded(driver.cuDriverGetVersion()[1])
    except Exception:
        message = f"no NVIDIA driver was found for CUDA 12 or later: install one, or {_CPU_ADVICE}"
        return CudaError(_with_wsl_advice(message))
    bindings = _decoded(driver.CUDA_VERSION)
    is_too_new = bindings[0] > version[0] >= 12
    return CudaError(
        f"cuda-bindings {remedies.dotted(bindings)} finds no {function} in the driver for CUDA "
        f"{remedies.dotted(version)}: "
        + (remedies.for_new_bindings(version) if is_too_new else "update the driver")
    )


def _with_wsl_advice(message: str) -> str:
    return f"{message}. {system.WSL_ADVICE}" if system.has_wsl_card() else message


def _decoded(version: int) -> tuple[int, int]:
    return version // 1000, version % 1000 // 10
