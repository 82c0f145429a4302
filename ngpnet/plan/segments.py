"""Fits a run of layers into one segment's registers and shared memory, and plans its launch."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, product

from ngpnet.config.graphs import ENCODING
from ngpnet.layout.parts import Layer
from ngpnet.plan.builder import (
    CROWDED_ROWS,
    REGISTERS,
    RESERVED_BYTES,
    Arguments,
    Builder,
    constant,
    prefixed,
)
from ngpnet.plan.layers import (
    Endpoints,
    layer_arguments,
    most_shares,
    padded,
    partial_floats,
    reserve_partials,
)
from ngpnet.plan.nodes import Nodes
from ngpnet.plan.panels import Ring, plan_packing, rings_for
from ngpnet.plan.program import Blocks
from ngpnet.plan.saved import PIECEWISE_LINEAR, goes_layer_by_layer
from ngpnet.plan.source import TYPE_NAMES, make_launch, struct
from ngpnet.plan.wiring import Run, hidden_layers, padded_width, readers_among
from ngpnet.rounding import divide_up, round_up

KINKED = ("ReLU", "LeakyReLU")
EXCHANGE_BYTES = 256
WIDEST, WIDEST_FORWARD = 256, 320
MOST_REGISTERS = 255  # of a thread
SPILLED_REGISTERS = 8  # a few spills cost less than another segment
SPARED_REGISTERS = 7  # but loading ahead is not worth any
WEIGHT_REGISTERS, GRID_REGISTERS = 8, 16  # without wgmma
MOST_TEAMS = 6
MOST_SUMMING_TEAMS = 3  # on the way forward, where a ring may have most of the barriers
THIN_COLUMNS = 64 + 16  # of a team's rows, for that sum
MOST_INPUTS = 4
MOST_STAGED_DIMS = 4  # of an x that is loaded a tile ahead; without wgmma, that can spill
# sm_90 sets aside the least of these that will do as shared memory, and the rest is L1.
CARVE_OUTS_KIB = (8, 16, 32, 64, 100, 132, 164, 196, 228)
# A gradient or tangent keeps one scale through a segment, and each layer may shrink or grow it.
# These limits also bound the time to compile.
MOST_LAYERS = 6
MOST_SMOOTH_LAYERS = 4
# That are activated. With more, a tile's code outgrows 128 KiB of cache, and takes twice as long.
MOST_CURVED_COLUMNS = 64


@dataclass(frozen=True)
class Mode:
    """What one launch of a segment does."""

    encodes: bool = False
    wants_dparams: bool = False
    reverses: bool = False
    sums_last: bool = False  # on the way forward; see network/thin_gradient.cuh


@dataclass(frozen=True)
class Places:
    """Offsets in shared memory; -1 for a matrix that is not needed."""

    layers: list[dict[str, int]]
    encoded_at: int
    teams_at: int  # the end of the block's own part
    team_bytes: int
    x_at: int = -1

    def with_x(self, rows: int) -> "Places":
        size = self.team_bytes + rows * 4 * MOST_STAGED_DIMS
        return replace(self, x_at=self.team_bytes, team_bytes=size)

    def end(self, teams: int) -> int:
        return self.teams_at + teams * self.team_bytes

    def carve_out(self, teams: int) -> int:
        """An index in `CARVE_OUTS_KIB`."""
        return bisect_left(CARVE_OUTS_KIB, (self.end(teams) + RESERVED_BYTES) / 1024)


@dataclass(frozen=True)
class SegmentShape:
    team_warps: int
    teams: int
    whole_warpgroups: bool
    loads_ahead: bool
    ring: Ring | None  # None if the weights stay in shared memory
    places: Places
    shared_bytes: int


@dataclass(frozen=True)
class LayerGroup:
    layers: tuple[int, ...]
    mode: Mode
    shape: SegmentShape | None  # None for a wide layer


@dataclass(frozen=True)
class InlineEncoding:
    definitions: str
    arguments: Arguments


def wants_gradient(builder: Builder, node: int) -> bool:
    """Whether the job's reverse sweep goes on to a layer, or to the encoding."""
    job = builder.job
    return job.reverses and (node != ENCODING or job.dx or bool(builder.layout.encoding.grids))


def splits_by_inputs(builder: Builder, layer: Layer) -> bool:
    """Warps split a weight gradient along the hidden width, which fills them evenly."""
    hidden = hidden_layers(builder.layout)
    width = round_up(max((each.n_out for each in hidden), default=0), 16)
    n_in, n_out = padded(layer)
    return n_in <= width and (n_out < n_in or not any(layer is each for each in hidden))


