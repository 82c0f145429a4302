"""Where a tree of stages keeps things on the device, for one model.

The *state block* holds the trainer's counters and then each stage's settings, so that they are not
compiled into a kernel. A second buffer holds the stages' arrays, one after another. Both are laid
out parents first. A Composite's child sees only its slice, from the multiple of four before it.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ngpnet.layout import Layout
from ngpnet.optimizers.blocks import block_arrays, blocks_between, count_shares, pack_blocks
from ngpnet.optimizers.state import AVERAGING, BLOCKWISE, TRAINING_STATE, Array, Stage, capacity
from ngpnet.rounding import round_up

_SLICE = struct.Struct("=2I2Qf4x")  # the twin of `Slice` in math/optimizer_wrappers.cuh
_BLOCKWISE = struct.Struct("=24x9Q4I")  # and of `Blockwise` in math/block_optimizers.cuh
_FROZEN = Stage("Frozen", {}, 0)


@dataclass(frozen=True)
class Node:
    """A stage in its place."""

    stage: Stage
    settings_offset: int  # in the state block
    arrays_offset: int  # the bytes for each parameter that come before its own arrays
    nested: tuple["Node", ...] = ()
    n_teams: int = 0  # that run each phase of a blockwise stage

    def walk(self) -> Iterator["Node"]:
        yield self
        for node in self.nested:
            yield from node.walk()

    @property
    def cpp_type(self) -> str:
        kind = "Blockwise" if self.stage.kind in BLOCKWISE else self.stage.kind
        offsets = str(self.settings_offset), str(self.arrays_offset)
        arguments = [*self.stage.types, *offsets, *(node.cpp_type for node in self.nested)]
        return f"{kind}Stage<{', '.join(arguments)}>"


@dataclass(frozen=True)
class Stored:
    """An array that outlives a step: `rows` runs of `length` values, `pitch` values apart."""

    offset: int  # in bytes
    dtype: str
    length: int
    rows: int = 1
    pitch: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, self.length) if self.rows > 1 else (self.length,)


@dataclass(frozen=True)
class _ParamRange:
    """The parameters `[begin, end)` of a stage, and where the arrays over them start."""

    begin: int
    end: int
    origin: int

    @property
    def base(self) -> int:
        return self.begin // 4 * 4

    @property
    def capacity(self) -> int:
        return capacity(self.end - self.base)


class Placement:
    """Raises ValueError if a Composite's slices do not fit."""

    def __init__(self, root: Stage, layout: Layout) -> None:
        self._layout = layout
        self.state = bytearray(TRAINING_STATE.itemsize)  # the state block, with a blank head
        self.arrays_bytes = 0
        self.stored: dict[str, Stored] = {}
        self.root = self._place(root, "optimizer", _ParamRange(0, layout.n_params, 0))

    @property
    def cpp_type(self) -> str:
        return f"StageTree<{self.root.cpp_type}>"

    @property
    def blockwise(self) -> list[Node]:
        return [node for node in self.root.walk() if node.stage.kind in BLOCKWISE]

    def _place(self, stage: Stage, path: str, params: _ParamRange) -> Node:
        offsets = len(self.state), (self.arrays_bytes - params.origin) // params.capacity
        if stage.kind == "Composite":
            return Node(stage, *offsets, self._place_slices(stage, path, params))
        arrays = stage.arrays
        if stage.kind in AVERAGING and stage.nested[0].averages:
            arrays = (Array("nested.inference_params"), *arrays)
        starts = [self._per_parameter(array, path, params) for array in arrays]
        if stage.kind in BLOCKWISE:
            return Node(stage, *offsets, n_teams=self._place_blocks(stage, path, params, starts))
        self._append(stage.settings)
        nested = tuple(self._place(each, f"{path}.nested", params) for each in stage.nested)
        return Node(stage, *offsets, nested)

    def _place_slices(self, stage: Stage, path: str, params: _ParamRange) -> tuple[Node, ...]:
        children = list(zip(stage.nested, stage.slice_lengths, strict=True))
        wanted, available = sum(stage.slice_lengths), params.end - params.begin
        if wanted > available:
            raise ValueError(
                f'{path}: the values of "n_params_to_optimize" add up to {wanted}, but must add up '
                f"to at most its {available} parameters"
            )
        if wanted < available:
            children.append((_FROZEN, available - wanted))
        table, begin, nodes = len(self.state), params.begin, []
        self._append(bytes(_SLICE.size * len(children)))
        for i, (child, length) in enumerate(children):
            own = _ParamRange(begin, begin + length, self.arrays_bytes)
            bounds = own.begin - params.base, own.end - params.base
            arrays = own.origin - params.origin, own.capacity
            at = table + i * _SLICE.size
            _SLICE.pack_into(self.state, at, *bounds, *arrays, child.learning_rate)
            nodes.append(self._place(child, f"{path}.nested.{i}", own))
            begin = own.end
        return tuple(nodes)

    def _place_blocks(self, stage: Stage, path: str, params: _ParamRange, starts: list[int]) -> int:
        blocks = blocks_between(self._layout, params.begin, params.end, params.base)
        for name, length, outlives_step in block_arrays(stage.kind, blocks):
            starts.append(self._reserve(4 * length))
            if outlives_step and length:
                self.stored[f"{path}.{name}"] = Stored(starts[-1], "float32", length)
        starts += [0] * (9 - len(starts))
        n_shares = count_shares(blocks)
        blocks_offset = _BLOCKWISE.size + round_up(len(stage.settings), 8)
        self._append(_BLOCKWISE.pack(*starts, params.base, len(blocks), n_shares, blocks_offset))
        self._append(stage.settings)
        self._append(pack_blocks(blocks))
        return len(blocks) * n_shares

    def _per_parameter(self, array: Array, path: str, params: _ParamRange) -> int:
        item_bytes = np.dtype(array.dtype).itemsize
        start = self._reserve(array.rows * params.capacity * item_bytes)
        if array.outlives_step:
            first = start + (params.begin - params.base) * item_bytes
            self.stored[f"{path}.{array.name}"] = Stored(
                first, array.dtype, params.end - params.begin, array.rows, params.capacity
            )
        return start

    def _reserve(self, size: int) -> int:
        start = self.arrays_bytes
        self.arrays_bytes += round_up(size, 16)
        return start

    def _append(self, settings: bytes) -> None:
        self.state += settings + bytes(-len(settings) % 8)
