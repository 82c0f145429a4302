"""Plans the way back through a layer that fits no segment: its weights' and inputs' gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ngpnet.layout.parts import Layer
from ngpnet.plan.builder import Arguments, Builder, prefixed
from ngpnet.plan.layers import (
    Endpoint,
    Endpoints,
    describe_layer,
    most_shares,
    padded,
    partial_floats,
    reserve_partials,
    row_order,
)
from ngpnet.plan.program import Blocks
from ngpnet.plan.saved import goes_layer_by_layer
from ngpnet.plan.source import make_launch, struct
from ngpnet.plan.wide_layers import PIECE, Pull, Slicing, Term, anywhere, plan_pull, terms_of
from ngpnet.rounding import divide_up, round_up

# The outputs and inputs of a weight gradient that one block may own. Larger ones reread less.
GRADIENT_PIECES = ((128, 256), (128, 128), (64, 256), (64, 128), (128, 64))
SIDE = 128  # the columns that a multiprocessor's eight warps split
MOST_ROW_BYTES = 768  # of operands, which wait in registers beside the sums
MOST_DUAL_COLUMNS = 272  # likewise, with two parts
WIDEST_SHARING = 272  # outputs of a layer whose two gradients run side by side
# The time to make a column of an input's gradient, in units of `Tiling.columns_read`.
COST_WITH_SIGNS, COST_WITH_SLOPES, COST_OF_DX = 3.4, 4.5, 3.8
DUAL_COST = 1.1  # times that
REMAKING_SHARE = 0.72  # of the card, beside the weight gradient of the layer that is remade


@dataclass(frozen=True)
class Tiling:
    """A block owns one slice of a weight gradient's outputs, by `ins` of its inputs."""

    outs: Slicing
    ins: int
    across: int  # blocks that share the inputs
    by_inputs: bool = False  # whether the block's warps take 16 inputs each, or 16 outputs
    column_bytes: tuple[int, int] = (0, 0)  # of shared memory, to remake an input and an output

    @property
    def count(self) -> int:
        return self.outs.count * self.across

    @property
    def rows(self) -> int:
        """That a block takes at once."""
        return self.ins if self.by_inputs else self.outs.width

    @property
    def columns_read(self) -> int:
        """For one row, by all blocks. Their time follows this."""
        return self.count * (self.outs.width + self.ins)

    def shared_bytes(self, builder: Builder) -> int:
        remaking = self.ins * self.column_bytes[0] + self.outs.width * self.column_bytes[1]
        return 128 + self.rows * (self.outs.width + self.ins) * builder.type_bytes + remaking

    def resident(self, builder: Builder) -> int:
        has_room = 2 * self.shared_bytes(builder) < builder.limits.shared_bytes
        return (2 if self.is_light(builder) else SIDE // self.rows) if has_room else 1

    def is_light(self, builder: Builder) -> bool:
        """Whether a thread needs only half the registers."""
        is_plain = builder.job.parts == 1 and builder.type_bytes == 2 and not any(self.column_bytes)
        return is_plain and builder.has_wgmma and self.ins <= 64


def plan_gradients(
    builder: Builder, layer: Layer, inputs: Endpoints, own: Endpoint, pulls: Sequence[Pull]
) -> None:
    """The layer's weight gradient, from its `own` endpoint's, and then `pulls`."""
    taken = 0
    is_link = len(layer.sources) == 1 and [len(pull.terms) for pull in pulls] == [1]
    if builder.job.dparams and is_link and _shares_card(builder, layer, pulls[0].target):
        taken = _multiprocessors_for_weights(builder, pulls[0])
    if builder.job.dparams:
        _weight_gradient(builder, terms_of(layer, inputs), own, taken or builder.multiprocessors)
    for pull in pulls:
        plan_pull(builder, pull, taken)


def plan_weight_gradients(
    builder: Builder, layers: Sequence[tuple[Layer, Endpoint]], inputs: Endpoints
) -> None:
    """Of a descent's layers, each with its own endpoint."""
    pending = [(terms_of(layer, inputs), own) for layer, own in layers]
    while pending:
        (terms, own), *pending = pending
        share = _share_beside(builder, terms[0], pending[0][0][0]) if pending else 1
        taken = max(round(share * builder.multiprocessors), 1)
        _weight_gradient(builder, terms, own, taken)
        if left := builder.multiprocessors - taken:
            _weight_gradient(builder, *pending.pop(0), left, beside_previous=True)


def _share_beside(builder: Builder, term: Term, following: Term) -> float:
    """The part of the card for a weight gradient, if the following one should have the rest.

    Side by side, two leave half as many partial sums. And one that remakes its input is bound by
    its products, while that of the thin layer is bound by memory.
    """
    if not builder.may_share_card or min(term.sides) <= SIDE:
        return 1
    if term.source.column_bytes:
        return REMAKING_SHARE if term.sides[0] == term.sides[1] else 1
    return 1 / 2 if following.sides == term.sides and not following.source.column_bytes else 1


def _shares_card(builder: Builder, layer: Layer, source: Endpoint) -> bool:
    """Side by side, the two gradients fetch each row from memory once. Wider layers are bound by
    their products instead, and have too few blocks to a row for a fair split."""
    n_in, n_out = padded(layer)
    is_about_256 = 128 < n_in <= 256 and 128 < n_out <= WIDEST_SHARING
    job = builder.job
    keep_pace = job.parts == 1 or not (source.writes_dx or job.ddparams or job.is_curved)
    return builder.may_share_card and builder.type_bytes == 2 and is_about_256 and keep_pace


def _multiprocessors_for_weights(builder: Builder, pull: Pull) -> int:
    """So many that a layer's two gradients keep the same pace."""
    target, tiling = pull.target, _tiling(builder, pull.terms[0].sides)
    cost = COST_WITH_SIGNS if "signs.data" in target.arguments else COST_WITH_SLOPES
    cost = (COST_OF_DX if target.writes_dx else cost) * pull.width
    cost *= DUAL_COST if builder.job.parts > 1 else 1
    share = tiling.columns_read / (tiling.columns_read + cost)
    return tiling.count * max(round(share * builder.multiprocessors / tiling.count), 1)


def _weight_gradient(
    builder: Builder,
    terms: Sequence[Term],
    own: Endpoint,
    multiprocessors: int,
    *,
    beside_previous: bool = False,
) -> None:
    """A launch for each source, which fills that one's columns of the same partial sums."""
    tilings = [
        _tiling(builder, term.sides, (term.source.column_bytes, own.column_bytes)) for term in terms
    ]
    widest = max(tilings, key=lambda tiling: tiling.count / tiling.resident(builder))
    splits = max(widest.resident(builder) * multiprocessors // widest.count, 1)
    shares = Blocks(per_group=1, group_rows=4 * widest.rows, most=min(splits, most_shares(builder)))
    partials = reserve_partials(builder, [terms[0].layer], shares)
    for term, tiling in zip(terms, tilings, strict=True):
        _weight_columns(builder, term, own, tiling, shares, partials, beside_previous)


def _tiling(
    builder: Builder, sides: tuple[int, int], column_bytes: tuple[int, int] = (0, 0)
) -> Tiling:
    """Split by outputs, the last of 257 would need blocks of its own, which read all inputs."""
    n_in, n_out = sides

    def fits(tiling: Tiling) -> bool:
        return tiling.shared_bytes(builder) <= builder.limits.shared_bytes

    pieces = [*(piece for piece in GRADIENT_PIECES if _suits(builder, sides, *piece)), (64, 64)]
    tilings = (_by_outputs(builder, sides, *piece) for piece in pieces)
    usual = next(filter(fits, (replace(each, column_bytes=column_bytes) for each in tilings)))
    outs = Slicing.of(n_out, SIDE, most_extra=MOST_DUAL_COLUMNS - 2 * SIDE)
    other = Tiling(outs, SIDE, divide_up(n_in, SIDE), by_inputs=True, column_bytes=column_bytes)
    suits = outs.width > outs.stride and builder.type_bytes == 2 and not builder.job.is_curved
    return other if suits and fits(other) and other.columns_read < usual.columns_read else usual


def _suits(builder: Builder, sides: tuple[int, int], outs: int, ins: int) -> bool:
    """Whether the layer fills such a piece, and a thread has the registers for its operands."""
    n_in, n_out = sides
    columns = outs + min(ins, n_in)
    if builder.job.parts > 1 and columns > MOST_DUAL_COLUMNS:
        return False
    is_filled = outs <= round_up(n_out, 64) and ins < 2 * max(n_in, 64)
    return is_filled and columns * builder.type_bytes <= MOST_ROW_BYTES


def _by_outputs(builder: Builder, sides: tuple[int, int], outs: int, ins: int) -> Tiling:
    n_in, n_out = sides
    across = divide_up(n_in, ins)
    step = PIECE if builder.precision == "float16" else 16  # reads of exponents start at a group
    ins = n_in if across == 1 else round_up(divide_up(n_in, across), step)
    return Tiling(Slicing(divide_up(n_out, outs), outs, outs), ins, across)


def _weight_columns(
    builder: Builder,
    term: Term,
    own: Endpoint,
    tiling: Tiling,
    shares: Blocks,
    partials: Arguments,
    beside_previous: bool,
) -> None:
    layer, threads = term.layer, 2 * tiling.rows
    # A narrow network that is here only for its curved numbers keeps a segment's accuracy.
    is_narrow = builder.job.is_curved and not goes_layer_by_layer(builder.layout, "float32")
    splits_floats = builder.type_bytes == 4 and builder.limits.architecture >= 80 and not is_narrow
    types = {
        "Engine": builder.engine_for("bfloat16") if splits_floats else builder.engine(),
        "Type": builder.type_name,
        "Layer": "WideLayer",
        "Input": "InputEndpoint",
        "Exit": "ExitEndpoint",
    }
    config = struct(
        "Config",
        types,
        parts=builder.job.parts,
        threads=threads,
        slices=tiling.outs.count,
        stride=tiling.outs.stride,
        outs=tiling.outs.width,
        ins=tiling.ins,
        by_inputs=tiling.by_inputs,
        partial_floats=partial_floats(layer),
        remakes_input=term.source.template == "Remade",
        remakes_exit=own.template == "Remade",
    )
    definitions = [
        term.source.define("Input"),
        own.define("Exit"),
        describe_layer("WideLayer", anywhere(layer), [term.piece]),
        config,
    ]
    arguments = row_order(builder) | partials
    builder.launches.append(
        make_launch(
            "network/gemm_weights",
            "GemmWeights",
            "\n".join(definitions),
            arguments | prefixed("input", term.source.arguments) | prefixed("exit", own.arguments),
            threads=threads,
            blocks=replace(shares, per_group=tiling.count, most=tiling.count * shares.most),
            shared_bytes=tiling.shared_bytes(builder),
            needs_cache=not builder.is_small,
            beside_previous=beside_previous,
            blocks_per_multiprocessor=tiling.resident(builder),
        )
    )
