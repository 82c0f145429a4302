"""How `Model` and `Trainer` take batches that are arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ngpnet._runtime.array import DeviceArray


def batch_rows(shape: tuple[int, ...], n_input_dims: int) -> int:
    """The number of rows of an `x` of this shape."""
    if len(shape) != 2 or shape[1] != n_input_dims:
        raise ValueError(f"x has shape {shape}, but must have (n, {n_input_dims})")
    return shape[0]


def real_numbers(name: str, array: Any) -> NDArray[np.float32]:
    """`array` as dense and aligned float32, which is a copy only if it must be."""
    is_dlpack_only = hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
    values = np.from_dlpack(array) if is_dlpack_only else np.asarray(array)
    if values.dtype.kind not in "fiu":
        raise TypeError(f"{name} has dtype {values.dtype}, but must hold real numbers")
    return np.require(values, np.float32, ["C_CONTIGUOUS", "ALIGNED"])


def upload(name: str, array: NDArray[Any], device: str) -> NDArray[np.float32] | DeviceArray:
    """`array` as float32 on `device`, for the length of one call."""
    values = real_numbers(name, array)
    if device == "cpu":
        return values
    copy = DeviceArray(values.shape, "float32", device, pooled=True)
    copy.copy_from(values)
    return copy
