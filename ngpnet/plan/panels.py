"""Cuts the weights of a segment that streams them into panels; see network/streamed_layers.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ngpnet.layout.parts import Layer
from ngpnet.plan.builder import Builder
from ngpnet.plan.layers import describe_layer, padded
from ngpnet.plan.program import Argument, Binding, Blocks
from ngpnet.plan.source import TYPE_NAMES, make_launch, struct
from ngpnet.plan.wiring import pieces
from ngpnet.rounding import divide_up, floor_power_of_two

LEAST_DEPTH = 32  # inputs in a panel of the widest layer
THREADS = 256


@dataclass(frozen=True)
class Panels:
    """Of layers with 16-bit weights."""

    layers: Sequence[Layer]

    @property
    def bytes_each(self) -> int:
        return 2 * LEAST_DEPTH * max(padded(layer)[1] for layer in self.layers)

    def depth(self, layer: Layer) -> int:
        """A narrow layer has more of its inputs in one panel."""
        return floor_power_of_two(self.bytes_each // (2 * padded(layer)[1]))

    @property
    def firsts(self) -> list[int]:
        """Each layer's first panel, and last the number of all."""
        counts = (divide_up(padded(layer)[0], self.depth(layer)) for layer in self.layers)
        return [0, *accumulate(counts)]


def plan_packing(builder: Builder, panels: Panels) -> Argument:
    """Returns where the panels lie."""
    *firsts, count = panels.firsts
    packed = builder.scratch.floats(count * panels.bytes_each // 4)
    names = [f"Layer{i}" for i in range(len(firsts))]
    definitions = [
        describe_layer(name, layer, pieces(layer), first_panel=first, depth=panels.depth(layer))
        for name, layer, first in zip(names, panels.layers, firsts, strict=True)
    ]
    types = {
        "Type": builder.type_name,
        "Param": TYPE_NAMES[builder.spec.param_dtype],
        "Layers": f"List<{', '.join(names)}>",
    }
    config = struct("Config", types, threads=THREADS, panel_bytes=panels.bytes_each)
    builder.launches.append(
        make_launch(
            "network/pack_panels",
            "PackPanels",
            "\n".join([*definitions, config]),
            {"params": Argument(Binding.PARAMS), "panels": packed},
            threads=THREADS,
            blocks=Blocks(fixed=count),
        )
    )
    return packed
