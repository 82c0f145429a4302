"""An optimizer's two buffers on the device, and their contents by name."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ngpnet._runtime.array import DeviceArray
from ngpnet.jit.declarations import offset_of, struct_type
from ngpnet.layout import Layout
from ngpnet.optimizers.placement import Placement, Stored
from ngpnet.optimizers.state import Stage

_HEAD = "TrainingState"  # of the state block
COUNTERS = ("seed", "steps", "skipped_steps")
PIECE_LENGTH = 2**20  # the most values of a tensor that are on the host at once


@dataclass(frozen=True)
class Tensor:
    """Values in `buffer`, which travel to and from the host in pieces, in row-major order."""

    buffer: DeviceArray
    at: Stored

    @staticmethod
    def whole(array: DeviceArray, n_fields: int = 1) -> "Tensor":
        return Tensor(array, Stored(0, array.dtype_name, array.size // n_fields, n_fields=n_fields))

    def read(self) -> Iterator[NDArray[Any]]:
        for piece in self._pieces():
            yield np.ascontiguousarray(piece.numpy().view(self.at.dtype)[:: self.at.step])

    def write(self, next_values: Callable[[int], NDArray[Any]]) -> None:
        """`next_values(n)` gives the `n` values after those that it gave before."""
        for piece in self._pieces():
            contents = piece.numpy() if self.at.step > 1 else np.empty(piece.shape, piece.dtype)
            own = contents.view(self.at.dtype)[:: self.at.step]
            own[:] = next_values(len(own))
            piece.copy_from(contents)

    def _pieces(self) -> Iterator[DeviceArray]:
        at, unit = self.at, self.buffer.dtype.itemsize
        width = np.dtype(at.dtype).itemsize // unit  # a value, in the buffer's elements
        count = PIECE_LENGTH // at.step
        for field, row in product(range(at.n_fields), range(at.rows)):
            first = field * (self.buffer.size // at.n_fields) + at.offset // unit
            run = self.buffer[first + row * at.pitch * width :]
            for start in range(0, at.length, count):
                last = min(start + count, at.length) - 1
                yield run[start * at.step * width : (last * at.step + 1) * width]


class OptimizerMemory:
    """Each field has its own part of both. Callers wait for the steps before they read or write."""

    def __init__(self, root: Stage, layout: Layout, seed: int, device: str, n_fields: int) -> None:
        self.placement, self._n_fields = Placement(root, layout, n_fields), n_fields
        block = np.array(self.placement.state, np.uint8)
        _head(block)["seed"], _head(block)["learning_rate"] = seed, root.learning_rate
        self.state = DeviceArray.from_numpy(np.tile(block, n_fields), device)
        self.arrays = DeviceArray.zeros(n_fields * self.placement.arrays_bytes, "uint8", device)

    def counter(self, name: str) -> Any:
        """An int, or for several fields an array of them."""
        counts = _head(self.state.numpy().reshape(self._n_fields, -1))[name][:, 0]
        return int(counts[0]) if self._n_fields == 1 else counts.astype(np.int64)

    def tensors(self) -> dict[str, Tensor]:
        """All that outlives a step."""
        places = {
            f"trainer.{name}": (self.state, Stored(offset_of(_HEAD, name), "uint64", 1))
            for name in COUNTERS
        }
        places |= {name: (self.arrays, at) for name, at in self.placement.stored.items()}
        return {
            name: Tensor(buffer, replace(at, n_fields=self._n_fields))
            for name, (buffer, at) in places.items()
        }


def _head(block: NDArray[Any]) -> NDArray[Any]:
    return block[..., : struct_type(_HEAD).itemsize].view(struct_type(_HEAD))
