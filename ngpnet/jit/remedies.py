"""What to install when NVRTC or the bindings do not suit, without undoing PyTorch's pins."""

import re
from importlib import metadata

Version = tuple[int, int]

OLDEST_NVRTC = (12, 1)
_NVRTC_PACKAGES = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}  # by our extra
# Later bindings use whichever NVRTC is in the process, even the 11 of a PyTorch for CUDA 11.
_BINDINGS_THAT_IGNORE_NVRTC_11 = "cuda-bindings==12.9.4"


def for_missing_or_old_nvrtc(compiler: Version | None, driver: Version) -> str:
    if torch_cuda() == 11 or (compiler and compiler[0] == 11):
        return (
            "a PyTorch for CUDA 11 brings NVRTC 11. Install one for CUDA 12 or later, or run: "
            f'pip install "ngpnet[cu12]" "{_BINDINGS_THAT_IGNORE_NVRTC_11}"'
        )
    return f"for this driver's CUDA {dotted(driver)}, run: {_installation(driver)}"


def for_new_nvrtc(compiler: Version, driver: Version, ptx: bool) -> str:
    """For a cubin, NVRTC's major version must not exceed the driver's; for PTX, nor its minor."""
    if ptx and driver < OLDEST_NVRTC:
        return "update the driver"
    if torch_cuda() == compiler[0]:
        return _older_torch(dotted(driver) if ptx else str(driver[0]))
    commands = []
    if compiler[0] > driver[0]:  # with two installed, the newer is loaded
        commands.append(f"pip uninstall {_package(compiler)}")
    if torch_cuda() != driver[0]:  # else PyTorch's remains
        # An extra brings the newest NVRTC of its major version.
        pin = f' "{_package(driver)}=={dotted(driver)}.*"' if ptx else ""
        commands.append(_installation(driver) + pin)
    return f"update the driver, or run: {' && '.join(commands)}"


def for_new_bindings(driver: Version) -> str:
    if (torch_cuda() or 0) > driver[0]:
        return _older_torch(str(driver[0]))
    return f'update the driver, or run: pip install "cuda-bindings=={driver[0]}.*"'


def torch_cuda() -> int | None:
    """The major version of the NVRTC that an installed PyTorch pins. Importing it takes seconds."""
    try:
        requirements = metadata.requires("torch") or []
    except metadata.PackageNotFoundError:
        return None
    pin = re.search(r"nvrtc.*?==(\d+)\.", "\n".join(requirements))
    return int(pin[1]) if pin else None


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def _older_torch(cuda: str) -> str:
    return f"PyTorch needs this one, so update the driver, or install a PyTorch for CUDA {cuda}"


def _installation(driver: Version) -> str:
    return f'pip install "ngpnet[cu{_extra(driver)}]"'


def _package(version: Version) -> str:
    return _NVRTC_PACKAGES[_extra(version)]


def _extra(version: Version) -> int:
    """Later drivers load the newest extra's cubins too."""
    return min(version[0], max(_NVRTC_PACKAGES))
