"""A GPU made of host code, on which the real kernels, plans and executor run.

- `twin/` stands in for `cuda_src/tile/ptx.cuh`. A function added there needs its twin here.
- `runtime/` runs a block's threads as fibers, and supplies the table of driver functions.
- `compiler.py` builds both with `$CXX`, into `build/emulator`.
- `meter.py` counts the work that kernels do, for tests of cost that need no clock.

A deadlock, a divergent warp, an access out of bounds or out of alignment, or a misused warpgroup
product raises `CudaError` from the launch. Races and unwritten memory give wrong numbers or NaN.
Threads take turns only at barriers and warp-wide instructions, so a spin lock never ends.
"""

import ctypes
import functools

from ngpnet._runtime.device import Device
from ngpnet.plan.request import DeviceLimits
from tests.emulator.compiler import build_kernel, build_runtime

__all__ = ["capture_state", "driver_table", "emulated_card", "emulated_device", "stalled"]

# Real architectures and shared memory. The other limits are shrunken, so that a thousand rows
# take several chunks and several tiles a block.
CARDS = {
    "sm_90": {"architecture": 90, "shared_bytes": 232448},
    "sm_86": {"architecture": 86, "shared_bytes": 101376},
    "sm_75": {"architecture": 75, "shared_bytes": 65536},
}
SHRUNKEN_LIMITS = {"multiprocessors": 3, "l2_bytes": 2**20, "chunk_rows": 512}


@functools.cache
def emulated_card(name: str = "sm_90", **limits: int) -> Device:
    """A value for any `device=` argument. `limits` replace the shrunken ones."""
    return emulated_device(DeviceLimits(**CARDS[name], **SHRUNKEN_LIMITS | limits))


def emulated_device(limits: DeviceLimits, table: int | None = None) -> Device:
    """Plans for it are made as for a card with `limits`. `table` may wrap `driver_table()`."""
    return Device(table or driver_table(), limits, lambda kernel: bytes(build_kernel(kernel)))


def driver_table() -> int:
    """The address of the emulator's `DriverTable`."""
    return ctypes.addressof(ctypes.c_char.in_dll(_runtime(), "ngpnet_emulated_driver"))


def stalled() -> ctypes.c_int:
    """While its value is set, every stream and event seems to have work that does not end."""
    return ctypes.c_int.in_dll(_runtime(), "ngpnet_emulated_stall")


class Capture(ctypes.Structure):
    _fields_ = (("stream", ctypes.c_void_p), ("is_ruined", ctypes.c_bool))


def capture_state() -> Capture:
    """Which stream seems to be captured, and whether a call was made that a capture forbids."""
    return Capture.in_dll(_runtime(), "ngpnet_emulated_capture")


@functools.cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(str(build_runtime()))
