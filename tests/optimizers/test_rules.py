"""Optimizers on given gradients, against the recordings and against float64."""

import numpy as np
import pytest

import ngpnet
from ngpnet.config import ConfigWarning
from ngpnet.optimizers import parse_optimizer
from tests.optimizers.trees import NOVOGRAD, SGD, SHAMPOO, TREES, composite, ema, wrapped
from tests.recorded import Recording, names, recorded_params
from tests.reference import relative_error
from tests.reference.optimizers import reference_optimizer
from tests.training.setups import (
    ENCODING,
    apply_gradient,
    ragged_model,
    small_trainer,
    sparse_gradients,
)


@pytest.mark.parametrize("name", names("optimizer_*"))
def test_recorded_steps(device, name):
    """The exceptions are those in tests/recorded/README.md."""
    recording = Recording(name)
    model = ngpnet.Model(**recording.field_arguments, device=device)
    trainer = ngpnet.Trainer(model, optimizer=recording.config["optimizer"])
    start = recorded_params(model.field.n_params)
    model.set_params(start)
    kept = np.arange(256 if name == "optimizer_novograd" else len(start))
    kept = np.delete(kept, [522, 585] if name == "optimizer_batched" else [])
    tolerance = 3e-4 if name in ("optimizer_lookahead", "optimizer_novograd") else 2.5e-5
    offset = start if name == "optimizer_average" else 0
    for step, gradient in enumerate(recording["gradients"]):
        apply_gradient(trainer, gradient)
        params, inference = model.get_params(), model.inference_params.numpy() + offset
        assert relative_error(params[kept], recording["params"][step][kept]) <= tolerance
        assert relative_error(inference[kept], recording["inference_params"][step][kept]) <= 1e-3


def check_against_float64(model, config, steps, tolerance):
    """`tolerance` is for each block, relative to how far it has moved."""
    start = model.get_params()
    trainer, reference = ngpnet.Trainer(model, optimizer=config), reference_optimizer(config, model)
    for step, gradient in enumerate(sparse_gradients(steps, len(start))):
        if step == 4:
            trainer.learning_rate *= 2
        apply_gradient(trainer, gradient)
        reference.step(gradient, 2 if step >= 4 else 1)
        params, inference = model.get_params(), model.inference_params.numpy()
        for ours, expected in (params, reference.w), (inference, reference.inference()):
            errors = ours - expected
            for name, offset, shape in model.field.layout:
                part = slice(offset, offset + np.prod(shape))
                moved = np.abs(expected - start)[part].max()
                assert np.abs(errors[part]).max() <= tolerance * moved + 2e-7, (step, name)


@pytest.mark.parametrize(
    "config", [SGD, NOVOGRAD, *TREES.values()], ids=["sgd", "novograd", *TREES]
)
def test_trees_against_float64(device, config):
    check_against_float64(
        ragged_model(device), config, 13, 1e-3 if "Shampoo" in str(config) else 1e-5
    )


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"cg_on_momentum": False, "frobenius_normalization": False, "identity": 0.2, "beta3": 0.5},
    ],
    ids=["on_momentum", "on_gradient"],
)
def test_shampoo_against_float64(backend, device, keys):
    """Matrices span several ragged tiles, and the roots' interval changes at step 100."""
    width, steps = (20, 7) if backend == "emulator" else (70, 135)
    network = {"n_neurons": width, "n_hidden_layers": 3, "bias": True}
    model = ngpnet.Model(2, 3, ENCODING, network, device=device)
    # absolute_decay jumps where a weight crosses 0, and among so many some do within rounding.
    check_against_float64(model, SHAMPOO | keys | {"absolute_decay": 0}, steps, 2e-3)


@pytest.mark.emulate(None)
@pytest.mark.parametrize("config", [NOVOGRAD, SHAMPOO], ids=["novograd", "shampoo"])
@pytest.mark.parametrize("values", [[0], [1], [0, 1e-44, -1e-30, 1e20, -3e38]])
@pytest.mark.filterwarnings("ignore::ngpnet.config.ConfigWarning")
def test_degenerate_gradients_leave_finite_weights(device, config, values):
    trainer = small_trainer(device, optimizer=config | {"epsilon": 0, "identity": 0, "l2_reg": 0})
    for _ in range(12):
        apply_gradient(trainer, np.resize(values, trainer.model.field.n_params))
    assert np.abs(trainer.model.get_params()).max() < 1


@pytest.mark.parametrize("tree", TREES)
def test_the_canonical_config_gives_the_same_tree(tree):
    root = parse_optimizer(TREES[tree])
    assert parse_optimizer(root.config) == root


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ema({"beta1": 2}), r'optimizer\.nested: "beta1" is 2'),
        (wrapped("EMA", {}, decay=1), '"decay" is 1'),
        (wrapped("Average", {}, n_samples=0), '"n_samples" is 0'),
        (wrapped("Batched", {}, batch_size_multiplier=0), '"batch_size_multiplier" is 0'),
        (wrapped("Lookahead", {}, alpha=1.5), '"alpha" is 1.5'),
        (wrapped("ExponentialDecay", {}, decay_interval=0), '"decay_interval" is 0'),
        (wrapped("Composite", {}), '"nested" is {}, but must be a list'),
        (composite((10**6, SGD)), '"n_params_to_optimize" add up to 1000000'),
        (SHAMPOO | {"identity": 2}, '"identity" is 2'),
    ],
)
def test_a_bad_value_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        small_trainer("cpu", optimizer=config)


def test_a_child_without_parameters_gets_a_warning():
    with pytest.warns(ConfigWarning, match=r"nested\[1\].*trains nothing"):
        parse_optimizer(composite((8, SGD), (0, SGD)))
