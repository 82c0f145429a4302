"""Random inputs on which rounding cannot excuse a wrong result."""

from dataclasses import dataclass, replace

import numpy as np

from tests.reference import round_to
from tests.reference.numbers import ROUNDOFF

# Of the weights into each activation: enough to leave its linear range, too little to saturate.
GAINS = {"relu": 1.4, "leakyrelu": 1.4, "exponential": 0.4, "truncexp": 0.4, "sigmoid": 2.0}
KINK_CLEARANCE = 5  # standard deviations


@dataclass(frozen=True)
class Batch:
    x: np.ndarray
    params: np.ndarray
    dy: np.ndarray
    ddx: np.ndarray
    ddparams: np.ndarray
    v: np.ndarray

    @property
    def u(self):
        return self.ddx

    def rows(self, index):
        return replace(self, **{k: getattr(self, k)[index] for k in ("x", "dy", "ddx", "v")})

    def weighted(self, factors):
        """With `dy` multiplied by a number, or by one number for each row."""
        return replace(self, dy=self.dy * np.asarray(factors, np.float32).reshape(-1, 1))


def between(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


def around_faces(rng, shape):
    """Coordinates on both sides of 0 and 1, at distances that find cell -1 at any resolution."""
    offsets = rng.choice([-1, 0, 1], shape, p=[0.5, 0.1, 0.4]) * 2 ** rng.uniform(-12, -1, shape)
    return rng.choice([0, 0, 1], shape) + offsets


def rays(rng, shape):
    """Runs of 64 samples close together, as a volume renderer makes them."""
    origins, directions = rng.uniform(0.25, 0.75, shape), rng.normal(size=shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    ray, step = np.divmod(np.arange(shape[0]), 64)
    return origins[ray] + 0.0017 * step[:, None] * directions[ray]


def random_params(reference, rng, table_scale=1.0):
    params = rng.uniform(-table_scale, table_scale, reference.n_params)
    for layer in reference.network.layers if reference.network else ():
        gain = GAINS.get(layer.activation, 1) / layer.keys.get("sine_frequency", 1)
        params[layer.matrix] = rng.normal(0, gain / layer.n_in**0.5, layer.n_in * layer.n_out)
        params[layer.bias] = rng.normal(0, gain / 4, params[layer.bias].shape)
    return params


def random_batch(case, reference, n, *, draw=None, table_scale=1.0, active_levels=None):
    """Rows that come within rounding of a ReLU's kink are drawn again.

    There either slope is right, and one such row would hide an error of a percent. Inputs,
    parameters and `dy` are exact in the case's formats, so the reference sees the same numbers.
    """
    rng, draw = np.random.default_rng(n), draw or between(0, 1)
    params = random_params(reference, rng, table_scale)
    params = round_to(round_to(params, case.precision), case.param_dtype)
    x, pending = np.empty((n, case.n_input_dims), np.float32), np.arange(n)
    noise = max(ROUNDOFF[case.precision] / 2, 1e-6)
    for _ in range(500):
        x[pending] = round_to(draw(rng, (len(pending), case.n_input_dims)), case.input_dtype)
        clearance = reference.kink_clearance(x[pending], params, noise, active_levels=active_levels)
        pending = pending[clearance < KINK_CLEARANCE]
        is_hopeless = len(pending) == n > 1000
        if is_hopeless or not len(pending):
            break
    assert not len(pending), "too many kinks for this precision: use a smaller network"
    dy = round_to(rng.normal(0.25, 1, (n, reference.n_output_dims)), case.output_dtype)
    ddparams = random_params(reference, rng, table_scale).astype(np.float32)
    ddx, v = (round_to(rng.normal(size=x.shape), case.input_dtype) for _ in range(2))
    return Batch(x, params, dy, ddx, ddparams, v)
