"""Builds another platform's wheel from the sdist, and tests it under Wine or qemu.

Run it in the built checkout: python -m tests.platforms.cross {windows,arm} [pytest arguments]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.extensions.table import build_c_library
from tests.platforms import exchange
from tests.platforms.targets import PYTHON, TARGETS, Target

CHECKOUT = Path(__file__).resolve().parents[2]
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def require_tools(target: Target) -> None:
    remedies = {tool: f"apt install {packages}" for tool, packages in target.tools.items()}
    remedies["micromamba"] = "see https://mamba.readthedocs.io"
    missing = [
        f"{tool} is missing: {how}" for tool, how in remedies.items() if not shutil.which(tool)
    ]
    if missing:
        sys.exit("\n".join(missing))


def install_python(target: Target) -> None:
    prefix = target.folder / "python"
    if not any(prefix.glob(f"conda-meta/python-{PYTHON}.*")):
        shutil.rmtree(prefix, ignore_errors=True)  # micromamba refuses what a failed try left
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix]
        source = ["--override-channels", "-c", "conda-forge", "--platform", target.conda_platform]
        subprocess.run([*create, *source, f"python={PYTHON}"], check=True)


def build_wheel(target: Target, scratch: Path) -> Path:
    sdist = [sys.executable, "setup.py", "--quiet", "sdist", "--dist-dir", scratch]
    subprocess.run(sdist, cwd=CHECKOUT, check=True)
    platform = {"_PYTHON_HOST_PLATFORM": target.wheel_platforms[0]}
    options = ["--no-deps", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run(
        [*PIP, "wheel", *options, *scratch.glob("*.tar.gz")],
        cwd=scratch,
        env=os.environ | platform | target.build_variables,
        check=True,
    )
    (wheel,) = scratch.glob(f"*-{target.wheel_platforms[0]}.whl")
    return Path(shutil.copy(wheel, target.folder))


def install_wheel(target: Target, wheel: Path) -> None:
    shutil.rmtree(target.site_packages, ignore_errors=True)
    options = ["--target", target.site_packages, "--only-binary=:all:", "--no-compile"]
    options += [f"--platform={platform}" for platform in target.wheel_platforms]
    packages = [f"{wheel}[cu13]", "pytest", "scipy", *target.pip_packages]
    subprocess.run([*PIP, "install", *options, *packages], check=True)


def exchange_checkpoints(target: Target) -> None:
    ours, theirs = target.folder / "saved-here", target.folder / "saved-there"
    exchange.write(ours)
    shutil.rmtree(theirs, ignore_errors=True)
    target.run(exchange.__file__, ours.name, theirs.name)
    exchange.check(theirs)
    print("Checkpoints passed both ways.")


def main(name: str, *pytest_arguments: str) -> None:
    target = TARGETS[name](CHECKOUT / "build" / name)
    require_tools(target)
    target.folder.mkdir(parents=True, exist_ok=True)
    install_python(target)
    with tempfile.TemporaryDirectory() as scratch:
        install_wheel(target, build_wheel(target, Path(scratch)))
    target.run(CHECKOUT / "tests/installation/check_installed.py")
    exchange_checkpoints(target)
    for caller in CHECKOUT.glob("tests/*/caller.c"):
        build_c_library(caller, target.folder, target.c_compiler)
    target.run(CHECKOUT / "tests/platforms/run_tests.py", target.selection, *pytest_arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
