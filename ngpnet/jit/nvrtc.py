"""Compiles a kernel with NVRTC, which needs neither a driver nor a toolkit."""

import os
from dataclasses import dataclass
from functools import cache

from ngpnet.errors import CudaError
from ngpnet.jit import disk_cache
from ngpnet.jit.compilation import Nvrtc, as_text
from ngpnet.jit.headers import included_headers
from ngpnet.jit.helpers import compile_anywhere
from ngpnet.plan.program import Kernel

INSTALL_ADVICE = (
    "install ngpnet with the extra that matches the CUDA version which nvidia-smi shows, "
    "ngpnet[cu12] or ngpnet[cu13]"
)


@dataclass(frozen=True)
class Target:
    architecture: int  # 75 for sm_75
    ptx: bool = False  # leave the last step to the driver, for a card of this or any later kind

    @property
    def name(self) -> str:
        if self.ptx:
            return f"compute_{self.architecture}"
        return "sm_90a" if self.architecture == 90 else f"sm_{self.architecture}"  # a: wgmma


def compile_kernel(kernel: Kernel, target: Target) -> bytes:
    """The cubin or PTX of `kernel`, from the disk cache if it is there."""
    headers, flags = included_headers(kernel.source), _flags(target)
    key = disk_cache.make_key([str(version()), *flags, kernel.source, *headers, *headers.values()])
    image = disk_cache.load(key)
    if image is None:
        # NVRTC gets the headers' text, not their path, so it compiles just what the key covers.
        job = kernel.name, kernel.source, headers, flags, "PTX" if target.ptx else "CUBIN"
        image = compile_anywhere(lambda: _library().compile(*job), (version(), job))
        disk_cache.store(key, image)
    return image


def resource_report(kernel: Kernel, target: Target) -> str:
    """What ptxas says of the kernel's registers, spills and stack."""
    flags = [*_flags(target), "--ptxas-options=-v"]
    if version() >= (12, 9):
        flags.append("--no-cache")  # a hit in NVRTC's own cache skips ptxas
    headers = included_headers(kernel.source)
    return as_text(_library().compile(kernel.name, kernel.source, headers, flags, "ProgramLog"))


def version() -> tuple[int, int]:
    major, minor = _library().call("nvrtcVersion")
    return major, minor


def architectures() -> list[int]:
    return list(_library().call("nvrtcGetSupportedArchs")[0])


def _flags(target: Target) -> list[str]:
    flags = [
        f"--gpu-architecture={target.name}",
        "--std=c++17",
        "--device-as-default-execution-space",
    ]
    if version() >= (12, 4):
        flags.append("--minimal")  # without textures and the device's runtime, it parses less
    if os.environ.get("NGPNET_LINE_INFO", "0") != "0":
        flags.append("--generate-line-info")
    return flags


@cache
def _library() -> Nvrtc:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # its class depends on the version of cuda-bindings
        raise CudaError(f"NVRTC was not found: {INSTALL_ADVICE}") from error
    return Nvrtc(nvrtc, CudaError)
