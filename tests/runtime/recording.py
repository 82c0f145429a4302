"""A device that logs its driver calls, and by default answers them as the emulator does."""

import ctypes
import re
from dataclasses import dataclass
from pathlib import Path

from ngpnet._runtime.device import Device, get_device
from ngpnet.jit import gpu
from ngpnet.plan.request import DeviceLimits
from tests.emulator import driver_table, emulated_card, emulated_device

PYX = Path(__file__).parents[2] / "pyx"
MEMBERS = re.findall(r"Status \(\*(\w+)\)", (PYX / "driver_table.h").read_text())
# No member that a test wraps takes more than four arguments; each travels in an integer register.
Member = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)
Table = Member * len(MEMBERS)

_forever = []  # a device outlives its test, and calls back whenever an array of it is freed


def members_of(backend):
    """The functions of the real or the emulated driver, by name."""
    source = gpu.driver_table().buffer_info()[0] if backend == "cuda" else driver_table()
    return dict(zip(MEMBERS, Table.from_address(source), strict=True))


def device_with(backend, members):
    """A device that calls `members`, of which some may be Python functions."""
    table = Table(
        *(each if isinstance(each, Member) else Member(each) for each in members.values())
    )
    _forever.append(table)
    if backend != "cuda":
        return emulated_device(emulated_card().limits, ctypes.addressof(table))
    ordinal = get_device("cuda").ordinal
    return Device(ctypes.addressof(table), *gpu.describe(ordinal), ordinal=ordinal)


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("blocks", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.POINTER(ctypes.c_int)),
        ("n_attributes", ctypes.c_uint),
    )


@dataclass
class Launched:
    blocks: int
    threads: int
    shared_bytes: int
    stream: int
    starts_early: bool
    words: list
    n_fields: int
    strides: list


class Recorder:
    """Kernels are neither compiled nor run. Launches are logged with their first `n_words`.

    Like an old driver, it has no graphs.
    """

    def __init__(self, architecture=90, **overrides):
        self.calls, self.launches, self.compiled, self.n_words = [], [], [], 1
        self.overrides = {
            "module_load": lambda *_: 0,
            "module_function": lambda *_: 0,
            "function_set_attribute": lambda *_: 0,
            "launch": self._launch,
            **overrides,
        }
        emulated = Table.from_address(driver_table())
        members = [name for name in MEMBERS if not name.startswith("graph")]
        self.table = Table(*map(self._logged, members, emulated))
        limits = DeviceLimits(architecture, 4, 232448, 2**20)
        self.device = Device(ctypes.addressof(self.table), limits, self._compile)
        _forever.append(self)

    def arguments_of(self, member):
        return [arguments for name, arguments in self.calls if name == member]

    def waits(self):
        """(the stream that waits, the stream that it waits for), in order."""
        recorded_on = {event: stream for event, stream, *_ in self.arguments_of("event_record")}
        return [
            (stream, recorded_on[event]) for stream, event, *_ in self.arguments_of("stream_wait")
        ]

    def pretend_to_capture(self, only=None):
        def is_capturing(stream, answer, *_):
            ctypes.c_int.from_address(answer).value = only in (None, stream)
            return 0

        self.overrides["stream_is_capturing"] = is_capturing

    def _compile(self, kernel):
        self.compiled.append(kernel)
        return b""

    def _logged(self, name, emulated):
        def member(*arguments):
            self.calls.append((name, arguments))
            return self.overrides.get(name, emulated)(*arguments)

        return Member(member)

    def _launch(self, address, _function, arguments, _extra):
        config = LaunchConfig.from_address(address)
        early = config.n_attributes == 1 and (config.attributes[0], config.attributes[2]) == (6, 1)
        start = ctypes.c_uint64.from_address(arguments).value
        words = list((ctypes.c_uint64 * self.n_words).from_address(start))
        sizes = config.blocks[0], config.threads[0], config.shared_bytes
        strides = list((ctypes.c_uint32 * self.n_words).from_address(start + 8 * self.n_words))
        self.launches.append(
            Launched(*sizes, config.stream, early, words, config.blocks[1], strides)
        )
        return 0
