"""Cuts the weights of kernels that stream them into panels; see network/streamed_layers.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ngpnet.layout.parts import Layer
from ngpnet.plan.builder import Builder
from ngpnet.plan.layers import describe_layer, padded
from ngpnet.plan.program import Argument, Binding, Blocks, Launch
from ngpnet.plan.source import TYPE_NAMES, make_launch, numbered_types, struct
from ngpnet.plan.wiring import pieces
from ngpnet.rounding import divide_up, floor_power_of_two

RINGS = ((6, 64), (8, 32), (4, 32))  # buffers, and the least depth of a panel; the best first
THREADS = 512


@dataclass(frozen=True)
class Ring:
    """Buffers in shared memory, for the panels of layers with 16-bit weights."""

    layers: Sequence[Layer]
    reverses: bool
    at: int
    n_buffers: int
    least_depth: int

    def _sides(self, layer: Layer) -> tuple[int, int]:
        """The columns that its product sums, and those that it makes."""
        n_in, n_out = padded(layer)
        return (n_out, n_in) if self.reverses else (n_in, n_out)

    @property
    def panel_bytes(self) -> int:
        return 2 * self.least_depth * max(self._sides(layer)[1] for layer in self.layers)

    @property
    def end(self) -> int:
        return self.at + self.n_buffers * self.panel_bytes

    def depth(self, layer: Layer) -> int:
        """A product that makes few columns has more of the summed ones in one panel."""
        return floor_power_of_two(self.panel_bytes // (2 * self._sides(layer)[1]))

    @property
    def firsts(self) -> list[int]:
        """Each layer's first panel, and last the number of all."""
        counts = (divide_up(self._sides(layer)[0], self.depth(layer)) for layer in self.layers)
        return [0, *accumulate(counts)]

    @property
    def constants(self) -> dict[str, int]:
        buffers = {"n_buffers": self.n_buffers, "buffers_at": self.at}
        return buffers | {"n_panels": self.firsts[-1], "panel_bytes": self.panel_bytes}


def rings_for(layers: Sequence[Layer], at: int, *, reverses: bool = False) -> list[Ring]:
    return [Ring(layers, reverses, at, *sizes) for sizes in RINGS]


def plan_packing(builder: Builder, ring: Ring) -> Argument:
    """Returns where the panels lie. The launch that precedes the first ring's kernel makes all."""
    packing, (*firsts, count) = builder.packing, ring.firsts
    packed = builder.scratch.floats(count * ring.panel_bytes // 4)
    if not packing.layers:
        packing.position = len(builder.launches)
    for layer, first in zip(ring.layers, firsts, strict=True):
        definition = describe_layer(
            f"Layer{len(packing.layers)}",
            layer,
            pieces(layer),
            reverses=ring.reverses,
            depth=ring.depth(layer),
            first_block=packing.blocks + first,
            panels_at=packed.offset + first * ring.panel_bytes,
            panel_bytes=ring.panel_bytes,
        )
        packing.layers.append(definition)
    packing.blocks += count
    builder.launches[packing.position : packing.position + 1] = [_launch(builder)]
    return packed


def _launch(builder: Builder) -> Launch:
    layers = builder.packing.layers
    types = {
        "Type": builder.type_name,
        "Param": TYPE_NAMES[builder.spec.param_dtype],
        "Layers": numbered_types("Layer", len(layers)),
    }
    return make_launch(
        "network/pack_panels",
        "PackPanels",
        "\n".join([*layers, struct("Config", types, threads=THREADS)]),
        {"params": Argument(Binding.PARAMS), "scratch": Argument(Binding.SCRATCH)},
        threads=THREADS,
        blocks=Blocks(fixed=builder.packing.blocks),
    )
