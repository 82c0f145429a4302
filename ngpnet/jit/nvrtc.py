"""Compiles a kernel with NVRTC, which needs neither a driver nor a toolkit."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from ngpnet.errors import CudaError
from ngpnet.jit import disk_cache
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
        image = _compile(kernel, headers, flags, "PTX" if target.ptx else "CUBIN")
        disk_cache.store(key, image)
    return image


def resource_report(kernel: Kernel, target: Target) -> str:
    """What ptxas says of the kernel's registers, spills and stack."""
    flags = [*_flags(target), "--ptxas-options=-v"]
    if version() >= (12, 9):
        flags.append("--no-cache")  # a hit in NVRTC's own cache skips ptxas
    with _compiled(kernel, included_headers(kernel.source), flags) as program:
        return _log(program)


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def architectures() -> list[int]:
    return list(_call("nvrtcGetSupportedArchs")[0])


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


def _compile(kernel: Kernel, headers: Mapping[str, str], flags: list[str], product: str) -> bytes:
    def compile_here() -> bytes:
        with _compiled(kernel, headers, flags) as program:
            return _fetch(program, product)

    request = version(), _program_arguments(kernel, headers), _encoded(flags), product
    return compile_anywhere(compile_here, request)


def _program_arguments(kernel: Kernel, headers: Mapping[str, str]) -> tuple[Any, ...]:
    """NVRTC gets the headers' text, not their path, so it compiles just what the key covers."""
    source, file_name = _encoded([kernel.source, f"{kernel.name}.cu"])
    return source, file_name, len(headers), _encoded(headers.values()), _encoded(headers)


def _encoded(texts: Iterable[str]) -> list[bytes]:
    return [text.encode() for text in texts]


@contextmanager
def _compiled(kernel: Kernel, headers: Mapping[str, str], flags: list[str]) -> Iterator[Any]:
    (program,) = _call("nvrtcCreateProgram", *_program_arguments(kernel, headers))
    try:
        try:
            _call("nvrtcCompileProgram", program, len(flags), _encoded(flags))
        except CudaError as error:
            raise CudaError(f"{kernel.name} did not compile: {error}\n{_log(program)}") from None
        yield program
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetch(program: Any, product: str) -> bytes:
    (size,) = _call(f"nvrtcGet{product}Size", program)
    contents = bytearray(size)
    _call(f"nvrtcGet{product}", program, contents)
    return bytes(contents)


def _log(program: Any) -> str:
    return _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")


def _call(function: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_library(), function)(*arguments)
    if status:
        raise CudaError(f"{function} failed with {status.name}")
    return list(results)


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # its class depends on the version of cuda-bindings
        raise CudaError(f"NVRTC was not found: {INSTALL_ADVICE}") from error
    return nvrtc
