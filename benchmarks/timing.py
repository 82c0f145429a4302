"""How a call is timed."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from cuda.bindings import driver

import ngpnet
from benchmarks.workloads import N_BATCHES
from ngpnet.jit.parallel import BACKGROUND_THREAD_NAME

N_CALLS, N_REPEATS = 20, 7
_BURST_MICROSECONDS = 10_000  # of a brief timing

Call = Callable[[int], object]  # enqueues the work for one batch, given its index


class Clock(Protocol):
    card: str

    def microseconds(self, work: Callable[[], object]) -> float: ...


def time_call(clock: Clock, call: Call) -> float:
    """Microseconds a call. Calls run back to back, so the host counts where it is the limit."""
    batches = itertools.cycle(range(N_BATCHES))

    def burst() -> None:
        for index in itertools.islice(batches, N_CALLS):
            call(index)

    _warm_up, *times = (clock.microseconds(burst) for _ in range(1 + N_REPEATS))
    return statistics.median(times) / N_CALLS


def time_briefly(clock: Clock, call: Call) -> float:
    """Like `time_call` for a call that has run before, but with fewer calls the longer one is."""
    once = clock.microseconds(lambda: call(0))
    n_calls = max(1, min(N_CALLS, int(_BURST_MICROSECONDS / once)))

    def burst() -> None:
        for index in range(n_calls):
            call(index % N_BATCHES)

    if n_calls == 1:
        return min(once, clock.microseconds(burst))
    return statistics.median(clock.microseconds(burst) for _ in range(5)) / n_calls


def wait_for_compiler() -> None:
    """A first call leaves kernels compiling in the background, which would slow the host."""
    while any(thread.name == BACKGROUND_THREAD_NAME for thread in threading.enumerate()):
        time.sleep(0.01)


class HostClock:
    card = "CPU"

    def microseconds(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e6


class EventClock:
    """Times the work on one CUDA stream, between two events."""

    def __init__(self, ordinal: int, stream: int) -> None:
        self.ordinal, self.stream = ordinal, stream
        device = _checked(driver.cuDeviceGet(ordinal))
        self.card: str = _checked(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode()

    def microseconds(self, work: Callable[[], object]) -> float:
        wait_for_compiler()
        stream = driver.CUstream(self.stream)
        with self._events() as (start, end):
            _checked(driver.cuEventRecord(start, stream))
            work()
            _checked(driver.cuEventRecord(end, stream))
            _checked(driver.cuEventSynchronize(end))
            return float(_checked(driver.cuEventElapsedTime(start, end))) * 1e3

    @contextmanager
    def _events(self) -> Iterator[list[Any]]:
        """Two events in the card's primary context, which is current while they exist."""
        with _primary_context(self.ordinal), ExitStack() as cleanup:
            events = [_checked(driver.cuEventCreate(0)) for _ in range(2)]
            for event in events:
                cleanup.callback(driver.cuEventDestroy, event)
            yield events


def clock_for(device: str) -> Clock:
    """For the work on the shared stream of "cpu" or "cuda:N"."""
    if device == "cpu":
        return HostClock()
    with ngpnet.Field(1, encoding={"otype": "Identity"}, device=device) as field:
        return EventClock(_ordinal(device), field.stream.__cuda_stream__()[1])


def used_bytes(device: str) -> int:
    """The memory of "cuda:N" that is in use, by any process."""
    with _primary_context(_ordinal(device)):
        status, free, total = driver.cuMemGetInfo()
    return int(_checked((status, total)) - free)


def _ordinal(device: str) -> int:
    return int(device.partition(":")[2] or 0)


@contextmanager
def _primary_context(ordinal: int) -> Iterator[None]:
    device = _checked(driver.cuDeviceGet(ordinal))
    with ExitStack() as cleanup:
        context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        cleanup.callback(driver.cuDevicePrimaryCtxRelease, device)
        _checked(driver.cuCtxPushCurrent(context))
        cleanup.callback(driver.cuCtxPopCurrent)
        yield


def _checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns a status, then the call's value if it has one."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver returned {result[0].name}")
    return result[-1]
