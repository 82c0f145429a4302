"""A wide network's loss gives its thin last layer a weight gradient on the way forward."""

import numpy as np
import pytest

import ngpnet
from ngpnet.config import parse_field
from ngpnet.layout import build_layout
from ngpnet.plan.passes import plan_gradient
from ngpnet.plan.request import FieldSpec
from tests.field.cases import Case, formula, grid, mlp, over
from tests.field.graphs import graph, layer
from tests.field.test_descents import RAGGED
from tests.plan.test_compiles import CARDS
from tests.reference import loss_and_gradient
from tests.training.problems import Problem

TWO_HEADS = graph(
    layer(144, "ReLU", name="trunk"),
    layer(144),
    layer(32, "ReLU"),
    layer(3, "Sigmoid", name="colour"),
    outputs=[{"from": "trunk", "columns": [0, 1]}, "colour"],
)
CASES = (
    Case("streamed", 3, formula("Frequency", n_frequencies=10), mlp(256, 3), 4, "sm_90"),
    Case("ragged", 39, None, RAGGED, card="sm_86"),
    Case("resident", 3, grid(), mlp(144, 1), 16, "sm_90"),
    Case("two_heads", 3, grid(), TWO_HEADS, card="sm_90", precision="bfloat16"),
)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_last_layer_has_no_kernel_of_its_own(case):
    layout = build_layout(parse_field(*case.config))
    plan = plan_gradient(FieldSpec(layout, case.precision, "float32", "float32"), CARDS[90], "L2")
    names = [launch.kernel.name for launch in plan.large.launches]
    assert names.count("ngpnet_gemm_weights") == len(layout.layers) - 1


def check_weighted_loss(case, device, backend, weigh):
    problem = Problem(case, device, backend, 257)
    subject, x, params = problem.subject, problem.x, problem.params
    source = np.arange(subject.rows("large")) % len(x)
    weights = weigh(len(source)).astype(np.float32)
    target = np.nan_to_num(problem.data["target"])
    dy = loss_and_gradient("L2", subject.reference.forward(x, params), target)[1]
    dy *= np.bincount(source, weights)[:, None] * len(x) / len(source)
    _, dparams = problem.gradient(x=x[source], target=target[source], value_weights=weights)
    expected = subject.reference.backward(x, params, dy)[1]
    subject.assert_close({"dparams": dparams}, {"dparams": expected})


@pytest.mark.backends("emulator", "cuda")
@over(*CASES)
def test_all_gradients(case, device, backend):
    check_weighted_loss(case, device, backend, np.ones)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("octaves", [(-70, -40), (40, 10)], ids=["rising", "falling"])
@over(CASES[2])
def test_rows_of_any_size(case, device, backend, octaves):
    check_weighted_loss(case, device, backend, lambda n: 2 ** np.linspace(*octaves, n))


@pytest.mark.backends("emulator", "cuda")
@over(CASES[2])
def test_a_step_is_skipped_if_only_the_last_layers_gradient_is_too_large(case, device, backend):
    problem = Problem(case, device, backend, 257)
    params, last = problem.params.copy(), problem.subject.reference.network.layers[-1]
    params[last.matrix] = 0  # so the gradient goes no further
    problem.model.set_params(params)
    trainer = ngpnet.Trainer(problem.model)
    x = problem.x[np.arange(problem.subject.rows("large")) % 257]
    for target, steps in ((2.0**90, 0), (1, 1)):
        trainer.step(x, np.full((len(x), 16), target, np.float32))
        assert trainer.steps == steps
