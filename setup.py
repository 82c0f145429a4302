"""Builds each pyx/NAME.pyx as ngpnet._runtime.NAME. Needs C++17, and nothing from CUDA."""

import os
import runpy
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

PYX = Path("pyx")
INCLUDE = Path("ngpnet/include")
STAGING = Path("build/cython")
GNU_FLAGS = ["-std=c++17", "-g0", "-fvisibility=hidden", "-pthread", "-O2"]
# Without errno and traps the compiler can vectorise; no result changes.
GNU_CPU_FLAGS = ["-O3", "-fno-math-errno", "-fno-trapping-math", "-Wno-psabi"]
MSVC_FLAGS = [
    *("/std:c++17", "/permissive-", "/Zc:lambda", "/utf-8", "/bigobj"),
    # Else a mutex crashes if the process already has an older msvcp140.dll than the compiler's.
    "/D_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR",
]
# Set by `make asan`. These flags come last, so they replace -g0 and the optimisation level.
SANITIZERS = os.environ.get("NGPNET_SANITIZE")
SANITIZER_FLAGS = [f"-fsanitize={SANITIZERS}", "-O1", "-g1"] if SANITIZERS else []
DIRECTIVES = {
    "language_level": 3,
    "auto_pickle": False,
    "autotestdict": False,
    # Only in this form does `__init__`, like the other methods, have a signature for `inspect`.
    "binding": False,
    "embedsignature": True,
    "embedsignature.format": "clinic",
}


def stage(name: str, text: str) -> Path:
    """Writes a file where Cython looks for it: at the path that its module's name gives."""
    staged = STAGING / "ngpnet" / "_runtime" / name
    staged.parent.mkdir(parents=True, exist_ok=True)
    if not staged.exists() or staged.read_text("utf-8") != text:
        staged.write_text(text, "utf-8")
    return staged


def declare_bindings() -> Path:
    """Repeats Python's `Binding` for Cython and for C++, and returns the header."""
    bindings = runpy.run_path("ngpnet/plan/program.py")["Binding"]
    names = ", ".join([*(f"BIND_{bindings(i).name}" for i in range(len(bindings))), "BIND_COUNT"])
    stage("bindings.pxd", f'cdef extern from "bindings.h":\n    enum:\n        {names}\n')
    return stage("bindings.h", f"#pragma once\nenum Binding {{ {names} }};\n")


def extension(source: Path, bindings: Path) -> Extension:
    headers = [*PYX.glob("*.h"), INCLUDE / "ngpnet.h", bindings]
    if source.stem in ("cpu", "draws", "lazy_adam"):
        headers += [*PYX.glob("cpu/*.h"), *Path("cuda_src/math").glob("*.cuh")]
    return Extension(
        f"ngpnet._runtime.{source.stem}",
        sources=[str(stage(source.name, source.read_text("utf-8")))],
        depends=list(map(str, headers)),
        include_dirs=[str(PYX), str(INCLUDE), str(bindings.parent), "cuda_src"],
        language="c++",
    )


class BuildWithFlags(build_ext):
    """Which compiler there is becomes known only here."""

    def build_extension(self, module: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            module.extra_compile_args = MSVC_FLAGS
        else:
            cpu_flags = GNU_CPU_FLAGS if module.name.endswith(".cpu") else []
            module.extra_compile_args = GNU_FLAGS + cpu_flags + SANITIZER_FLAGS
            module.extra_link_args = ["-pthread", *SANITIZER_FLAGS]
        super().build_extension(module)


for declarations in PYX.glob("*.pxd"):
    stage(declarations.name, declarations.read_text("utf-8"))
bindings = declare_bindings()

setup(
    packages=[*find_packages(include=["ngpnet*"]), "ngpnet.cuda_src"],
    package_dir={"ngpnet.cuda_src": "cuda_src"},
    package_data={
        "ngpnet": ["py.typed"],
        "ngpnet._runtime": ["*.pyi"],
        "ngpnet.cuda_src": ["**/*.cuh"],
        "ngpnet.include": ["*.h", "*.pxd"],
    },
    include_package_data=False,
    ext_modules=cythonize(
        [extension(source, bindings) for source in sorted(PYX.glob("*.pyx"))],
        include_path=[str(STAGING), str(INCLUDE)],
        compiler_directives=DIRECTIVES,
    ),
    cmdclass={"build_ext": BuildWithFlags},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
