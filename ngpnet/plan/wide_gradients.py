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


@dataclass(frozen=True)
class Tiling:
    """A block owns one slice of a weight gradient's outputs, by `ins` of its inputs."""

    outs: Slicing
    ins: int
    across: int  # blocks that share the inputs
    by_inputs: bool = False  # whether the block's warps take 16 inputs each, or 16 outputs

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
        return 128 + self.rows * (self.outs.width + self.ins) * builder.type_bytes

    def resident(self, builder: Builder) -> int:
        has_room = 2 * self.shared_bytes(builder) < builder.limits.shared_bytes
        return SIDE // self.rows if has_room else 1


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
    target, tiling = pull.target, _tiling(builder, *pull.terms[0].sides)
    cost = COST_WITH_SIGNS if "signs.data" in target.arguments else COST_WITH_SLOPES
    cost = (COST_OF_DX if target.writes_dx else cost) * pull.width
    cost *= DUAL_COST if builder.job.parts > 1 else 1
    share = tiling.columns_read / (tiling.columns_read + cost)
    return tiling.count * max(round(share * builder.multiprocessors / tiling.count), 1)


def _weight_gradient(
    builder: Builder, terms: Sequence[Term], own: Endpoint, multiprocessors: int
) -> None:
    """A launch for each source, which fills that one's columns of the same partial sums."""
    tilings = [_tiling(builder, *term.sides) for term in terms]
    widest = max(tilings, key=lambda tiling: tiling.count / tiling.resident(builder))
    splits = max(widest.resident(builder) * multiprocessors // widest.count, 1)
    shares = Blocks(per_group=1, group_rows=4 * widest.rows, most=min(splits, most_shares(builder)))
    partials = reserve_partials(builder, [terms[0].layer], shares)
    for term, tiling in zip(terms, tilings, strict=True):
        _weight_columns(builder, term, own, tiling, shares, partials)


def _tiling(builder: Builder, n_in: int, n_out: int) -> Tiling:
    """Split by outputs, the last of 257 would need blocks of its own, which read all inputs."""
    usual = _by_outputs(builder, n_in, n_out)
    outs = Slicing.of(n_out, SIDE, most_extra=MOST_DUAL_COLUMNS - 2 * SIDE)
    other = Tiling(outs, SIDE, divide_up(n_in, SIDE), by_inputs=True)
    suits = outs.width > outs.stride and builder.type_bytes == 2 and not builder.job.is_curved
    fits = other.shared_bytes(builder) <= builder.limits.shared_bytes
    return other if suits and fits and other.columns_read < usual.columns_read else usual


def _by_outputs(builder: Builder, n_in: int, n_out: int) -> Tiling:
    def fits(outs: int, ins: int) -> bool:
        columns = outs + min(ins, n_in)
        if builder.job.parts > 1 and columns > MOST_DUAL_COLUMNS:
            return False
        row_bytes = columns * builder.type_bytes
        is_filled = outs <= round_up(n_out, 64) and ins < 2 * max(n_in, 64)
        fits_shared = 128 + outs * row_bytes <= builder.limits.shared_bytes
        return is_filled and row_bytes <= MOST_ROW_BYTES and fits_shared

    outs, ins = next((piece for piece in GRADIENT_PIECES if fits(*piece)), (64, 64))
    across = divide_up(n_in, ins)
    step = PIECE if builder.precision == "float16" else 16  # reads of exponents start at a group
    ins = n_in if across == 1 else round_up(divide_up(n_in, across), step)
    return Tiling(Slicing(divide_up(n_out, outs), outs, outs), ins, across)


def _weight_columns(
    builder: Builder, term: Term, own: Endpoint, tiling: Tiling, shares: Blocks, partials: Arguments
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
            blocks_per_multiprocessor=tiling.resident(builder),
        )
    )
