"""Kernels that start early, or run side by side, give the bits of those that take turns."""

import numpy as np
import pytest

import ngpnet
from tests.optimizers.trees import wrapped
from tests.plan.test_compiles import VOLUME
from tests.training.setups import ADAM, on_device

pytestmark = pytest.mark.backends("cuda")

N_STEPS, SPOILT_STEP = 12, 5
# The rate changes at every step, so a block that reads the next step's shows.
DECAYING = wrapped("ExponentialDecay", ADAM, decay_base=0.9, decay_start=0, decay_interval=1)


def trained_params(device, x, target, spoilt):
    model = ngpnet.Model(*VOLUME.config, device=device)
    trainer = ngpnet.Trainer(model, optimizer=DECAYING)
    for step in range(N_STEPS):
        trainer.step(x.ptr, (spoilt if step == SPOILT_STEP else target).ptr, n=len(x))
    assert trainer.steps == N_STEPS - 1
    return model.get_params()


@pytest.mark.parametrize("n", [2**13, 2**17])
@pytest.mark.parametrize("side", [1, 0.02], ids=["cube", "blob"])
def test_overlapped_steps_equal_steps_in_turn(device, monkeypatch, n, side):
    x = side * np.random.default_rng(0).random((n, 3), np.float32)
    target = np.sin(9 * x[:, :1] / side)
    batch = on_device(device, x, target, np.full_like(target, np.nan))
    overlapped = trained_params(device, *batch)
    monkeypatch.setenv("NGPNET_EARLY_START", "0")
    np.testing.assert_array_equal(overlapped, trained_params(device, *batch))


def test_halves_have_the_bits_of_a_step_whose_sums_share_the_card(device):
    x = np.random.default_rng(0).random((2**17, 3), np.float32)
    whole, halves = (
        ngpnet.Trainer(ngpnet.Model(*VOLUME.config, device=device), optimizer=DECAYING)
        for _ in range(2)
    )
    for _ in range(3):
        whole.step(x, np.sin(9 * x[:, :1]))
        halves.gradient(x, np.sin(9 * x[:, :1]))
        halves.apply()
    np.testing.assert_array_equal(whole.model.get_params(), halves.model.get_params())
