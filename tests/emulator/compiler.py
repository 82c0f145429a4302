"""Builds the emulator's runtime, and kernels for it, with the host's C++ compiler."""

import functools
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from ngpnet.jit.disk_cache import make_key
from ngpnet.jit.headers import included_headers
from ngpnet.plan.program import Kernel

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = ROOT / "build" / "emulator"
# The twin comes first, so that it is the `tile/ptx.cuh` that kernels find.
INCLUDE_PATH = (HERE / "twin", ROOT / "cuda_src", HERE / "runtime", ROOT / "pyx")

COMMON_FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", "-fno-exceptions"),
    "-nostdinc++",  # C's <math.h> parses ten times faster than C++'s
)
RUNTIME_FLAGS = ("-O3", "-fno-semantic-interposition", "-Werror=missing-field-initializers")
# -Og compiles as fast as -O0 here, and its kernels run faster.
KERNEL_FLAGS = (
    *("-Og", "-g1", "-DNGPNET_FN=inline", "-fwrapv", "-fvisibility=hidden", "-fno-plt"),
    *("-fsanitize=alignment,bounds", "-fno-sanitize-recover=all", "-Werror=return-type"),
    "-nostdlib",  # the runtime answers those checks, in place of the compiler's library
)


class HostCompileError(Exception):
    """The host compiler rejected a source."""


def build_runtime() -> Path:
    """The shared library that holds the fibers, the instructions and the driver table."""
    sources = sorted((HERE / "runtime").glob("*.cpp"))
    unit = "".join(f'#include "{source.name}"\n' for source in sources)
    return _build("runtime", unit, RUNTIME_FLAGS, ("-ldl", "-pthread"))


def build_kernel(kernel: Kernel, *more_flags: str) -> Path:
    """A shared library whose `ngpnet_entry` runs one thread of `kernel`."""
    exported = '\nextern "C" __attribute__((visibility("default")))'
    entry = (
        f"{exported} void ngpnet_entry(void** arguments) "
        f"{{ ngpnet::emulator::call_kernel({kernel.name}, arguments); }}"
        f"{exported} const int ngpnet_argument_bytes = "
        f"ngpnet::emulator::argument_bytes({kernel.name});\n"
    )
    libraries = (str(build_runtime()), "-lm", "-lc", "-lgcc")
    return _build(kernel.name, kernel.source + entry, KERNEL_FLAGS + more_flags, libraries)


def _build(name: str, source: str, flags: tuple[str, ...], libraries: tuple[str, ...]) -> Path:
    if os.environ.get("WITHOUT_EMULATOR"):
        pytest.skip("needs the emulator")
    import fcntl  # only here, so that Windows can import the tests that use the emulator

    command = [*_compiler(), *COMMON_FLAGS, *flags, *(f"-I{folder}" for folder in INCLUDE_PATH)]
    texts = source + _own_sources()
    key = make_key([_compiler_version(), *command, texts, *included_headers(texts).values()])
    library = CACHE / f"{name}-{key[:20]}.so"
    if library.exists():
        return library

    # The source stays beside the library, for the line numbers in errors. It is also the lock
    # that stops two test processes from doing the same work.
    CACHE.mkdir(parents=True, exist_ok=True)
    unit, unfinished = library.with_suffix(".cpp"), library.with_suffix(".unfinished")
    with unit.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            unit.write_text(source)
            command += [str(unit), "-o", str(unfinished), *libraries]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode:
                raise HostCompileError(f"{name} does not compile:\n{result.stderr}")
            unfinished.replace(library)
    return library


@functools.cache
def _own_sources() -> str:
    patterns = ("twin/*.h", "twin/tile/*.cuh", "runtime/*")
    paths = sorted(path for pattern in patterns for path in HERE.glob(pattern))
    return "".join(path.read_text() for path in (*paths, ROOT / "pyx" / "driver_table.h"))


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


@functools.cache
def _compiler_version() -> str:
    return subprocess.check_output([*_compiler(), "--version"], text=True)
