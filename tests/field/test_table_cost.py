"""A table gradient's cost follows the rows, wherever they lie. Steps are counted, and not time."""

import ctypes
import functools
import mmap

import numpy as np
import pytest

import ngpnet
from benchmarks.points import POINTS
from tests.emulator.meter import count_steps, metered_device
from tests.field.batches import between
from tests.field.cases import LARGE_GRID, Case, grid, over
from tests.field.subject import assert_same_bits
from tests.plan.test_compiles import CARDS

ROWS = 2**13
# At a resolution of 2^15, the two corners of x = 1 differ in sixteen bits of their entries.
GRIDS = {
    "dense_and_hashed": grid(2, 2, 19, 64, 512),
    "eight_features": grid(1, 8, 19, 2**15),
}


@functools.cache
def h100():
    return metered_device(CARDS[90])


def steps_of(encoding, points, dy=1.0):
    """Of adding to `dparams`, where no writing of zeros hides the rest."""
    with ngpnet.Field(3, encoding=encoding, output_dtype="float32", device=h100()) as field:
        x = POINTS[points](np.random.default_rng(0), ROWS)
        arrays = x, np.zeros(field.n_params), np.full((ROWS, field.n_output_dims), dy)
        x, params, dy, dparams = (
            ngpnet.DeviceArray.from_numpy(array.astype(np.float32), h100())
            for array in (*arrays, arrays[1])
        )
        return count_steps(
            lambda: field.backward(ROWS, x, params, dy, dparams=dparams, accumulate=True)
        )


@functools.cache
def uniform_steps(name):
    steps = steps_of(GRIDS[name], "uniform")
    assert steps.total > steps.critical_path > ROWS
    return steps


@pytest.mark.parametrize("points", [name for name in POINTS if name != "uniform"])
@pytest.mark.parametrize("name", GRIDS)
def test_no_points_cost_much_more_than_uniform_ones(name, points):
    steps, uniform = steps_of(GRIDS[name], points), uniform_steps(name)
    assert steps.total <= 1.5 * uniform.total
    # Rows that share a few entries must share a few blocks.
    assert steps.critical_path <= 3 * uniform.critical_path


@pytest.mark.parametrize("name", GRIDS)
def test_rows_without_a_gradient_cost_little(name):
    steps, uniform = steps_of(GRIDS[name], "uniform", dy=0.0), uniform_steps(name)
    assert steps.total <= uniform.total / 2
    assert steps.critical_path <= uniform.critical_path / 4


def test_a_table_that_is_32_times_as_large_costs_less_than_twice_as_much():
    small, large = (steps_of(grid(1, 2, log2_size, 2**15), "uniform") for log2_size in (19, 24))
    assert large.total <= 2 * small.total


UNTOUCHED = (LARGE_GRID, Case("eight_features", 3, grid(2, 8, 18, 16, 16), card="sm_90"))


@pytest.mark.backends("emulator", "cuda")
@over(*UNTOUCHED)
def test_accumulating_leaves_untouched_entries_unwritten(subject, size):
    """Adding 0 to -0 would make it 0. Entries near a touched one may be written with it."""
    batch = subject.batch(size, draw=between(0.4, 0.41))
    gradient = subject.backward(batch, ("dparams",))["dparams"]
    before = np.full_like(gradient, -0.0)
    after = subject.backward(batch, ("dparams",), add_to=before)["dparams"]
    np.testing.assert_array_equal(after, gradient)

    untouched = np.repeat(_pages_of_zeros(gradient, 1024), 1024)[: len(gradient)]
    assert untouched.mean() > 0.25
    assert_same_bits({"dparams": after[untouched]}, {"dparams": before[untouched]})


@pytest.mark.backends("emulator")
@over(*UNTOUCHED)
def test_accumulating_does_not_read_untouched_pages(subject, size):
    """The emulator's memory is the host's, so a kernel faults on a page that is locked."""
    batch = subject.batch(size, draw=between(0.4, 0.41))
    gradient = subject.backward(batch, ("dparams",))["dparams"]
    x, params, dy, dparams = (
        ngpnet.DeviceArray.from_numpy(array, subject.device)
        for array in (batch.x, batch.params, batch.dy, np.zeros_like(gradient))
    )
    skipped = -dparams.ptr % mmap.PAGESIZE
    # The emulator itself reads the last page, for stray writes.
    pages = np.flatnonzero(_pages_of_zeros(gradient[skipped // 4 :], mmap.PAGESIZE // 4)[:-1])
    assert len(pages) * mmap.PAGESIZE > gradient.nbytes / 4

    def protect(access):
        for address in dparams.ptr + skipped + pages * mmap.PAGESIZE:
            page = ctypes.c_void_p(int(address)), ctypes.c_size_t(mmap.PAGESIZE)
            assert ctypes.CDLL(None).mprotect(*page, access) == 0

    try:
        protect(0)
        subject.field.backward(len(batch.x), x, params, dy, dparams=dparams, accumulate=True)
    finally:
        protect(mmap.PROT_READ | mmap.PROT_WRITE)
    np.testing.assert_array_equal(dparams.numpy(), gradient)


def _pages_of_zeros(values, length):
    return ~np.logical_or.reduceat(values != 0, np.arange(0, len(values), length))
