"""`Model.hessian`, and steps with a loss on the Laplacian, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

import ngpnet
from tests.field.cases import Case, grid, mlp, over
from tests.field.graphs import MIXED_GRAPH
from tests.field.scenes import CONTRACTED_FIELD, clear_of_faces, far_and_near
from tests.field.vocabulary import MIXTURE, SMOOTH_GRID
from tests.reference import ReferenceField
from tests.reference.objective import hessian, jacobian, laplacian_term
from tests.runtime.graphs import Graph
from tests.training.problems import SURFACE, WEIGHTS, Problem
from tests.training.setups import drawn_rows, on_device

# Four inputs take two sweeps.
SHALLOW = Case("shallow", 4, None, mlp(16, 0, output="Sigmoid", bias=True), 2, "sm_75")
FINE = grid(8, 2, 14, 16, max_resolution=4096)
OTHERS = (
    Case("tanh", 3, None, mlp(64, 3, "Tanh", bias=True), 1),
    Case("line", 1, None, mlp(32, 2, "Sine", bias=True), 3, precision="float32"),
    Case("fine", 3, {**FINE, "interpolation": "Smoothstep"}, mlp(64, 2, "Softplus"), 1),
    Case("fine_linear", 2, FINE, mlp(32, 1, "SiLU", "Tanh"), 3),
    Case("bare_grid", 2, SMOOTH_GRID, precision="bfloat16"),
    Case("mixture", 8, MIXTURE, mlp(32, 1, "Softplus"), 1),
    Case("wide", 3, SMOOTH_GRID, mlp(256, 2, "SiLU"), 1),
    replace(MIXED_GRAPH, card=None),
)
SMALL = replace(SURFACE, card=None)


class CurvedProblem(Problem):
    """Its Laplacian term is about as large as the others."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        reference, rng, n = self.subject.reference, np.random.default_rng(2), len(self.x)
        target = np.zeros((n, reference.n_output_dims))
        size = laplacian_term(reference, self.params, self.x, target, 1)[0] ** 0.5
        weights = rng.uniform(0.5, 2, n) * (rng.random(n) < 0.7) / size**2
        target = np.where(weights[:, None] > 0, rng.normal(size, size, target.shape), np.nan)
        self.data["target_laplacian"] = target.astype(np.float32)
        self.data["laplacian_weights"] = weights.astype(np.float32)

    def gradient(self, **arguments):
        loss = self.trainer.gradient(**arguments)
        assert float(loss) == pytest.approx(sum(loss.terms) + loss.laplacian)
        return (*loss.terms, loss.laplacian), self.trainer.dparams.numpy()

    def expected(self, data, **options):
        terms, dparams = super().expected(data, **options)
        arrays = data["x"], data["target_laplacian"], data["laplacian_weights"]
        term, more = laplacian_term(self.subject.reference, self.params, *arrays, **options)
        return (*terms, term), dparams + more


def check_hessian(problem, **options):
    inputs = problem.subject.reference, problem.x, problem.params
    functions = ReferenceField.forward, jacobian, hessian
    for ours, function in zip(problem.model.hessian(problem.x), functions, strict=True):
        theirs = function(*inputs, **options)
        assert ours.shape == theirs.shape
        problem.subject.assert_close(*({"y": a.reshape(len(a), -1)} for a in (ours, theirs)))


def rows(backend):
    return 17 if backend == "cpu" else 200


@pytest.fixture
def small(device, backend):
    return CurvedProblem(SMALL, device, backend)


def test_the_reference_is_the_derivative_of_its_term():
    problem = CurvedProblem(SMALL, "cpu", "cpu", 20)
    field, data = ReferenceField(*SMALL.config, False), problem.data
    direction = np.random.default_rng(0).normal(size=field.n_params)
    arrays = data["x"], data["target_laplacian"], data["laplacian_weights"]

    def at(step):
        return laplacian_term(field, problem.params + step * direction, *arrays)

    difference = (at(1e-4)[0] - at(-1e-4)[0]) / 2e-4
    assert at(0)[1] @ direction == pytest.approx(difference, rel=1e-3)


@over(SHALLOW, SMALL, *OTHERS)
def test_hessian(case, device, backend):
    check_hessian(Problem(case, device, backend, rows(backend)))


@over(SURFACE, SHALLOW)
def test_all_terms_of_a_large_batch(case, device, backend):
    problem = CurvedProblem(case, device, backend, 200 if backend == "cpu" else "large")
    problem.check(problem.data)


@over(*OTHERS)
def test_all_terms(case, device, backend):
    problem = CurvedProblem(case, device, backend, rows(backend))
    problem.check(problem.data)


