"""Checks that the installed ngpnet holds what this checkout says it should, and works alone."""

import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import ngpnet
from ngpnet import __main__ as self_check
from ngpnet import jit
from ngpnet.plan.program import Kernel

CHECKOUT = Path(__file__).resolve().parents[2]
PACKAGE = Path(ngpnet.__file__).resolve().parent


def check_files():
    sources = {
        PACKAGE / path.relative_to(CHECKOUT / "ngpnet"): path
        for pattern in ("*.py", "*.pyi", "py.typed", "*.h", "*.pxd")
        for path in (CHECKOUT / "ngpnet").rglob(pattern)
    }
    for header in (CHECKOUT / "cuda_src").rglob("*.cuh"):
        sources[PACKAGE / header.relative_to(CHECKOUT)] = header
    for installed, source in sources.items():
        assert installed.read_bytes() == source.read_bytes(), f"{installed} is stale"

    for module in (CHECKOUT / "pyx").glob("*.pyx"):
        built = PACKAGE / f"_runtime/{module.stem}{EXTENSION_SUFFIXES[0]}"
        assert built.is_file(), f"{module.name} was not built"
        assert (PACKAGE / f"_runtime/{module.stem}.pyi").is_file(), f"{module.name} has no stub"
    assert Path(ngpnet.get_include()).resolve() == PACKAGE / "include"
    assert jit.SOURCE_DIRECTORY == PACKAGE / "cuda_src"


def check_that_nvrtc_finds_the_headers():
    source = '#include "device/field.cuh"\nextern "C" __global__ void empty() {}\n'
    assert "empty" in jit.resource_report(Kernel("empty", source, 32), jit.Target(80))


if __name__ == "__main__":
    assert PACKAGE != CHECKOUT / "ngpnet", "this is the checkout, not an installed package"
    check_files()
    check_that_nvrtc_finds_the_headers()
    sys.exit(self_check.main())
