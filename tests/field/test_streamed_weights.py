"""Wide layers go forward in one kernel, whose weights pass through shared memory in panels."""

from dataclasses import replace

import numpy as np
import pytest

import ngpnet
from tests.field.batches import Batch, random_params
from tests.field.cases import Case, formula, mlp, over
from tests.field.graphs import graph, layer
from tests.field.subject import assert_same_bits
from tests.plan.test_compiles import CARDS, kernels_of
from tests.reference import round_to

SKIP = graph(
    layer(217, "LeakyReLU"),
    layer(256, "ReLU", name="middle"),
    layer(241, inputs=["middle", "encoding"]),
    bias=True,
)
CASES = (
    Case("ragged_skip", 39, None, SKIP, card="sm_90"),
    Case("narrow_end", 3, formula("Frequency"), mlp(240, 3), 4, "sm_86"),
    Case("six_layers", 3, None, mlp(256, 5), 3, precision="bfloat16", param_dtype="bfloat16"),
)


def any_batch(subject, n):
    """Values, unlike slopes, need not keep clear of the kinks."""
    rng, case = np.random.default_rng(0), subject.case
    params = round_to(random_params(subject.reference, rng), case.precision)
    x, dy = (
        rng.random((n, case.n_input_dims), np.float32),
        np.ones((n, subject.field.n_output_dims)),
    )
    return Batch(x, params, dy, x, params, x)


@pytest.mark.parametrize("architecture", [86, 90, 120])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_all_layers_are_one_kernel(case, architecture):
    names = [kernel.name for kernel in kernels_of(case, "forward", CARDS[architecture], "large")]
    assert names == ["ngpnet_pack_panels", "ngpnet_segment"]


@pytest.mark.backends("emulator", "cuda")
@over(*CASES)
def test_rows_have_the_bits_that_they_have_in_a_small_batch(subject):
    few = any_batch(subject, 257)
    alone = subject.forward(few)
    subject.assert_close(alone, subject.expected_first_order(few))
    source = np.arange(subject.rows("large")) % len(few.x)
    assert_same_bits(subject.forward(few.rows(source)), {"y": alone["y"][source]})


@pytest.mark.backends("emulator", "cuda")
@over(CASES[0])
def test_each_layers_input_is_kept_for_its_weight_gradient(subject):
    """Only the first rows have a `dy`, so a small batch of them has the same gradient."""
    few = any_batch(subject, 64)
    many = few.rows(np.arange(subject.rows("large")) % 64)
    many.dy[64:] = 0
    expected = subject.backward(few, ("dparams",))
    subject.assert_close(subject.backward(many, ("dparams",)), expected)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("limit", [0, 1, 70])
@over(CASES[0], replace(CASES[1], card="sm_90"))
def test_teams_without_rows_keep_step_and_write_nothing(subject, limit):
    few = any_batch(subject, 70)
    batch = few.rows(np.arange(subject.rows("large")) % 70)
    on_device = ngpnet.DeviceArray.from_numpy(np.array([limit], np.int32), subject.device)
    y = subject.forward(batch, row_limit=on_device.ptr)["y"]
    assert (y[limit:].view(np.int32) == -1).all()
    assert_same_bits({"y": y[:limit]}, {"y": subject.forward(few)["y"][:limit]})
