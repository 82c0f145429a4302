"""How to build for another platform on Linux x86-64, and how to run its Python here."""

import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.extensions.table import LINKING, PREBUILT

# Ours, since it runs setup.py, and so names the wheel.
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
ABI = PYTHON.replace(".", "")


@dataclass(frozen=True)
class Target:
    folder: Path  # holds all that is installed and built, with the target's Python in "python"
    tools: dict[str, str]  # each program that must be on the PATH, and its Debian packages
    conda_platform: str
    wheel_platforms: list[str]  # the first is that of our wheel
    pip_packages: list[str]
    site_packages: Path
    build_variables: dict[str, str]
    c_compiler: list[str]
    python: list[str | Path]
    run_variables: dict[str, str]
    selection: str  # of run_tests.py

    def run(self, *arguments: str | Path) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "NGPNET"))}
        environment = (
            inherited | {"NGPNET_CACHE_DIR": "kernels", PREBUILT: "."} | self.run_variables
        )
        # Through a pipe, as Wine's Python does not start on some other kinds of output.
        with subprocess.Popen(
            [*self.python, "-u", *arguments],
            cwd=self.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            while output := process.stdout.read1():
                sys.stdout.buffer.write(output)
                sys.stdout.flush()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)


def windows(folder: Path) -> Target:
    """Zig's clang stands in for MSVC: it gets Microsoft's dialect, and none of our GNU code."""
    python = folder / "python"
    zig, triple = [sys.executable, "-m", "ziglang"], "--target=x86_64-windows-gnu"
    compiler = shlex.join([*zig, "c++", triple])
    return Target(
        folder,
        tools={"wine": "wine wine64"},
        conda_platform="win-64",
        wheel_platforms=["win_amd64"],
        # Later safetensors call a function that Wine 8 lacks. pip reads markers for this system,
        # and so misses that pytest needs colorama.
        pip_packages=["safetensors==0.4.3", "colorama"],
        site_packages=python / "Lib/site-packages",
        build_variables={
            "CXX": compiler,
            "CXXFLAGS": f"-I{python}/include -DMS_WIN64 -DNGPNET_STANDARD_CXX -fms-extensions "
            "-Wno-nullability-completeness",
            "LDCXXSHARED": f"{compiler} -shared -s {python}/libs/python{ABI}.lib",
            "SETUPTOOLS_EXT_SUFFIX": f".cp{ABI}-win_amd64.pyd",
        },
        c_compiler=[*zig, "cc", triple],
        python=["wine", python / "python.exe"],
        run_variables={
            "WINEPREFIX": str(folder / "wine"),
            "WINEDEBUG": "-all",
            # Microsoft's own C library, which comes with that Python: NumPy 2 needs more than
            # Wine's has. Without its debugger, a crash ends the process instead of waiting.
            "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d",
        },
        selection="full",
    )


def arm(folder: Path) -> Target:
    python, compiler = folder / "python", "aarch64-linux-gnu-g++"
    return Target(
        folder,
        tools={"qemu-aarch64": "qemu-user", compiler: "g++-aarch64-linux-gnu"},
        conda_platform="linux-aarch64",
        wheel_platforms=["linux_aarch64", *(f"manylinux_2_{n}_aarch64" for n in range(17, 29))],
        pip_packages=[],
        site_packages=python / f"lib/python{PYTHON}/site-packages",
        build_variables={
            "CXX": compiler,
            "CXXFLAGS": f"-I{python}/include/python{PYTHON}",
            "LDCXXSHARED": f"{compiler} -shared",
            "SETUPTOOLS_EXT_SUFFIX": f".cpython-{ABI}-aarch64-linux-gnu.so",
        },
        c_compiler=["aarch64-linux-gnu-gcc", LINKING],
        python=["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", python / "bin/python"],
        run_variables={},
        selection="short",
    )


TARGETS = {"windows": windows, "arm": arm}