def fit_segment(builder: Builder, indices: tuple[int, ...], mode: Mode) -> SegmentShape | None:
    run = Run(builder.layout, indices)
    layers, inputs = run.layers, [padded_width(run.layout, node) for node in run.inputs]
    # Wide float32 layers are bound by their products, which are twice as fast outside.
    if builder.precision == "float32" and goes_layer_by_layer(builder.layout, "float32"):
        return None
    activated = _activated(builder, run, mode)
    is_smooth = any(_is_smooth(run, index) for index in activated)
    is_scaled = mode.reverses or builder.job.parts > 1
    if len(layers) > (MOST_SMOOTH_LAYERS if is_smooth and is_scaled else MOST_LAYERS):
        return None
    columns = sum(padded_width(run.layout, index) for index in activated)
    if builder.job.is_curved and columns > MOST_CURVED_COLUMNS:
        return None
    widest = max(*inputs, *(max(padded(each)) for each in layers))
    if widest > (WIDEST if is_scaled else WIDEST_FORWARD) or len(inputs) > MOST_INPUTS:
        return None

    # Each weight gradient is [split, whole]: a warp holds 16 of the former by all of the latter.
    summed = layers if mode.wants_dparams else ()
    sides = [padded(layer)[:: 1 if splits_by_inputs(builder, layer) else -1] for layer in summed]
    team_warps = 4 if all(split <= 64 for split, _ in sides) else 8
    if any(split > 16 * team_warps for split, _ in sides):
        return None
    sums = sum(whole // 2 for _, whole in sides)
    biased = [layer for layer in summed if layer.bias_offset is not None]
    sums += sum(2 * divide_up(padded(layer)[1] // 8, team_warps) for layer in biased)

    threads, registers = 32 * team_warps, sums + _working_registers(builder, run, mode, is_smooth)
    registers += padded(layers[-1])[0] // 8 if mode.sums_last else 0
    input_registers = sum(inputs) * builder.type_bytes // 8
    # A team that has the multiprocessor to itself has no other to hide its loads.
    is_alone = builder.has_wgmma and 2 * threads * registers > REGISTERS
    spare = MOST_REGISTERS - SPARED_REGISTERS - registers if is_alone else 0
    loads_ahead = not mode.encodes and builder.job.parts == 1 and input_registers <= max(spare, 16)
    # Where wgmma needs a second copy of an input, ptxas 13.0 can take it from the next tile's.
    loads_ahead &= run.has_plain_input
    registers += input_registers if loads_ahead else 0
    if registers > MOST_REGISTERS + SPILLED_REGISTERS:
        return None
    reads_grids = mode.encodes and not mode.reverses and bool(run.layout.encoding.grids)
    if not builder.has_wgmma:
        registers += WEIGHT_REGISTERS + GRID_REGISTERS * reads_grids
    registers = min(registers, MOST_REGISTERS)

    whole = all(split == 16 * team_warps for split, _ in sides)
    most_teams = MOST_SUMMING_TEAMS if mode.sums_last else MOST_TEAMS
    most_teams = min(most_teams, REGISTERS // (threads * round_up(registers, 8)))
    # Few teams stream, so a smooth activation would leave the tensor cores idle.
    may_stream = not (is_scaled or is_smooth) and _may_stream(builder, run)
    may_stage = (
        mode.encodes and builder.has_wgmma and 0 < run.layout.n_input_dims <= MOST_STAGED_DIMS
    )
    for ring in [None, *(rings_for(layers, EXCHANGE_BYTES) if may_stream else [])]:
        plain = _place(builder, run, mode, 16 * team_warps, ring)
        staged = plain.with_x(16 * team_warps)
        # Many rows gain more from L1 for their tables than from loading x ahead.
        shrinks_cache = staged.carve_out(most_teams) > plain.carve_out(most_teams)
        spares_cache = shrinks_cache and reads_grids and not builder.is_small
        choices = [staged, plain] if may_stage and not spares_cache else [plain]
        for teams, places in product(range(most_teams, 1 if ring else 0, -1), choices):
            handover = EXCHANGE_BYTES + (teams - 1) * threads * sums * 4
            size = max(places.end(teams), handover)
            if size <= builder.limits.shared_bytes:
                return SegmentShape(team_warps, teams, whole, loads_ahead, ring, places, size)
    return None


def _may_stream(builder: Builder, run: Run) -> bool:
    """Reading the weights from L2 for every two tiles costs less than wide rows' trip to memory."""
    is_wide = goes_layer_by_layer(run.layout, builder.precision)
    return builder.may_stream and is_wide and len(run.layers) > 1


def _activated(builder: Builder, run: Run, mode: Mode) -> set[int]:
    """The layers whose activation, or its slope, the segment works out; see `applies_slope`."""
    read = run.readers
    if builder.job.is_curved and mode.reverses:
        read = readers_among(run.layout, range(len(run.layout.layers)))
    return read.keys() & run.indices


def _is_smooth(run: Run, index: int) -> bool:
    return run.layout.layers[index].activation not in PIECEWISE_LINEAR


def _working_registers(builder: Builder, run: Run, mode: Mode, smooth: bool) -> int:
    """An estimate: the largest product's sums and operand, what waits for a later layer, and room
    for addresses and scales."""
    products = [padded(layer) for layer in run.layers]
    if mode.reverses:
        products += [sizes[::-1] for sizes in products]
    operands_and_sums = [(k * builder.type_bytes // 8, n // 2) for k, n in products]
    waiting = run.most_columns_held() * (4 if mode.reverses else builder.type_bytes) // 8
    parts, others = builder.job.parts, 38 if mode.reverses else 32
    if builder.job.is_curved:
        # Sums take over from their operands, and a layer's output and slope from its sums.
        largest = max(
            parts * max(sums, 2 * operand) + operand for operand, sums in operands_and_sums
        )
        return largest + parts * waiting + others
    each_part = max(map(sum, operands_and_sums)) + waiting + (8 if smooth else 0)
    return parts * each_part + others


def _place(builder: Builder, run: Run, mode: Mode, rows: int, ring: Ring | None) -> Places:
    copies, parts = 2 if builder.job.ddparams else 1, builder.job.parts
    block_bytes, team_bytes = ring.end if ring else EXCHANGE_BYTES, 0

    def matrix(is_needed: bool, width: int, parts: int = parts) -> int:
        nonlocal team_bytes
        if not is_needed:
            return -1
        at, team_bytes = team_bytes, team_bytes + parts * rows * width * builder.type_bytes
        return at

    encoded_at = matrix(mode.encodes, run.layout.encoding.width)
    if mode.sums_last:  # by then the encoding has left the same room
        team_bytes = max(team_bytes, rows * THIN_COLUMNS * builder.type_bytes)
    places: list[dict[str, int]] = []
    holds_signs, activated = False, _activated(builder, run, mode)
    keep_slopes = {index for index in activated if mode.reverses and _is_smooth(run, index)}
    for index, layer in zip(run.indices, run.layers, strict=True):
        n_in, n_out = padded(layer)
        bias_at = block_bytes + (0 if ring else copies * n_in * n_out * builder.type_bytes)
        place = {"depth": ring.depth(layer)} if ring else {"weights_at": block_bytes}
        place["bias_at"] = bias_at
        block_bytes = round_up(bias_at + copies * 4 * n_out * (layer.bias_offset is not None), 128)

        if mode.encodes and not places and run.is_whole_input(ENCODING, index):
            place["input_at"] = encoded_at
        else:
            input_parts = parts if mode.wants_dparams else 1
            place["input_at"] = matrix(mode.wants_dparams or holds_signs, n_in, input_parts)
        # A kinked activation's slope follows from its output, which is often the next input.
        needs_signs = mode.reverses and index in activated and layer.activation in KINKED
        holds_signs = needs_signs and run.feeds_next(index)
        if needs_signs:
            place["slope_at"] = matrix(not holds_signs, n_out, 1)
        else:
            place["slope_at"] = matrix(index in keep_slopes, n_out)
        places.append(place)

    for i, (layer, place) in enumerate(zip(run.layers, places, strict=True)):
        n_out, later = padded(layer)[1], run.layers[i + 2 :]
        if run.indices[i] in keep_slopes:  # each warp has just read its own rows of it
            place["gradient_at"] = place["slope_at"]
        elif later and padded(later[0])[0] >= n_out:
            # Once the team has met for layer i + 1, nobody reads the input of layer i + 2 any more.
            place["gradient_at"] = places[i + 2]["input_at"]
        else:
            place["gradient_at"] = matrix(mode.wants_dparams, n_out)
    return Places(places, encoded_at, block_bytes, team_bytes)


def plan_segment(
    builder: Builder,
    group: LayerGroup,
    inputs: Endpoints,
    boundaries: Endpoints,
    heads: Endpoints,
    inline: InlineEncoding | None,
) -> None:
    """It reads `inputs`. Those of its layers that have them deliver to `boundaries` and `heads`."""
    run, mode, shape = Run(builder.layout, group.layers), group.mode, group.shape
    assert shape
    wants, activated = partial(wants_gradient, builder), _activated(builder, run, mode)
    nodes = Nodes(run, boundaries, heads, wants, activated, builder.job.is_curved)
    encoding = inline if mode.encodes else None
    threads = 32 * shape.team_warps * shape.teams
    most = builder.multiprocessors
    most = min(most, most_shares(builder)) if mode.wants_dparams else most
    group_rows = CROWDED_ROWS if builder.is_crowded else 16 * shape.team_warps
    blocks = Blocks(per_group=1, group_rows=group_rows, most=most)
    arguments, definitions = layer_arguments(builder), []
    for i, node in enumerate(run.inputs):
        arguments |= prefixed(f"inputs.at<{i}>()", inputs[node].arguments)
        definitions.append(inputs[node].define(f"Input{i}"))
        definitions.append(nodes.describe_input(node, {"Boundary": f"Input{i}Endpoint"}))

    partials_at = [0, *accumulate(map(partial_floats, run.layers))]
    for i, index in enumerate(run.indices):
        types = {"Boundary": "Absent", "Head": "Absent"}
        for end in filter(None, (boundaries.get(index), heads.get(index))):
            member = f"exits.at<{i}>().{end.template.lower()}"
            arguments |= end.bind(builder, member, blocks, threads)
            definitions.append(end.define(f"{end.template}{i}"))
            types[end.template] = f"{end.template}{i}Endpoint"
        definitions.append(
            nodes.describe_layer(
                index,
                types,
                index in heads and heads[index].needs_values,
                n_output_runs=len(heads[index].outputs) if index in heads else 0,
                by_inputs=splits_by_inputs(builder, run.layers[i]),
                partial_at=partials_at[i],
                **shape.places.layers[i],
            )
        )
    if mode.wants_dparams:
        arguments |= reserve_partials(builder, run.layers, blocks)
    if mode.sums_last:
        teams = replace(blocks, per_group=shape.teams, most=shape.teams * blocks.most)
        arguments |= reserve_partials(builder, run.layers[-1:], teams)
    if encoding:
        definitions.append(encoding.definitions)
        arguments |= prefixed("encoder", encoding.arguments)

    if ring := shape.ring:
        arguments["panels"] = plan_packing(builder, ring)

    types = {
        "Engine": builder.engine(whole_warpgroups=shape.whole_warpgroups, teams=shape.teams),
        "Param": TYPE_NAMES[builder.spec.param_dtype],
        "Encoder": "ngpnet::Encoder<EncodingConfig>" if encoding else "Absent",
        "X": "decltype(ngpnet::Inputs<EncodingConfig>::x)" if shape.places.x_at >= 0 else "Absent",
    }
    head_widths = {padded_width(run.layout, index) for index in run.indices if index in heads}
    may_fetch_ahead = mode.reverses or (bool(ring) and builder.has_wgmma)
    # One that encodes mostly begins its pass, where it must wait, and then loads x meanwhile.
    stages_late = mode.encodes or bool(ring) or builder.job.ddparams
    stages_early = builder.limits.may_start_early and not stages_late
    if stages_early:
        arguments["begins_pass"] = constant(not builder.launches)
    config = struct(
        "Config",
        types | nodes.lists,
        parts=builder.job.parts,
        has_ddparams=builder.job.ddparams,
        encodes=mode.encodes,
        wants_dparams=mode.wants_dparams,
        reverses=mode.reverses,
        sums_last=mode.sums_last,
        loads_ahead=shape.loads_ahead,
        fetches_ahead=may_fetch_ahead and head_widths == {16},
        threads=threads,
        team_warps=shape.team_warps,
        encoded_at=shape.places.encoded_at,
        x_at=shape.places.x_at,
        teams_at=shape.places.teams_at,
        team_bytes=shape.places.team_bytes,
        partial_floats=partial_floats(run.layers[-1]) if mode.sums_last else partials_at[-1],
        stages_early=stages_early,
        streams=bool(ring),
        takes_turns=any(index in boundaries for index in run.readers.keys() & run.indices),
        **(ring.constants if ring else {}),
    )
    builder.launches.append(
        make_launch(
            "network/segment",
            "Segment",
            "\n".join([*definitions, config]),
            arguments,
            threads=threads,
            blocks=blocks,
            shared_bytes=shape.shared_bytes,
            prepares=stages_early,
            one_field=builder.job.upstream == "Loss" or builder.job.planes > 0,
        )
    )
