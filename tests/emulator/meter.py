"""An emulated card that counts its kernels' steps; see runtime/meter.cpp."""

import ctypes
from collections.abc import Callable

from ngpnet._runtime.device import Device
from ngpnet.plan.request import DeviceLimits
from tests.emulator import driver_table
from tests.emulator.compiler import build_kernel, build_runtime


class Steps(ctypes.Structure):
    """Of all blocks, and of the longest in each launch, for which any card must wait."""

    _fields_ = (("total", ctypes.c_uint64), ("critical_path", ctypes.c_uint64))


def metered_device(limits: DeviceLimits) -> Device:
    flag = "-fsanitize-coverage=trace-pc"
    return Device(driver_table(), limits, lambda kernel: bytes(build_kernel(kernel, flag)))


def count_steps(work: Callable[[], object]) -> Steps:
    """What metered devices do during `work`."""
    meter = Steps.in_dll(ctypes.CDLL(str(build_runtime())), "ngpnet_emulated_meter")
    meter.total = meter.critical_path = 0
    work()
    return Steps.from_buffer_copy(meter)
