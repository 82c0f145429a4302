"""Gradients of any size: sums neither overflow nor lose the small terms."""

from dataclasses import replace

import numpy as np
import pytest

from tests.field.batches import between, rays
from tests.field.cases import CORE, GRIDS, LARGE_GRID, WITH_GRIDS, Case, grid, over
from tests.field.subject import assert_same_bits
from tests.reference import relative_error


@pytest.mark.parametrize(
    ("draw", "magnitude"),
    [(between(0.3, 0.3001), 1), (between(0, 0), 1e30), (between(0.5, 0.5), 1e-30)],
    ids=["one_cell", "huge_at_the_origin", "tiny_at_the_centre"],
)
@over(*GRIDS)
def test_every_sample_in_one_cell(subject, size, draw, magnitude):
    batch = subject.batch(size, draw=draw)
    batch = replace(batch, dy=(1 - abs(batch.dy) / 16) * np.float32(magnitude))
    subject.assert_close(subject.backward(batch), subject.expected_first_order(batch))


@over(*CORE)
def test_one_row_many_times(subject, size):
    """The worst case for a bound on the sums: nothing cancels, and every term is the largest."""
    row, n = subject.batch(1), subject.rows(size)
    results = subject.backward(row.rows(np.zeros(n, int)))
    subject.tolerance = max(subject.tolerance, n * 2.0**-25)  # equal terms round the same way
    expected = subject.expected_first_order(row.weighted(n))
    subject.assert_close({"dparams": results["dparams"]}, expected)


@over(*CORE)
def test_scaling_dy_scales_the_results_exactly(subject, size):
    batch = subject.batch(size)
    plain = subject.backward(batch)
    for factor in (2.0**-20, 2.0**20):
        scaled = {name: values * np.float32(factor) for name, values in plain.items()}
        assert_same_bits(subject.backward(batch.weighted(factor)), scaled)


@over(*CORE)
def test_zero_gradients(subject, size):
    batch = subject.batch(size)
    assert not any(values.any() for values in subject.backward(batch.weighted(0)).values())
    sparse = batch.weighted(np.arange(len(batch.x)) % 150 > 140)
    subject.assert_close(subject.backward(sparse), subject.expected_first_order(sparse))


@over(*CORE)
def test_extreme_rows_do_not_spoil_the_others(subject, size):
    batch = subject.batch(size)
    factors = np.ones(len(batch.x))
    factors[3::100], factors[70::25] = 2.0**-60, 2.0**60
    results = subject.backward(batch.weighted(factors))
    expected = subject.expected_first_order(batch.weighted(factors))
    results["dx"], expected["dx"] = (r["dx"] / factors[:, None] for r in (results, expected))
    subject.assert_close(results, expected)


@pytest.mark.parametrize("octaves", [-40, 40], ids=["falling", "rising"])
@over(*CORE)
def test_gradients_that_drift_along_the_batch(subject, octaves):
    batch = subject.batch("large")
    batch = batch.weighted(2 ** np.linspace(0, octaves, len(batch.x)))
    subject.assert_close(subject.backward(batch), subject.expected_first_order(batch))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@over(*WITH_GRIDS)
def test_a_non_finite_dy_shows_in_dparams(subject, size, value):
    batch = subject.batch(size)
    expected = subject.expected_first_order(batch)
    row = len(batch.x) // 3  # not in the last chunk
    batch.dy[row] = value
    results = subject.backward(batch)
    for part, span in subject.reference.blocks:
        assert not np.isfinite(results["dparams"][span]).all(), f"{part} looks plausible"
    results["dx"][row] = expected["dx"][row]
    subject.assert_close({"dx": results["dx"]}, expected)


def check_rays_over_24_octaves(subject, n):
    batch = subject.batch(n, draw=rays)
    batch = batch.weighted(2 ** np.random.default_rng(0).uniform(-24, 0, n))
    _, expected = subject.reference.backward(batch.x, batch.params, batch.dy)
    assert relative_error(subject.backward(batch, ("dparams",))["dparams"], expected) <= 5e-4


@pytest.mark.backends("cpu", "cuda")
@over(Case("16_to_2048", 3, grid(16, 2, 19, 16, 1.3819)))
def test_rays_over_24_octaves(subject):
    check_rays_over_24_octaves(subject, 2**18)


@pytest.mark.backends("emulator")
@over(LARGE_GRID)
def test_fewer_rays_over_24_octaves(subject):
    check_rays_over_24_octaves(subject, 2**11)


def on_the_last_face(rng, shape):
    """At a resolution that is a power of two, no two corners share a record there."""
    return np.where(np.arange(shape[1]) == 0, 1, rng.random(shape))


@over(
    Case("float16", 3, grid(2, 2, 18, 512, 2), card="sm_90"),
    Case("more_than_a_block_holds", 3, grid(2, 8, 18, 512, 2), card="sm_75"),
    Case("float32", 3, grid(2, 1, 18, 512, 2), card="sm_75", precision="float32"),
    Case("float32_wide", 3, grid(2, 8, 16, 512, 2), card="sm_90", precision="float32"),
)
def test_corners_with_records_of_their_own(subject, size):
    subject.check_first_order(size, draw=on_the_last_face)
