"""A table's faint entries are right too, since Adam gives each a step of the same size.

The expected values are the CPU's, whose float32 sums other tests hold to the reference: that would
take minutes at a GPU's sizes. `pytest -s` shows the figures.
"""

import functools
from dataclasses import replace

import numpy as np
import pytest

from tests.emulator import emulated_card
from tests.field.batches import between, rays
from tests.field.cases import Case, grid
from tests.field.subject import TOLERANCES, Subject, assert_same_bits
from tests.reference import relative_error

pytestmark = pytest.mark.backends("emulator", "cuda")

# Each back end's field, and its rows.
RADIANCE = {
    "cuda": (Case("nerf", 3, grid(16, 2, 19, 16, 1.3819)), 2**18),
    "emulator": (Case("coarsest_middle_finest", 3, grid(3, 2, 19, 16, 128**0.5)), 2**14),
}
SEVEN_INPUTS = {
    "cuda": (Case("seven_inputs", 7, grid(8, 4, 16, 16, 1.5)), 2**20),
    "emulator": (Case("seven_inputs", 7, grid(1, 1, 12, 16)), 2**13),
}


@pytest.fixture(params=["float16", "bfloat16"])
def build(request, backend):
    """Makes a subject that takes its batch as one chunk, and the same on the CPU."""
    device = emulated_card(chunk_rows=2**20) if backend == "emulator" else backend

    def subjects(sizes):
        case, n = sizes[backend]
        ours = Subject(replace(case, precision=request.param), device, backend)
        return ours, Subject(case, "cpu", "cpu"), n

    return subjects


def table_gradient(subject, batch, order=1):
    if order == 1:
        return subject.backward(batch, ("dparams",))["dparams"]
    return subject.double_backward(batch, ("ddx",), ("dparams",))["dparams"]


def spread(n):
    return 10 ** np.random.default_rng(0).uniform(-12, 0, n)


def one_bright_row(n):
    return np.where(np.arange(n) == n // 3, 1e4, 1)


def few_faint_rows(n):
    return np.where(np.arange(n) % 100 == 0, spread(n), 1)


# The limits are what tiny-cuda-nn loses on a GPU's sizes, at its best loss scale.
@pytest.mark.parametrize(("brightness", "limit"), [(spread, 0.08), (one_bright_row, 0.0004)])
def test_few_entries_are_lost_beside_brighter_rows(build, brightness, limit):
    subject, cpu, n = build(RADIANCE)
    batch = subject.batch(n, draw=rays).weighted(brightness(n))
    ours, expected = table_gradient(subject, batch), table_gradient(cpu, batch)
    assert not ours[expected == 0].any()

    ours, expected = ours[expected != 0], expected[expected != 0]
    lost = np.mean(~(abs(ours - expected) <= abs(expected) / 2))
    print(f"\n{lost:.4%} of {len(ours)} entries are off by half, and {np.mean(ours == 0):.4%} zero")
    assert lost <= limit


@pytest.mark.parametrize("parity", [0, 1], ids=["even", "odd"])
@pytest.mark.parametrize("part", ["features", "levels"])
def test_a_millionth_of_its_neighbour_is_right_to_two_percent(build, part, parity):
    subject, cpu, n = build(RADIANCE)
    batch, tables = subject.batch(n), subject.reference.encoding
    levels, features = np.divmod(np.arange(tables.width), tables.n_features)
    is_faint = (features if part == "features" else levels) % 2 == parity
    batch = replace(batch, dy=batch.dy * np.where(is_faint, 1e-6, 1).astype(np.float32))
    ours, expected = table_gradient(subject, batch), table_gradient(cpu, batch)

    spans, step = [level.span for level in tables.levels], tables.n_features
    columns = [slice(span.start + f, span.stop, step) for span in spans for f in range(step)]
    errors = np.array([relative_error(ours[column], expected[column]) for column in columns])
    print(f"\nthe worst faint one is off by {errors[is_faint].max():.2e}")
    assert errors[is_faint].max() <= 0.02
    assert errors[~is_faint].max() <= TOLERANCES["float16"]


@functools.cache
def seven_input_problem(backend, order):
    """Both precisions share it: a grid's table gradient does not depend on its parameters."""
    case, n = SEVEN_INPUTS[backend]
    cpu = Subject(case, "cpu", "cpu")
    batch = cpu.batch(n)
    batch = replace(batch, dy=batch.dy - batch.dy.mean())  # so the terms cancel, and errors do not
    return batch, table_gradient(cpu, batch, order)


@pytest.mark.huge
@pytest.mark.parametrize("order", [1, 2])
def test_many_rows_of_many_corners_keep_the_documented_accuracy(build, backend, order):
    subject, _, _ = build(SEVEN_INPUTS)
    batch, expected = seven_input_problem(backend, order)
    ours = table_gradient(subject, batch, order)
    errors = [relative_error(ours[span], expected[span]) for _, span in subject.reference.blocks]
    print(f"\nthe worst level is off by {np.max(errors):.2e}")
    assert np.max(errors) <= TOLERANCES["float16"]


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("draw", "brightness"),
    [(rays, spread), (between(0, 1), few_faint_rows), (between(0.4, 0.41), one_bright_row)],
    ids=["spread_on_rays", "few_faint_rows", "one_bright_row_in_a_blob"],
)
def test_the_same_bits_whatever_ran_in_between(build, draw, brightness, order):
    subject, _, n = build(RADIANCE)
    batch = subject.batch(n, draw=draw).weighted(brightness(n))
    first = table_gradient(subject, batch, order)
    assert np.isfinite(first).all() and first.any()
    for _ in range(4 if subject.backend == "cuda" else 1):
        table_gradient(subject, batch.rows(slice(None, None, -3)), order)
        assert_same_bits({"dparams": table_gradient(subject, batch, order)}, {"dparams": first})
