"""Cuts a network into groups, each a segment or one wide layer, and plans both sweeps over them.

A layer that another group reads has a boundary. Its gradient is a sum: one kernel adds up the terms
of all wide layers, and each segment and head has a term of its own, which it adds in memory. Where
wide layers form a chain, one descent takes the gradient through them all.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from ngpnet.config.graphs import ENCODING
from ngpnet.plan.builder import Builder
from ngpnet.plan.descents import Chain, find_chains, plan_descent, reads_dy
from ngpnet.plan.encoding import plan_assemble
from ngpnet.plan.layers import (
    Endpoint,
    Endpoints,
    head,
    hidden_boundary,
    is_reversed,
    layer_gradients,
)
from ngpnet.plan.program import Argument, Binding
from ngpnet.plan.remade import (
    remade_gradient,
    remade_gradients,
    remade_output,
    remakes_first_output,
    summing_sweep,
)
from ngpnet.plan.saved import goes_layer_by_layer
from ngpnet.plan.segments import (
    InlineEncoding,
    LayerGroup,
    Mode,
    fit_segment,
    plan_segment,
    wants_gradient,
)
from ngpnet.plan.wide_gradients import plan_gradients, plan_weight_gradients
from ngpnet.plan.wide_layers import Pull, Term, plan_sums
from ngpnet.plan.wiring import Run, lone_pieces, outputs_of, padded_width, readers_among


def group_layers(builder: Builder, *, may_encode: bool) -> list[LayerGroup]:
    """The longest segments that fit, taken from the end, whose small last layer is nearly free."""
    job, layout = builder.job, builder.layout
    n_layers = len(layout.layers)

    def can_encode(first: int, end: int) -> bool:
        """Later groups find the encoding only if this one runs before them, for its boundaries."""
        if not may_encode or first > 0:
            return False
        later = readers_among(layout, range(end, n_layers))
        return ENCODING not in later or any(index in later for index in range(end))

    def segment(first: int, end: int) -> LayerGroup | None:
        layers, mode = (
            tuple(range(first, end)),
            Mode(can_encode(first, end), job.dparams, job.reverses),
        )
        shape = fit_segment(builder, layers, mode)
        return LayerGroup(layers, mode, shape) if shape else None

    def wide(index: int) -> LayerGroup:
        """Its sums may still come from a segment."""
        encodes = can_encode(index, 1) and bool(fit_segment(builder, (0,), Mode(encodes=True)))
        return LayerGroup((index,), Mode(encodes, job.dparams, job.reverses), None)

    if is_reversed(builder) and goes_layer_by_layer(layout, builder.precision):
        return list(map(wide, range(n_layers)))

    groups: list[LayerGroup] = []
    end = n_layers
    while end > 0:
        group = segment(end - 1, end) or wide(end - 1)
        while group.layers[0] > 0 and (longer := segment(group.layers[0] - 1, end)):
            group = longer
        groups.insert(0, group)
        end = group.layers[0]
    return groups


def plan_network(
    builder: Builder, groups: list[LayerGroup], source: Endpoint, inline: InlineEncoding | None
) -> None:
    """`source` is the encoding's boundary. If outputs come from there, it has their gradient."""
    network = _Network(builder, groups, source, inline)
    network.forward()
    # The order of the rows sets the sums' rounding, which `saved` must not change.
    if not groups[-1].shape:
        builder.layer_launches = count(1)
    if builder.job.reverses:
        network.reverse()


