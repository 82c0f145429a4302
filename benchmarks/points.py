"""Sets of 3D points that users really make, and that crowd a table's gradient into few entries."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]
Draw = Callable[[np.random.Generator, int], Points]

_RAY_SAMPLES, _RAY_SPACING = 64, 0.0017


def uniform(random: np.random.Generator, n: int) -> Points:
    return random.random((n, 3))


def with_axes(value: float, *axes: int) -> Draw:
    """Uniform points whose coordinates on `axes` are `value`."""
    return lambda random, n: np.where(np.isin(range(3), axes), value, uniform(random, n))


def lattice(_: np.random.Generator, n: int) -> Points:
    ticks = np.linspace(0, 1, int(np.ceil(np.cbrt(n))))
    return np.stack(np.meshgrid(ticks, ticks, ticks, indexing="ij"), -1).reshape(-1, 3)[:n]


def sphere(random: np.random.Generator, n: int) -> Points:
    return 0.5 + random.normal(0.3, 1e-3, (n, 1)) * _directions(random, (n, 3))


def rays(random: np.random.Generator, n: int) -> Points:
    """Runs of samples close together, as a volume renderer makes them."""
    shape = (-(-n // _RAY_SAMPLES), 1, 3)
    origins, directions = random.uniform(0.25, 0.75, shape), _directions(random, shape)
    samples = origins + directions * _RAY_SPACING * np.arange(_RAY_SAMPLES)[:, None]
    return samples.reshape(-1, 3)[:n]


def _directions(random: np.random.Generator, shape: tuple[int, ...]) -> Points:
    vectors = random.normal(size=shape)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


POINTS: dict[str, Draw] = {
    "uniform": uniform,
    "face-x0": with_axes(0, 0),
    "face-x1": with_axes(1, 0),
    "face-z1": with_axes(1, 2),
    "edge-xy": with_axes(1, 0, 1),
    "edge-yz": with_axes(1, 1, 2),
    "below": with_axes(-1e-3, 0),
    "above": with_axes(1 + 1e-3, 0),
    "clamped": lambda random, n: random.uniform(-0.25, 1.25, (n, 3)).clip(0, 1),
    "lattice": lattice,
    "sphere": sphere,
    "rays": rays,
    "blob": lambda random, n: random.normal(0.4, 0.01, (n, 3)),
    "cell": lambda random, n: random.uniform(0.4, 0.4 + 1e-6, (n, 3)),
}
