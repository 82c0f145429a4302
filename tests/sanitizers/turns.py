"""Makes threads take turns in the driver, which racecheck needs.

Without turns, trainers in several threads hang under that tool: one thread waits for the GPU inside
it, and the others for a lock of the driver's. racecheck only looks for hazards within a block, so
the turns hide none. The lock is in C because a daemon thread may hold it as the interpreter exits.
"""

import ctypes
import functools
import os
from pathlib import Path

from ngpnet.jit import gpu
from tests.emulator.compiler import build_library


def wrap_table(address):
    library = build_library("turns", Path(__file__).with_suffix(".cpp").read_text())
    ctypes.CDLL(str(library)).wrap_table(ctypes.c_void_p(address))


@functools.cache
def take_turns_if_asked():
    """Call it before the first use of a GPU, which copies the table."""
    if os.environ.get("SANITIZE_IN_TURNS"):
        wrap_table(gpu.driver_table().buffer_info()[0])