@over(*OTHERS[2:4])
def test_the_term_alone_on_fresh_tables(case, device, backend):
    problem = CurvedProblem(case, device, backend, rows(backend), table_scale=1e-4)
    alone = {name: problem.data[name] for name in ("x", "target_laplacian", "laplacian_weights")}
    problem.check(alone, dict.fromkeys(WEIGHTS, 0))


@over(CONTRACTED_FIELD)
def test_a_contraction(case, device, backend):
    draw = clear_of_faces(ReferenceField(*case.config), far_and_near)
    problem = CurvedProblem(case, device, backend, rows(backend), draw=draw)
    check_hessian(problem)
    problem.check(problem.data)


@pytest.mark.emulate(None)
class TestOptions:
    def test_active_levels(self, small):
        small.model.active_levels = 2
        check_hessian(small, active_levels=2)
        small.check(small.data, active_levels=2)

    @pytest.mark.parametrize("weight", [None, 0.25, 0])
    def test_a_weight_that_is_a_number(self, small, weight):
        target = small.data["target_laplacian"][:, 0]
        given = {"target_laplacian": np.nan_to_num(target) if weight != 0 else target}
        given |= {"x": small.x, "laplacian_weights": weight, "eikonal_weights": 0.1}
        meaning = {"value_weights": 0, "gradient_weights": 0}
        small.check(given, meaning | {"laplacian_weights": 1 if weight is None else weight})

    def test_a_step_without_the_term_has_none(self, small):
        assert small.trainer.gradient(**small.data).laplacian > 0
        assert small.trainer.gradient(small.x, eikonal_weights=1).laplacian == 0

    def test_targets_and_weights_are_drawn_with_their_rows(self, small):
        terms, dparams = small.gradient(**small.data, batch_size=300)
        drawn = drawn_rows(1337, 0, 300, 200)
        expected = small.gradient(**{name: array[drawn] for name, array in small.data.items()})
        assert terms == expected[0] and np.array_equal(dparams, expected[1])

    def test_a_nan_target_that_counts_skips_the_step(self, small):
        assert np.isnan(float(small.trainer.step(**small.data | {"laplacian_weights": 1})))
        assert (small.trainer.steps, small.trainer.skipped_steps) == (0, 1)
        assert np.array_equal(small.model.get_params(), small.params)

    def test_no_rows(self, small):
        assert float(small.trainer.step(**{k: a[:0] for k, a in small.data.items()})) == 0
        assert small.model.hessian(small.x[:0])[2].shape == (0, 1, 3, 3)


@over(SMALL, replace(SHALLOW, card=None))
def test_a_step_is_its_two_halves(case, device, backend):
    whole, halves = (CurvedProblem(case, device, backend) for _ in range(2))
    loss = float(halves.trainer.gradient(**halves.data))
    halves.trainer.apply()
    assert float(whole.trainer.step(**whole.data)) == loss
    assert np.array_equal(whole.model.get_params(), halves.model.get_params())
    assert not np.array_equal(whole.model.get_params(), whole.params)


@pytest.mark.backends("cuda")
def test_replays_equal_steps(device, backend):
    direct, captured = (CurvedProblem(SMALL, device, backend) for _ in range(2))
    arguments = dict(zip(direct.data, on_device(device, *direct.data.values()), strict=True))
    arguments["batch_size"], graph = 300, Graph(device)
    assert float(captured.trainer.step(**arguments)) == float(direct.trainer.step(**arguments))
    with graph.capture() as stream:
        loss = captured.trainer.step(**arguments, stream=stream)
    for _ in range(3):
        graph.replay()
        assert loss.laplacian == direct.trainer.step(**arguments).laplacian
    assert np.array_equal(captured.model.get_params(), direct.model.get_params())


@pytest.mark.backends("emulator")
def test_a_gpu_refuses_the_hessian_of_too_many_inputs(device):
    model = ngpnet.Model(129, 1, network=mlp(16, 1), device=device)
    with pytest.raises(ValueError, match="129 inputs, but hessian takes at most 128"):
        model.hessian(np.zeros((1, 129)))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_laplacian": None}, "laplacian_weights is given, but target_laplacian is not"),
        ({"target_laplacian": np.ones((200, 3))}, r"target_laplacian has shape \(200, 3\)"),
        ({"laplacian_weights": -1}, "laplacian_weights is -1"),
    ],
)
def test_mistakes_are_named(small, change, message):
    with pytest.raises(ValueError, match=message):
        small.trainer.step(**small.data | change)
