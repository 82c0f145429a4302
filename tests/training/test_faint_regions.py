"""Half a picture is learnt, though it hardly counts in the loss. `pytest -s` shows how well."""

import numpy as np
import pytest

import ngpnet
from tests.field.cases import grid, mlp
from tests.training.setups import on_device

FAINT_WEIGHT = 1e-8
ADAM = {"otype": "Adam", "learning_rate": 1e-2, "epsilon": 1e-15}

# Each back end's grid, network, rows and steps, and the picture's most cycles along a side.
SIZES = {
    "cuda": (grid(8, 2, 19, 16, 1.5), mlp(64, 2), 2**16, 500, 16),
    "emulator": (grid(4, 4, 19, 4, 1.5), mlp(32, 1), 2**9, 400, 0.5),
}


def picture(x, cycles):
    """Each colour is a few plane waves."""
    rng = np.random.default_rng(0)
    frequencies, phases = rng.uniform(-cycles, cycles, (2, 12)), rng.random(12)
    waves = np.sin((2 * np.pi * (x @ frequencies + phases)).astype(np.float32))
    return 0.5 + 0.12 * waves.reshape(-1, 3, 4).sum(axis=2)


def fit(device, precision, encoding, network, rows, steps, cycles):
    """The decibels of the bright half and of the faint one, at points that were not trained on."""
    model = ngpnet.Model(2, 3, encoding, network, precision=precision, device=device)
    trainer = ngpnet.Trainer(model, {"otype": "L2"}, ADAM)
    rng = np.random.default_rng(1)
    x = rng.random((16 * rows, 2), np.float32)
    weights = np.where(x[:, 0] < 0.5, 1, FAINT_WEIGHT).astype(np.float32)
    data = on_device(device, x, picture(x, cycles), weights)
    for step in range(steps):
        trainer.learning_rate = ADAM["learning_rate"] * (1 + np.cos(np.pi * step / steps)) / 2
        trainer.step(data[0], data[1], value_weights=data[2], batch_size=rows)

    x = rng.random((max(rows, 4096), 2), np.float32)
    squares = np.square(model(x) - picture(x, cycles))
    return [-10 * np.log10(squares[half].mean()) for half in (x[:, 0] < 0.5, x[:, 0] >= 0.5)]


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_the_faint_half_of_a_picture_is_learnt(device, backend, precision):
    bright, faint = fit(device, precision, *SIZES[backend])
    print(f"\nthe bright half reaches {bright:.1f} dB, and the faint half {faint:.1f} dB")
    assert faint >= 45
