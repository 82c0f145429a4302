"""Graph networks agree with the reference to second order."""

from dataclasses import replace

import numpy as np
import pytest

import ngpnet.plan
from ngpnet.plan.request import Pass
from tests.field.cases import Case, composite, formula, over
from tests.field.graphs import (
    MIXED_GRAPH,
    RADIANCE_FIELD,
    RANDOM_GRAPHS,
    SURFACE_FIELD,
    columns,
    graph,
    layer,
    named,
)
from tests.field.subject import assert_same_bits
from tests.field.vocabulary import FREQUENCY
from tests.plan.test_compiles import CARDS
from tests.reference import relative_error

# One boundary has more readers than one kernel takes.
MANY_READERS = graph(
    layer(200, "Tanh", name="trunk"),
    *(layer(2, name=str(i), inputs=["trunk", columns("trunk", i, 2 * i + 1)]) for i in range(9)),
    outputs=list("012345678"),
)
# The second of three segments writes the gradient of "a" before it has read that of "c".
_SOURCES = {"a": ["encoding"], "b": "a", "c": "b", "d": "ca", "e": "d", "f": "e", "g": "fc"}
CROSSED_SKIPS = graph(
    *(layer(32, "Tanh", name=name, inputs=list(sources)) for name, sources in _SOURCES.items()),
    *[layer(32, "Tanh")] * 2,
    layer(2),
)
# The emulator takes the radiance field without its grid, whose kernels are slow to compile.
_PARTS = named("position", 3, FREQUENCY), named("direction", 3, formula("SphericalHarmonics"))
GRIDLESS = replace(RADIANCE_FIELD, name="gridless", encoding=composite(*_PARTS))
CASES = (
    GRIDLESS,
    replace(RADIANCE_FIELD, card=None),
    SURFACE_FIELD,
    Case("many_readers", 5, None, MANY_READERS),
    *RANDOM_GRAPHS,
)


@over(MIXED_GRAPH, *CASES)
def test_first_order(subject):
    subject.check_first_order("large")


@over(Case("crossed_skips", 3, None, CROSSED_SKIPS, card="sm_90"))
def test_no_gradient_is_overwritten_before_it_is_read(subject):
    subject.check_first_order("small")


@over(replace(MIXED_GRAPH, card=None), *CASES)
def test_second_order(subject):
    subject.check_second_order("small")


@over(
    *(
        replace(case, card=None)
        for case in (RADIANCE_FIELD, SURFACE_FIELD, MIXED_GRAPH, *RANDOM_GRAPHS[::5])
    )
)
def test_saved_and_fewer_results(subject):
    batch = subject.batch("small")
    saved = subject.scratch(subject.field.saved_bytes(len(batch.x)))
    expected = subject.expected_first_order(batch)
    subject.assert_close(subject.forward(batch, saved=saved), expected)
    before = saved.read("saved").copy()
    for result in ("dx", "dparams"):
        subject.assert_close(subject.backward(batch, (result,), saved=saved), expected)
    assert np.array_equal(saved.read("saved"), before)
    expected = subject.expected_second_order(batch, ("ddx",))
    subject.assert_close(subject.double_backward(batch, ("ddx",)), expected)


@over(GRIDLESS)
@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_one_outputs_gradient_does_not_drown_anothers(subject, factor):
    batch = subject.batch("large")
    tilted = replace(batch, dy=batch.dy * np.float32([1, 1, 1, factor]))
    ours, plain = subject.backward(tilted), subject.backward(batch)
    subject.assert_close(ours, subject.expected_first_order(tilted))
    colour = slice(subject.field.layout[2].offset, None)  # the layers that density does not reach
    assert_same_bits({"dparams": ours["dparams"][colour]}, {"dparams": plain["dparams"][colour]})


@over(Case("truncated", 1, None, graph(layer(1, "TruncExp")), precision="float32"))
def test_only_the_derivatives_of_truncexp_are_truncated(subject):
    z = np.float32([[-30], [-15], [0], [14], [15], [30]])
    one = np.ones_like(z)
    batch = replace(subject.batch(len(z)), x=z, params=one[0], dy=one, ddx=one)
    second = subject.double_backward(batch, ("ddx",))
    np.testing.assert_allclose(subject.forward(batch)["y"], np.exp(z), rtol=1e-5)
    for derivative in (subject.backward(batch)["dx"], second["ddy"], second["dx"]):
        np.testing.assert_allclose(derivative, np.exp(z.clip(-15, 15)), rtol=1e-5)
    assert relative_error(second["dx"], subject.expected_second_order(batch, ("ddx",))["dx"]) < 1e-5


@pytest.mark.parametrize("architecture", sorted(CARDS.keys() - {75}))  # which lacks the memory
def test_the_radiance_fields_layers_are_one_kernel(architecture):
    spec = ngpnet.Field(*RADIANCE_FIELD.config, device="cpu").spec
    for request in (Pass("forward"), Pass("backward", dx=True, dparams=True)):
        launches = ngpnet.plan.plan_pass(spec, CARDS[architecture], request).large.launches
        names = [launch.kernel.name for launch in launches]
        assert [name for name in names if "segment" in name or "gemm" in name] == ["ngpnet_segment"]
