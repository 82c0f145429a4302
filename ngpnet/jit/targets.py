"""What to plan and compile for on a card, or what to install so that it can be used."""

import os
from dataclasses import replace

from ngpnet.errors import CudaError
from ngpnet.jit import nvrtc, remedies
from ngpnet.jit.remedies import OLDEST_NVRTC, Version, dotted
from ngpnet.plan.request import DeviceLimits

_OLDEST_ARCHITECTURE = 75
# A block's most shared memory on the cards that NGPNET_ARCHITECTURE can imitate.
_SHARED_BYTES = {"75": 64 * 1024, "80": 163 * 1024, "86": 99 * 1024}


def choose_target(card: DeviceLimits, driver: Version) -> tuple[DeviceLimits, nvrtc.Target]:
    """`driver` is the newest CUDA that the driver supports."""
    if card.architecture < _OLDEST_ARCHITECTURE:
        raise CudaError(
            f"this GPU is sm_{card.architecture}, but ngpnet needs sm_{_OLDEST_ARCHITECTURE} "
            '(Turing) or later; pass device="cpu" to work without it'
        )
    if driver < (12, 0):
        raise CudaError(f"the driver is for CUDA {dotted(driver)}: update it to 12 or later")
    compiler = _compiler_version(driver)

    limits, target = card, nvrtc.Target(card.architecture)
    if imitated := os.environ.get("NGPNET_ARCHITECTURE"):
        limits = _imitate(card, imitated)
        target = nvrtc.Target(limits.architecture, ptx=True)
    elif card.architecture not in (known := nvrtc.architectures()):
        target = nvrtc.Target(max(each for each in known if each < card.architecture), ptx=True)

    # A driver loads any cubin of its major version, but no PTX that is newer than itself.
    if compiler[0] > driver[0] or (target.ptx and compiler > driver):
        raise CudaError(
            f"NVRTC {dotted(compiler)} is newer than the driver's CUDA {dotted(driver)}: "
            + remedies.for_new_nvrtc(compiler, driver, target.ptx)
        )
    return limits, target


def _compiler_version(driver: Version) -> Version:
    try:
        compiler = nvrtc.version()
    except CudaError as error:
        remedy = remedies.for_missing_or_old_nvrtc(None, driver)
        raise CudaError(f"NVRTC was not found: {remedy}") from error
    if compiler < OLDEST_NVRTC:
        raise CudaError(
            f"NVRTC {dotted(compiler)} is older than the {dotted(OLDEST_NVRTC)} that ngpnet needs: "
            + remedies.for_missing_or_old_nvrtc(compiler, driver)
        )
    return compiler


def _imitate(card: DeviceLimits, architecture: str) -> DeviceLimits:
    if architecture not in _SHARED_BYTES or int(architecture) > card.architecture:
        raise ValueError(
            f"NGPNET_ARCHITECTURE is {architecture!r}, but must be one of "
            f"{', '.join(_SHARED_BYTES)}, and at most this GPU's {card.architecture}"
        )
    shared_bytes = min(card.shared_bytes, _SHARED_BYTES[architecture])
    return replace(card, architecture=int(architecture), shared_bytes=shared_bytes)
