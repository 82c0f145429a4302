"""Checkpoints for another platform to open. As a script: exchange.py THEIR_FOLDER OUR_FOLDER"""

import sys
from pathlib import Path

import numpy as np

import ngpnet

ENCODING = {"otype": "HashGrid", "n_levels": 8, "log2_hashmap_size": 10, "per_level_scale": 1.7}
NETWORK = {"n_neurons": 32, "n_hidden_layers": 2, "activation": "Softplus"}
X = np.random.default_rng(0).random((500, 3), np.float32)


def train(trainer: ngpnet.Trainer) -> None:
    for _ in range(5):
        trainer.step(X, X[:, :2] * X[:, 1:], batch_size=128)


def write(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    model = ngpnet.Model(3, 2, ENCODING, NETWORK, seed=2**40 + 1, device="cpu")
    trainer = ngpnet.Trainer(model, {"otype": "L2"}, {"otype": "Adam", "learning_rate": 1e-2})
    train(trainer)
    trainer.save(folder / "trainer.safetensors")
    params, y = model.get_params(), model(X)
    train(trainer)
    np.savez(folder / "expected.npz", params=params, y=y, later_y=model(X))


def check(folder: Path) -> None:
    """Outputs differ in their last bits, as only some processors' code fuses its multiply-adds."""
    trainer = ngpnet.Trainer.load(folder / "trainer.safetensors", "cpu")
    with np.load(folder / "expected.npz") as expected:
        np.testing.assert_array_equal(trainer.model.get_params(), expected["params"])
        np.testing.assert_allclose(trainer.model(X), expected["y"], rtol=0, atol=1e-5)
        train(trainer)
        np.testing.assert_allclose(trainer.model(X), expected["later_y"], rtol=0, atol=1e-5)


if __name__ == "__main__":
    check(Path(sys.argv[1]))
    write(Path(sys.argv[2]))
