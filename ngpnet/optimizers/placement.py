"""Where a tree of stages keeps things on the device, for one layout.

The *state block* holds the counters and then each stage's settings, so that they are not
compiled into a kernel. A second buffer holds the stages' arrays, one after another. Both are laid
out parents first. A Composite's child sees only its slice, from the multiple of four before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ngpnet.jit.declarations import pack, struct_type
from ngpnet.layout import Layout
from ngpnet.optimizers.blocks import block_arrays, blocks_between, count_shares, pack_blocks
from ngpnet.optimizers.state import AVERAGING, BLOCKWISE, Array, Stage, capacity
from ngpnet.rounding import round_up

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
    """An array that outlives a step: `rows` runs of `length` values, `pitch` values apart.

    A run has every `step`th value. The buffer is `n_fields` equal parts, each with such an array.
    """

    offset: int  # in bytes
    dtype: str
    length: int
    rows: int = 1
    pitch: int = 0
    step: int = 1
    n_fields: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(size for size in (self.n_fields, self.rows) if size > 1), self.length)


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
    """That of one of `n_fields` fields. Raises ValueError if a Composite's slices do not fit."""

    def __init__(self, root: Stage, layout: Layout, n_fields: int = 1) -> None:
        self._layout = layout
        self.state = bytearray(struct_type("TrainingState").itemsize)  # with a blank head
        self.arrays_bytes = 0
        self.stored: dict[str, Stored] = {}
        self.root = self._place(root, "optimizer", _ParamRange(0, layout.n_params, 0))
        # Fields' averages lie one after another, so stages may need an aligned, padded copy.
        is_ragged = root.averages and n_fields > 1 and layout.n_params % 4
        self.spare_offset = self._reserve(4 * capacity(layout.n_params)) if is_ragged else None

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
        at, begin, nodes = len(self.state), params.begin, []
        self._append(bytes(struct_type("Slice").itemsize * len(children)))
        for i, (child, length) in enumerate(children):
            own = _ParamRange(begin, begin + length, self.arrays_bytes)
            entry = pack(
                "Slice",
                begin=own.begin - params.base,
                end=own.end - params.base,
                arrays_offset=own.origin - params.origin,
                capacity=own.capacity,
                rate=child.learning_rate,
            )
            self.state[at : at + len(entry)] = entry
            nodes.append(self._place(child, f"{path}.nested.{i}", own))
            at, begin = at + len(entry), own.end
        return tuple(nodes)

    def _place_blocks(self, stage: Stage, path: str, params: _ParamRange, starts: list[int]) -> int:
        blocks = blocks_between(self._layout, params.begin, params.end, params.base)
        for name, length, outlives_step in block_arrays(stage.kind, blocks):
            starts.append(self._reserve(4 * length))
            if outlives_step and length:
                self.stored[f"{path}.{name}"] = Stored(starts[-1], "float32", length)
        head, n_shares = np.zeros((), struct_type("Blockwise")), count_shares(blocks)
        head["array_offsets"][: len(starts)] = starts
        head["base"], head["n_blocks"], head["n_shares"] = params.base, len(blocks), n_shares
        head["blocks_offset"] = head.itemsize + round_up(len(stage.settings), 8)
        self._append(head.tobytes())
        self._append(stage.settings)
        self._append(pack_blocks(blocks))
        return len(blocks) * n_shares

    def _per_parameter(self, array: Array, path: str, params: _ParamRange) -> int:
        names, item_bytes = array.members or (array.name,), np.dtype(array.dtype).itemsize
        step, length = len(names), params.end - params.begin
        start = self._reserve(array.rows * params.capacity * step * item_bytes)
        for member, name in enumerate(names if array.outlives_step else ()):
            first = start + ((params.begin - params.base) * step + member) * item_bytes
            self.stored[f"{path}.{name}"] = Stored(
                first, array.dtype, length, array.rows, params.capacity * step, step
            )
        return start

    def _reserve(self, size: int) -> int:
        start = self.arrays_bytes
        self.arrays_bytes += round_up(size, 16)
        return start

    def _append(self, settings: bytes) -> None:
        self.state += settings + bytes(-len(settings) % 8)