class _Network:
    def __init__(
        self,
        builder: Builder,
        groups: list[LayerGroup],
        source: Endpoint,
        inline: InlineEncoding | None,
    ) -> None:
        self.builder, self.groups, self.inline = builder, groups, inline
        self.layout = layout = builder.layout
        self.group_of = {index: i for i, group in enumerate(groups) for index in group.layers}
        self.wide = [group.layers[0] for group in groups if not group.shape]
        self.wide_readers = readers_among(layout, self.wide)
        # For each node that has a boundary, the last group that reads it.
        self.last_reader = {
            node: i for i, group in enumerate(groups) for node in Run(layout, group.layers).inputs
        }
        ending = {output.source.layer for output in layout.outputs} - {ENCODING}
        # A segment goes from its heads straight into the reverse sweep. A wide layer cannot.
        self.early_heads = ending & set(self.wide) if builder.job.reverses else ending

        self.chains = find_chains(builder, self.wide)
        self.remade_gradients = remade_gradients(builder, self.chains)
        self.remade_outputs = (
            {0} if remakes_first_output(builder, self.chains, groups[0]) else set()
        )
        self.summing = summing_sweep(builder, self.remade_gradients, groups[0])
        self.chain_of = {i: chain for chain in self.chains for i in self._summed_with(chain)}

        unstored = self.remade_outputs | ({len(layout.layers) - 2} if self.summing else set())
        crossing = self.last_reader.keys() - {ENCODING}
        gradients = self._reserve_gradients((crossing | self.early_heads) - self.remade_gradients)
        self.boundaries = {ENCODING: source} | {
            index: hidden_boundary(
                builder,
                layout.layers[index],
                gradients.get(index, []),
                is_fused=index not in self.wide,
                holds_values=index not in unstored,
            )
            for index in sorted(crossing)
        }
        self.heads = {
            index: head(builder, index, gradients[index] if index in self.early_heads else [])
            for index in ending
        }

    def forward(self) -> None:
        builder, job = self.builder, self.builder.job
        if self.summing:
            ends = self.boundaries, self.heads
            return plan_segment(builder, self.summing, self.boundaries, *ends, self.inline)
        boundaries = {} if self.boundaries[ENCODING].is_complete else self.boundaries
        if job.turn:
            storing = builder.doing(replace(job, result=Binding.Y, upstream="None"))
            self._fill(boundaries, {index: head(storing, index, []) for index in self.heads})
            job.turn()
            boundaries = {}
        early = self.early_heads - {chain[0] for chain in self.chains if reads_dy(builder, chain)}
        self._fill(boundaries, {index: self.heads[index] for index in early})

    def _fill(self, boundaries: Endpoints, heads: Endpoints) -> None:
        """With no weight gradients to hold, a segment may cover several of the reverse groups."""
        builder, job = self.builder, self.builder.job
        is_saved = self.boundaries[ENCODING].is_complete
        is_wide = goes_layer_by_layer(self.layout, builder.precision)
        needed = [self._needed(group, boundaries.keys() | heads.keys()) for group in self.groups]
        encodes = self.groups[0].mode.encodes and not is_saved
        pending = [(i, layers) for i, layers in enumerate(needed) if layers]
        while pending:
            first, layers = pending.pop(0)
            mode = Mode(encodes=encodes and first == 0)
            shape = fit_segment(builder, layers, mode)
            while shape and pending and is_reversed(builder) and job.parts == 1 and not is_saved:
                if not (longer := fit_segment(builder, layers + pending[0][1], mode)):
                    break
                layers, shape = layers + pending.pop(0)[1], longer

            targets = [ends[layers[0]] for ends in (boundaries, heads) if layers[0] in ends]
            # On one wide layer, the product's own kernel has twice the teams.
            is_alone = len(layers) == 1 and not mode.encodes
            if shape and not (is_alone and (is_wide or not targets[0].needs_values)):
                group = LayerGroup(layers, mode, shape)
                plan_segment(builder, group, self.boundaries, boundaries, heads, self.inline)
                continue
            (index,) = layers
            for target in targets:
                if target.needs_values:
                    plan_sums(builder, self.layout.layers[index], self.boundaries, target)
                else:
                    plan_assemble(builder, {}, target, evaluates=False)

    def reverse(self) -> None:
        builder, layout = self.builder, self.layout
        reached = self.early_heads | ({ENCODING} if outputs_of(layout, ENCODING) else set())

        def target(node: int) -> Endpoint:
            is_first = node not in reached
            reached.add(node)
            return self.boundaries[node] if is_first else self.boundaries[node].adding()

        for group in reversed(self.groups):
            read = Run(layout, group.layers).inputs
            if group.shape:
                inputs = {node: target(node) for node in read}
                plan_segment(builder, group, inputs, self.boundaries, self.heads, self.inline)
                continue
            (index,) = group.layers
            if chain := self.chain_of.get(index):
                if index == chain[0]:
                    self._descend(chain)
                continue
            pulls = [
                Pull(self._wide_terms(node), target(node), padded_width(layout, node))
                for node in read
                if wants_gradient(builder, node) and self.wide_readers[node][0] == index
            ]
            plan_gradients(builder, layout.layers[index], self.boundaries, self._own(index), pulls)

    def _descend(self, chain: Chain) -> None:
        builder, layers = self.builder, self.layout.layers
        read = [self.boundaries[layers[index].sources[0].layer] for index in chain]
        plan_descent(builder, chain, [self._own(chain[0]), *read])
        if not builder.job.dparams:
            return
        inputs = self.boundaries | {
            index: remade_output(builder, layers[index], self.boundaries[ENCODING])
            for index in self.remade_outputs
        }
        ends = {index: self._own(index) for index in self._summed_with(chain)}
        for index in self.remade_gradients.intersection(chain):
            ends[index] = remade_gradient(builder, layers[index + 1], ends[index + 1], ends[index])
        if self.summing:
            ends.pop(len(layers) - 1, None)
        plan_weight_gradients(
            builder, [(layers[index], own) for index, own in ends.items()], inputs
        )

    def _summed_with(self, chain: Chain) -> Chain:
        """Its layers, and after them a remade one that has nothing left but its weight gradient."""
        is_left = (
            chain[-1] == 1 and self.remade_outputs and not wants_gradient(self.builder, ENCODING)
        )
        return (*chain, 0) if is_left else chain

    def _own(self, index: int) -> Endpoint:
        """What holds the gradient by a wide layer's sums."""
        return self.boundaries.get(index) or self.heads[index]

    def _wide_terms(self, node: int) -> Sequence[Term]:
        return [
            Term(self.layout.layers[index], piece, self._own(index))
            for index in self.wide_readers[node]
            for piece in lone_pieces(self.layout.layers[index])
            if piece.source.layer == node
        ]

    def _needed(self, group: LayerGroup, exits: set[int]) -> tuple[int, ...]:
        """Those of its layers that lead to `exits`."""
        needed = exits & set(group.layers)
        for index in reversed(group.layers):
            if index in needed:
                needed |= {source.layer for source in self.layout.layers[index].sources}
        return tuple(index for index in group.layers if index in needed)

    def _reserve_gradients(self, layers: set[int]) -> dict[int, list[Argument]]:
        """Arrays pass on to other layers once the reverse sweep has read them for the last time."""
        lifetimes = {index: self._lifetime(index) for index in layers}
        arrays: dict[int, list[Argument]] = {}
        latest: list[int] = []  # the last owner of each set of arrays
        for index in sorted(layers, key=lambda index: (-lifetimes[index][0], index)):
            width = padded_width(self.layout, index)
            for i, owner in enumerate(latest):
                is_free = self._is_read_before(owner, lifetimes[owner][1], lifetimes[index][0])
                if is_free and padded_width(self.layout, owner) == width:
                    arrays[index], latest[i] = arrays[owner], index
                    break
            else:
                arrays[index] = layer_gradients(self.builder, self.layout.layers[index])
                latest.append(index)
        return arrays

    def _is_read_before(self, index: int, reader: int, writer: int) -> bool:
        """Whether one group has read a layer's gradient by the time that a group writes another.

        In a segment, each warp starts with its own rows of the last layer's.
        """
        is_first_read = index not in self.wide and index == self.groups[reader].layers[-1]
        return reader > writer or (reader == writer and is_first_read)

    def _lifetime(self, index: int) -> tuple[int, int]:
        """The group that first writes a layer's gradient, and the one that last reads it."""
        written = len(self.groups)
        if index not in self.early_heads:
            reader = self.groups[self.last_reader[index]].layers[0]
            written = self.group_of[self.chain_of[reader][0] if reader in self.chain_of else reader]
        if index not in self.wide:
            return written, self.group_of[index]
        readers = [
            self.wide_readers[source.layer][0] for source in self.layout.layers[index].sources
        ]
        return written, self.group_of[min(readers)]
