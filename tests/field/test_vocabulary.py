"""Every encoding, activation, shape and precision gives the reference's first order."""

from dataclasses import replace

import numpy as np
import pytest

from tests.field.batches import between
from tests.field.cases import Case, formula, grid, mlp, over, planes
from tests.field.subject import assert_same_bits
from tests.field.vocabulary import FORMULAS, PRECISIONS, SETTINGS, VOCABULARY

# sm_75 has no tensor cores for bfloat16.
BFLOAT16_NETWORK = Case("bfloat16_network", 3, None, mlp(32, 1), 3, "sm_75", "bfloat16")


@over(*VOCABULARY)
def test_vocabulary(subject, size):
    subject.check_first_order(size)


@over(
    *(
        Case(name, 3, grid(3, 2, 16, 8, 4, hash=name), card={"BaseConvert": "sm_75"}.get(name))
        for name in ("Prime", "ReversedPrime", "BaseConvert", "Rng")
    ),
    Case("5d", 5, grid(3, 4, 14, 3, 2)),
    Case("6d", 6, grid(3, 1, 17, 3, 2, hash="Prime")),
    Case("max_resolution", 3, grid(6, max_resolution=100)),
    Case("tiled_beyond_1625", 3, grid(2, base=8, growth=256, type="Tiled")),  # all in entry 0
    Case("legacy_hash", 3, grid(3, 2, 17, 4096, 4, legacy_indexing=True)),  # 65536^2 wraps to 0
    Case("legacy_tiled", 3, grid(4, base=4, growth=3, type="Tiled", legacy_indexing=True)),
)
def test_indexing(subject, size):
    subject.check_first_order(size, draw=between(-0.1, 1.1))


@over(
    Case("harmonics_1", 3, formula("SphericalHarmonics", degree=1)),
    Case("width_1", 3, None, mlp(1, 2, "Tanh", bias=True), 2),
    Case("width_200", 7, None, mlp(200, 2), 5),
    Case("width_1000", 300, None, mlp(1000, 1, "Softplus", bias=True), 300),
    Case("one_matrix", 70, None, mlp(16, 0), 33),
    BFLOAT16_NETWORK,
    Case("float32_deep", 3, grid(), mlp(64, 5), 3, "sm_75", "float32"),
)
def test_extreme_shapes(subject, size):
    subject.check_first_order(size)


@over(*FORMULAS)
def test_formulas_outside_the_unit_cube(subject):
    subject.check_first_order("small", draw=between(-0.5, 1.5))


@over(
    *(replace(c, card=None) for c in VOCABULARY if c.name.endswith(("planes", "256", "wide"))),
    *(case for case in VOCABULARY if case.name == "odd_wide_rows"),
    Case("kept_inputs", 4, planes("Product"), mlp(144, 2, "Sine", "Sigmoid"), 2),
    Case("kept_signs", 3, grid(), mlp(130, 1), 2, "sm_90"),
)
def test_buffers_change_no_bit(subject, size):
    batch = subject.batch(size)
    saved = subject.scratch(subject.field.saved_bytes(len(batch.x)))
    workspace = subject.scratch(subject.field.workspace_bytes(len(batch.x)))
    results = subject.first_order(batch, odd=True, saved=saved, workspace=workspace)
    assert_same_bits(results, subject.first_order(batch))
    if subject.backend != "emulator" or subject.case.name == "kept_signs":
        assert_same_bits(
            subject.double_backward(batch, saved=saved), subject.double_backward(batch)
        )


@pytest.mark.backends("emulator", "cuda")
@over(*(case for case in VOCABULARY if case.name == "odd_wide_rows"))
def test_a_wide_networks_backward_starts_from_saved(subject, size):
    batch = subject.batch(size)
    saved = subject.scratch(subject.field.saved_bytes(len(batch.x)))
    subject.forward(batch, saved=saved)
    results = subject.backward(replace(batch, x=batch.x + 1), saved=saved)
    subject.assert_close(results, subject.expected_first_order(batch))


@pytest.mark.backends("emulator", "cuda")
@over(*(case for case in VOCABULARY if case.name == "mostly_input"))
def test_a_wide_networks_double_backward_starts_from_saved(subject, size):
    batch = subject.batch(size)
    saved = subject.scratch(subject.field.saved_bytes(len(batch.x)))
    subject.forward(batch, saved=saved)
    results = subject.double_backward(replace(batch, x=batch.x + 1), saved=saved)
    subject.assert_close(results, subject.expected_second_order(batch))


@over(*PRECISIONS)
def test_every_precision_scales_exactly_and_repeats(subject, size):
    batch = subject.batch(size)
    scaled = {name: values * np.float32(2**-20) for name, values in subject.backward(batch).items()}
    assert_same_bits(subject.backward(batch.weighted(2**-20)), scaled)


@over(BFLOAT16_NETWORK, *(case for case in PRECISIONS if case.name == "float32_wide"))
def test_values_beyond_the_range_of_float16(subject):
    subject.check_first_order("small", draw=between(-1e6, 1e6))


@over(*(case for case in SETTINGS if case.name == "sharp_softplus"))
def test_softplus_does_not_overflow(subject):
    batch = subject.batch("small", draw=between(-100, 100))
    subject.assert_close(subject.forward(batch), subject.expected_first_order(batch))


@over(*(case for case in PRECISIONS if case.name == "float32_grid"))
def test_float32_keeps_entries_far_smaller_than_their_neighbours(subject, size):
    batch = subject.batch(size)
    batch = batch.weighted(np.where(np.floor(batch.x[:, 0] * 4) % 2, 1e-12, 1))
    ours = subject.backward(batch)["dparams"]
    _, expected = subject.reference.backward(batch.x, batch.params, batch.dy)
    _, magnitudes = subject.reference.backward(batch.x, batch.params, abs(batch.dy))
    assert np.count_nonzero((magnitudes > 0) & (magnitudes < 1e-11)) > 1000
    np.testing.assert_array_equal(np.flatnonzero(~(abs(ours - expected) <= 1e-5 * magnitudes)), [])
