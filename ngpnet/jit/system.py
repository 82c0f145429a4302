"""Whether the system has an NVIDIA card for this process, as far as its files show."""

import os
from pathlib import Path

ROOT = Path("/")
WSL_ADVICE = (
    "Under WSL2 only Windows' NVIDIA driver works: update that, remove any that was installed in "
    "Linux, or put /usr/lib/wsl/lib first in LD_LIBRARY_PATH"
)


def card_is_visible() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_card = any(ROOT.glob("dev/nvidia[0-9]*")) or has_wsl_card() or _has_windows_driver()
    return has_card and not hidden


def _has_windows_driver() -> bool:
    windows = os.environ.get("SYSTEMROOT")
    return windows is not None and Path(windows, "System32", "nvcuda.dll").exists()


def has_wsl_card() -> bool:
    """/dev/dxg stands for any maker's GPU. Only NVIDIA's driver has Windows mount a libcuda."""
    libraries = ("usr/lib/wsl/lib/libcuda.so*", "usr/lib/wsl/drivers/nv*/libcuda.so*")
    return (ROOT / "dev/dxg").exists() and any(any(ROOT.glob(each)) for each in libraries)
