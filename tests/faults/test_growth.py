"""Long runs hold no more memory or handles at their end than near their start."""

import ctypes
import gc
import os
import sys

import numpy as np
import pytest

import ngpnet
from ngpnet import DeviceArray, Stream
from tests.training.setups import on_device, small_trainer, smooth_data

LAPS = 4
# The emulator's allocations are slow.
over_cycles = pytest.mark.parametrize(
    "cycles",
    [
        pytest.param(10_000, marks=pytest.mark.backends("cpu", "cuda"), id="10000"),
        pytest.param(1000, marks=pytest.mark.backends("emulator"), id="1000"),
    ],
)


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (
        ("_", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("__", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("___", ctypes.c_size_t * 2),
    )


def host_memory():
    """Python's live blocks, and the bytes that `malloc` has handed out."""
    read_heap = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    read_heap.restype = Heap
    gc.collect()
    heap = read_heap()
    return sys.getallocatedblocks(), heap.mapped + heap.allocated


def assert_no_growth(ledger, work, items):
    """A leak shows in every lap, whereas a cache or the driver grows only now and then."""
    readings = [host_memory()]
    counts = ledger and ledger.counts()
    for lap in np.array_split(items, LAPS):
        for item in lap.tolist():
            work(item)
        assert (ledger and ledger.counts()) == counts  # before any garbage is collected
        readings.append(host_memory())
    blocks, heap_bytes = np.diff(readings, axis=0).T
    assert blocks.min() < 50 and blocks.sum() < 2000, readings
    # compute-sanitizer keeps its records in the same heap, and initcheck's keep growing.
    if not os.environ.get("UNDER_COMPUTE_SANITIZER"):
        assert heap_bytes.min() < 4096 and heap_bytes.sum() < 8 * 2**20, readings


@pytest.fixture
def place(ledger):
    if ledger is None:
        return "cpu"
    ledger.emulates_kernels = False  # they allocate nothing, and would take minutes
    return ledger.device


@over_cycles
def test_creating_and_destroying(ledger, place, cycles):
    x, target, _ = smooth_data(16)

    def cycle(number):
        field = ngpnet.Field(2, encoding={"otype": "Identity"}, device=place, stream=Stream(place))
        source, y = DeviceArray.zeros((16, 2), device=place), DeviceArray((16, 2), device=place)
        field.forward(16, source, None, y[:])
        y.__dlpack__()
        if number % 2:  # the others are only dropped
            for closable in (field.stream, field, source, y):
                closable.close()
        if number % 10 == 0:
            trainer = small_trainer(place)
            trainer.step(x, target)
            float(trainer.step(x, target))
            trainer.model(x)

    for number in range(20):
        cycle(number)
    assert_no_growth(ledger, cycle, np.arange(cycles))


@pytest.mark.parametrize(
    "most_rows",
    [
        pytest.param(2**11, marks=pytest.mark.backends("cpu", "emulator")),
        pytest.param(2**18, marks=pytest.mark.backends("cuda")),
    ],
)
def test_random_batch_sizes(ledger, place, backend, most_rows):
    trainer, side = small_trainer(place), Stream(place, blocking=False)
    x, target, _ = smooth_data(most_rows)
    (on_card,) = on_device(place, x)

    def step(n):
        trainer.step(x[:n], target[:n])
        trainer.model(on_card[:n], stream=side).numpy()

    sizes = (most_rows ** np.random.default_rng(0).random(1000)).astype(int)
    for n in [most_rows, *sizes[:50]]:
        step(n)
    in_use = ledger and ledger.bytes_in_use()
    reserved = backend == "cuda" and ledger.reserved_by_a_real_pool()
    assert_no_growth(ledger, step, sizes)
    if ledger:
        assert ledger.bytes_in_use() <= 1.25 * in_use  # a trainer's scratch grows by quarters
    if backend == "cuda":
        assert ledger.reserved_by_a_real_pool() <= 2 * reserved


@pytest.mark.backends("emulator")
def test_a_trainers_scratch_grows_no_further_than_any_batch_needs(ledger, place):
    chunk = place.limits.chunk_rows
    x, target = on_device(place, *smooth_data(2 * chunk)[:2])

    def held_after(*sizes):
        trainer = small_trainer(place)
        for n in sizes:
            trainer.step(x[:n], target[:n])
        return ledger.bytes_in_use()

    assert held_after(chunk - 64) < held_after(chunk - 64, chunk) == held_after(2 * chunk)
