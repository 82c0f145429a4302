"""How a trainer reads the optional terms of its loss."""

import struct
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from ngpnet._runtime.call import is_array

LOWEST_POINTER = 2**20  # an int below this is a weight, and any other a pointer
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class LossTerms(NamedTuple):
    """The weighted parts of a loss on values and gradients."""

    value: float
    gradient: float
    eikonal: float


def split_weights(name: str, weights: Any, default: float) -> tuple[Any, int]:
    """A buffer with a weight for each row, or else None and the bits of a float32 for all rows."""
    if weights is None:
        weights = default
    if isinstance(weights, np.ndarray):
        if weights.dtype == bool or (weights.ndim == 0 and weights.dtype.kind in "iu"):
            weights = weights.astype(np.float32)
        if weights.ndim > 0:
            return weights, 0
        weights = weights.item()
    if isinstance(weights, bool) or not isinstance(weights, Real):
        if not is_array(weights):
            raise TypeError(f"{name} must be a number or an array, not {type(weights).__name__}")
        return weights, 0
    if isinstance(weights, Integral) and int(weights) >= LOWEST_POINTER:
        return int(weights), 0
    number = float(weights)
    if not 0 <= number <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} is {weights}, but must be finite and not negative")
    return None, int.from_bytes(struct.pack("<f", abs(number)), "little")
