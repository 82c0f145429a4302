"""`triple_backward` gives the derivatives of the reference's `double_backward`."""

from dataclasses import replace

import numpy as np
import pytest

import ngpnet
from ngpnet.variants import pass_of, select_variants
from tests.field.cases import Case, grid, mlp, over
from tests.field.graphs import MIXED_GRAPH, RADIANCE_FIELD, RANDOM_GRAPHS
from tests.field.scenes import MAPPED, PLANES, clear_of_faces, far_and_near
from tests.field.subject import THIRD_ORDER_TOLERANCES, Subject, assert_same_bits
from tests.field.vocabulary import FINE, VOCABULARY

LINEAR = Case("fine_linear", 3, grid(8, 2, 14, 16, max_resolution=8192), mlp(64, 2, "Softplus"), 1)
EVERY_KIND = (*VOCABULARY, RADIANCE_FIELD, MIXED_GRAPH, *RANDOM_GRAPHS[:8], *RANDOM_GRAPHS[20:24])


@pytest.fixture
def subject(case, device, backend):
    return Subject(case, device, backend, THIRD_ORDER_TOLERANCES)


def unemulated(cases):
    return (replace(case, card=None) for case in cases)


@over(*unemulated(EVERY_KIND))
def test_all_results(subject):
    subject.check_third_order(17 if subject.backend == "cpu" else "small")


@over(*unemulated((*MAPPED, *PLANES)))
def test_maps_and_planes(subject):
    draw = clear_of_faces(subject.reference, far_and_near)
    subject.check_third_order(17 if subject.backend == "cpu" else "small", draw=draw)


@pytest.mark.parametrize("table_scale", [1e-4, 1])
@over(FINE, LINEAR)
def test_float16_at_resolution_8192(subject, table_scale):
    subject.check_third_order("large", table_scale=table_scale)


@pytest.mark.parametrize("results", [("ddy",), ("dx",), ("dparams",), ("dx", "ddy")], ids="+".join)
@over(*unemulated([FINE]))
def test_subsets(subject, results):
    batch = subject.batch("small")
    expected = subject.expected_third_order(batch)
    subject.assert_close(subject.triple_backward(batch, results), expected)


@pytest.mark.parametrize("n", [0, 1, 63])
@over(*unemulated([FINE]))
def test_awkward_batch_sizes(subject, n):
    subject.check_third_order(n)


@over(Case("half", 3, grid(2), mlp(32, 1, "Tanh"), 3, None, *["float16"] * 4))
def test_16_bit_buffers(subject):
    subject.check_third_order("small")


@over(FINE)
def test_each_part_of_each_row_has_its_own_scale(subject):
    batch = subject.batch("large")
    plain = subject.triple_backward(batch)
    rows = 2.0 ** np.random.default_rng(0).integers(-15, 15, (len(batch.x), 1))
    for of_u, of_v in ((2.0**-30, 2.0**30), (rows, 1 / rows)):
        scaled = replace(batch, ddx=batch.ddx * of_u, v=batch.v * of_v)
        assert_same_bits(subject.triple_backward(scaled), plain)


@over(*unemulated([FINE]))
def test_buffers_change_no_bit(subject):
    batch, field = subject.batch("large"), subject.field
    saved = subject.scratch(field.saved_bytes(len(batch.x)))
    workspace = subject.scratch(field.workspace_bytes(len(batch.x), "triple_backward"))
    results = subject.triple_backward(batch, odd=True, saved=saved, workspace=workspace)
    assert_same_bits(results, subject.triple_backward(batch))


@over(*unemulated([FINE]))
def test_accumulate_with_active_levels(subject):
    batch = subject.batch("large", active_levels=2)
    expected = subject.expected_third_order(batch, active_levels=2)
    earlier = np.roll(expected["dparams"], 1).astype(np.float32)
    results = subject.triple_backward(batch, add_to=earlier, active_levels=2)
    alone = subject.triple_backward(batch, active_levels=2)
    subject.assert_close(alone, expected)
    subject.assert_close(results, expected | {"dparams": alone["dparams"] + earlier})


def test_every_derivative_of_truncexp_is_bounded():
    network = {"otype": "Graph", "layers": [{"n_neurons": 1, "activation": "TruncExp"}]}
    field = ngpnet.Field(1, 1, None, network, device="cpu")
    x, ones = np.float32([[-20], [1], [20]]), np.ones((3, 1), np.float32)
    dx, ddy = np.empty_like(x), np.empty_like(x)
    field.triple_backward(3, x, ones[0], ones, ones, ones, dx=dx, ddy=ddy)
    np.testing.assert_allclose([dx, ddy], [np.exp(x.clip(-15, 15))] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"u": None}, "u is required"),
        ({"v": 0}, "v is required"),
        ({"dy": None}, "dy is required"),
        ({"v": np.ones((5, 2), np.float32)}, r"v has shape \(5, 2\)"),
    ],
)
def test_mistakes_are_named(change, message):
    field = ngpnet.Field(3, encoding={"otype": "Identity"}, device="cpu")
    buffers = {name: np.ones((5, 3), np.float32) for name in ("x", "dy", "u", "v", "dx")}
    with pytest.raises(ValueError, match=message):
        field.triple_backward(5, params=None, **buffers | change)


def test_it_is_prepared_only_by_name():
    def names(passes):
        return [pass_of(variant).name for variant in select_variants(passes, True, True)]

    assert len(names(None)) == 50 and "triple_backward" not in names(None)
    assert names("triple_backward") == ["triple_backward"] * 7
