"""Describes a run of layers to network/sweeps.cuh, for a segment or a device function."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ngpnet.plan.layers import activation_constants, describe_layer
from ngpnet.plan.source import Constant, numbered_types, struct, type_list
from ngpnet.plan.wiring import Run, padded_width, pieces

Types = dict[str, str]


@dataclass(frozen=True)
class Nodes:
    run: Run
    boundaries: Collection[int]  # the layers that have one
    heads: Collection[int]
    wants_gradient: Callable[[int], bool]  # of an input
    activated: Collection[int]  # the layers whose activation the sweeps work out
    is_curved: bool = False

    @property
    def lists(self) -> Types:
        """The members of the config that name what the other two methods define."""
        return {
            "Inputs": numbered_types("Input", len(self.run.inputs)),
            "Layers": numbered_types("Layer", len(self.run.indices)),
        }

    def describe_input(self, node: int, types: Types) -> str:
        run = self.run
        return struct(
            f"Input{run.inputs.index(node)}",
            types,
            out=padded_width(run.layout, node),
            wants_gradient=self.wants_gradient(node),
            first_reader=run.number(run.readers[node][0]),
            inherits_scale=len(run.readers[node]) == 1,
            **activation_constants(None),
        )

    def describe_layer(self, index: int, types: Types, needs_sums: bool, **more: Constant) -> str:
        """`needs_sums` is whether its head does."""
        run, layer = self.run, self.run.layout.layers[index]
        read = pieces(layer)
        listed = [
            f"Piece<{run.number(p.source.layer)}, {p.first}, {p.width}, {p.at}>" for p in read
        ]
        sources = {source.layer for source in layer.sources}
        return describe_layer(
            f"Layer{run.number(index)}",
            layer,
            read,
            {"Pieces": type_list(listed)} | types,
            is_activated=index in self.activated,
            feeds_next=run.feeds_next(index),
            has_boundary=index in self.boundaries,
            has_head=index in self.heads,
            needs_sums=needs_sums or index in self.activated,
            goes_on=any(node in run.indices or self.wants_gradient(node) for node in sources),
            inherits_scale=self._scale_of(index) != index,
            scale_of=run.number(self._scale_of(index)),
            **more,
        )

    def _scale_of(self, index: int) -> int:
        """The layer that chooses the scale of this one's gradient."""
        readers = self.run.readers.get(index, [])
        has_other_terms = len(readers) != 1 or index in self.boundaries or index in self.heads
        return index if has_other_terms or self.is_curved else self._scale_of(readers[0])
