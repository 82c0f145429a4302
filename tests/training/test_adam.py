import numpy as np
import pytest

import ngpnet
from ngpnet._runtime.device import get_device
from ngpnet.config import ConfigWarning
from ngpnet.optimizers import parse_optimizer
from ngpnet.plan import plan_pass
from ngpnet.plan.request import Pass
from tests.emulator import emulated_card
from tests.field.cases import grid, mlp
from tests.reference.optimizers import reference_optimizer
from tests.training.setups import (
    ADAM,
    ENCODING,
    apply_gradient,
    ragged_model,
    small_trainer,
    sparse_gradients,
)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"beta1": 0, "beta2": 0},
        {"beta1": 0.5, "beta2": 0.8, "epsilon": 0.1},
        {"beta1": 0.9999, "beta2": 0.9999999},
        {"l2_reg": 0.5, "non_matrix_l2_reg": 2, "non_matrix_learning_rate_factor": 3},
        {"relative_decay": 2, "absolute_decay": 0.01},
        {"clipping_magnitude": 0.2, "gradient_clipping_magnitude": 0.5},
        {"adabound": True, "beta2": 0.5},
        {"optimize_matrix_params": False},
        {"optimize_non_matrix_params": False},
        {"skip_zero_grad_non_matrix_params": False, "non_matrix_l2_reg": 0.1},
    ],
    ids=lambda keys: "-".join(keys) or "defaults",
)
def test_each_key_against_float64(device, keys):
    model = ragged_model(device)
    start = model.get_params()
    trainer, reference = (
        ngpnet.Trainer(model, optimizer=ADAM | keys),
        reference_optimizer(ADAM | keys, model),
    )
    for gradient in sparse_gradients(6, len(start)):
        apply_gradient(trainer, gradient)
        reference.step(gradient)
    np.testing.assert_allclose(model.get_params(), reference.w, rtol=0, atol=3e-7)
    unmoved = reference.k == 0
    np.testing.assert_array_equal(model.get_params()[unmoved], start[unmoved])


@pytest.mark.emulate(None)
@pytest.mark.parametrize(("beta2", "count_bytes"), [(0.9997, 2), (0.99999, 4)])
def test_step_counts_pass_16_bits(device, beta2, count_bytes):
    config = {"learning_rate": 0, "beta2": beta2}
    assert parse_optimizer(config).arrays[-1].dtype == f"uint{8 * count_bytes}"
    model = ngpnet.Model(2, encoding=ENCODING | {"n_levels": 1}, device=device)
    trainer = ngpnet.Trainer(model, optimizer=config)
    model.set_params(np.zeros(model.field.n_params))
    trainer.dparams.copy_from(np.ones(model.field.n_params))
    for _ in range(2**16 + 1):
        trainer.apply()
    trainer.learning_rate = 1
    trainer.apply()
    # A constant gradient moves a weight by the rate, but for what v's sum has lost to rounding.
    np.testing.assert_allclose(model.get_params(), -1, rtol=2e-3)
    assert trainer.steps == 2**16 + 2


def test_the_learning_rate_changes_between_steps(device):
    trainer = small_trainer(device)
    reference = reference_optimizer(ADAM, trainer.model)
    assert trainer.learning_rate == 1e-2
    gradients = sparse_gradients(4, trainer.model.field.n_params)
    for rate, gradient in zip([0.1, 0, np.float32(0.5), 1e-3], gradients, strict=True):
        trainer.learning_rate = reference.c["learning_rate"] = rate
        assert trainer.learning_rate == rate
        apply_gradient(trainer, gradient)
        reference.step(gradient)
    np.testing.assert_allclose(trainer.model.get_params(), reference.w, rtol=0, atol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("index", [0, 5001, -1])
def test_a_non_finite_gradient_leaves_no_trace(device, value, index):
    config = ADAM | {"adabound": True, "beta2": 0.5}  # these bounds depend on the global step
    spoiled, clean = (ngpnet.Trainer(ragged_model(device), optimizer=config) for _ in range(2))
    for gradient in sparse_gradients(2, clean.model.field.n_params):
        apply_gradient(clean, gradient)
        bad = gradient.copy()
        bad[index] = value
        apply_gradient(spoiled, bad)
        apply_gradient(spoiled, gradient)
    np.testing.assert_array_equal(spoiled.model.get_params(), clean.model.get_params())
    assert (spoiled.steps, spoiled.skipped_steps, clean.skipped_steps) == (2, 2, 0)


@pytest.mark.parametrize("keys", [{"epsilon": 0}, {"beta2": 0}])
def test_extreme_finite_gradients_leave_finite_weights(device, keys):
    trainer = small_trainer(device, optimizer=ADAM | keys | {"l2_reg": 0})
    gradient = np.resize([0, 1e-44, -1e-30, 1e20, -3e38], trainer.model.field.n_params)
    for _ in range(3):
        apply_gradient(trainer, gradient)
    assert np.isfinite(trainer.model.get_params()).all()
    assert trainer.steps == 3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("otype", "Adamax"),
        ("learning_rate", -1),
        ("learning_rate", float("nan")),
        ("beta1", 1),
        ("beta2", 1 - 1e-10),
        ("epsilon", "small"),
        ("clipping_magnitude", -1),
        ("adabound", "yes"),
    ],
)
def test_a_bad_value_is_named(key, value):
    with pytest.raises(ValueError, match=f'optimizer: "{key}" is'):
        parse_optimizer({key: value})


def test_a_misspelt_key_gets_a_warning():
    with pytest.warns(ConfigWarning, match='did you mean "learning_rate"'):
        parse_optimizer({"learningrate": 1})


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("skips_zeros", [True, False])
def test_a_slice_that_is_summed_in_several_rounds_moves_each_entry_once(
    backend, device, skips_zeros
):
    """Where x is 1, rows touch a third more groups of entries than slices are sized for."""
    device = emulated_card(chunk_rows=2**20) if backend == "emulator" else device
    encoding = grid(1, 2, 21 if backend == "emulator" else 24, 2**12)
    optimizer = ADAM | {"skip_zero_grad_non_matrix_params": skips_zeros, "non_matrix_l2_reg": 0.1}
    whole, halves = (
        ngpnet.Trainer(ngpnet.Model(3, 2, encoding, mlp(16, 1), device=device), optimizer=optimizer)
        for _ in range(2)
    )
    plan = plan_pass(
        whole.model.field.spec, get_device(device).limits, Pass("backward", dparams=True)
    )
    slices = next(each.blocks for each in plan.large.launches if each.blocks.doubles_from)
    x = np.random.default_rng(0).random((slices.group_rows * slices.doubles_from, 3), "f")
    x[:, 0] = 1
    whole.step(x, x[:, 1:])
    halves.gradient(x, x[:, 1:])
    halves.apply()
    np.testing.assert_array_equal(whole.model.get_params(), halves.model.get_params())
