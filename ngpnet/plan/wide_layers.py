"""Plans the products of a layer that fits no segment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from ngpnet.layout.parts import Layer
from ngpnet.plan.builder import Arguments, Builder, constant, prefixed
from ngpnet.plan.layers import (
    Endpoint,
    Endpoints,
    describe_layer,
    layer_arguments,
    most_shares,
    padded,
    partial_floats,
    reserve_partials,
    row_order,
)
from ngpnet.plan.program import Blocks
from ngpnet.plan.saved import goes_layer_by_layer
from ngpnet.plan.source import TYPE_NAMES, make_launch, struct
from ngpnet.plan.wiring import Piece, lone_pieces
from ngpnet.rounding import divide_up, round_up

PIECE = 64  # summed columns per product; also the group of columns that shares an exponent
MOST_EXTRA_COLUMNS = 32  # that the last slice takes, to save another
LEAST_FILLED = 0.8  # of wide slices; below that, narrow ones share the work more evenly
# The outputs and inputs of a weight gradient that one block may own. Larger ones reread less.
GRADIENT_PIECES = ((128, 256), (128, 128), (64, 256), (64, 128), (128, 64))
MOST_ROW_BYTES = 768  # of operands, which wait in registers beside the sums
MOST_DUAL_COLUMNS = 272  # likewise, with two parts
MOST_TERMS = 16  # of one kernel, which has only so many arguments
WIDEST_SHARING = 272  # outputs of a layer whose two gradients run side by side
# The time for 128 columns of an input's gradient, in that of one piece of the weights'.
COST_WITH_SIGNS, COST_WITH_SLOPES, COST_OF_DX = 1.25, 1.5, 1.8
DUAL_COST = 1.65  # times that; the weights' gradient has twice the pieces


@dataclass(frozen=True)
class Term:
    """One product of a sum: a layer's weights for one of its sources, and the endpoint that has
    the other operand."""

    layer: Layer
    piece: Piece
    source: Endpoint

    @property
    def sides(self) -> tuple[int, int]:
        return padded(self.layer, [self.piece])


@dataclass(frozen=True)
class Pull:
    """What wide layers give to the gradient of a boundary that they read."""

    terms: Sequence[Term]
    target: Endpoint
    width: int


@dataclass(frozen=True)
class Slicing:
    """Blocks make `width` columns each, and start `stride` apart."""

    count: int
    stride: int
    width: int


@dataclass(frozen=True)
class Tiling:
    """A weight gradient is `count` pieces of `[outs, ins]`, each a block's."""

    outs: int
    ins: int
    count: int
    shared_bytes: int
    resident: int


def plan_sums(builder: Builder, layer: Layer, inputs: Endpoints, target: Endpoint) -> None:
    terms = _terms(layer, inputs)
    _product(builder, terms, target, padded(layer)[1], reverses=False)


def plan_gradients(
    builder: Builder, layer: Layer, inputs: Endpoints, own: Endpoint, pulls: Sequence[Pull]
) -> None:
    """The layer's weight gradient, from its `own` endpoint's, and then `pulls`."""
    taken = 0
    is_link = len(layer.sources) == 1 and [len(pull.terms) for pull in pulls] == [1]
    if builder.job.dparams and is_link and _shares_card(builder, layer, pulls[0].target):
        taken = _multiprocessors_for_weights(builder, pulls[0])
    if builder.job.dparams:
        _weight_gradient(builder, _terms(layer, inputs), own, taken or builder.multiprocessors)
    for pull in pulls:
        for first in range(0, len(pull.terms), MOST_TERMS):
            terms = pull.terms[first : first + MOST_TERMS]
            target = pull.target.adding() if first else pull.target
            _product(builder, terms, target, pull.width, reverses=True, taken=taken)


def _terms(layer: Layer, inputs: Endpoints) -> list[Term]:
    return [Term(layer, piece, inputs[piece.source.layer]) for piece in lone_pieces(layer)]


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
    target, pieces = pull.target, _tiling(builder, *pull.terms[0].sides).count
    cost = COST_WITH_SIGNS if "signs.data" in target.arguments else COST_WITH_SLOPES
    cost = (COST_OF_DX if target.writes_dx else cost) * pull.width / 128
    cost *= DUAL_COST if builder.job.parts > 1 else 1
    return pieces * max(round(builder.multiprocessors / (pieces + cost)), 1)


def _anywhere(layer: Layer) -> Layer:
    """Without its place among the parameters, so that equal layers have equal kernels."""
    return replace(layer, weight_offset=0, bias_offset=None if layer.bias_offset is None else 0)


def _slicings(builder: Builder, made: int, n_sums: int) -> list[Slicing]:
    """Best first. Wide slices read the operand less often, if there are registers for them."""

    def slicing(stride: int, most_extra: int) -> Slicing:
        count = max(divide_up(made - most_extra, stride), 1)
        return Slicing(count, stride, min(max(stride, made - (count - 1) * stride), made))

    has_spare_registers = builder.type_bytes == 2 or builder.has_wgmma
    wide = slicing(2 * PIECE, MOST_EXTRA_COLUMNS if has_spare_registers else 0)
    suits = n_sums == 1 and made >= LEAST_FILLED * wide.count * wide.width
    widened = [slicing(PIECE, MOST_EXTRA_COLUMNS)] if n_sums < 4 else []
    return [wide] * suits + widened + [slicing(PIECE, 0)]


def _product(
    builder: Builder,
    terms: Sequence[Term],
    target: Endpoint,
    made: int,
    *,
    reverses: bool,
    taken: int = 0,
) -> None:
    """A layer's sums, or with `reverses` the gradient by a boundary.

    It runs beside the previous launch if that has only `taken` some multiprocessors.
    """
    job, limit = builder.job, builder.limits.shared_bytes
    starts = [0, *accumulate(round_up(term.sides[reverses], PIECE) for term in terms)]
    summed = starts[-1]
    first_wanted = job.parts - 1 if (target.writes_dx if reverses else target.has_values) else 0
    n_sums = job.parts - first_wanted + job.ddparams

    def shared_bytes(width: int, depth: int) -> int:
        piece = width * PIECE * builder.type_bytes + 128 * (builder.precision == "float32")
        return 128 + 2 * 4 * width + (2 if job.ddparams else 1) * depth // PIECE * piece

    slicings = _slicings(builder, made, n_sums)
    slicing = next((s for s in slicings if shared_bytes(s.width, summed) <= limit), slicings[-1])
    depth = max(d for d in range(0, summed + 1, PIECE) if shared_bytes(slicing.width, d) <= limit)
    splits = max((builder.multiprocessors - taken) // slicing.count, 1)
    blocks = Blocks(per_group=slicing.count, most=slicing.count * splits)
    threads = _threads(builder, slicing.width, n_sums)

    arguments = layer_arguments(builder, beside_previous=taken > 0)
    arguments |= target.bind(builder, "target", blocks, threads)
    definitions = [target.define("Target")]
    for i, term in enumerate(terms):
        given = prefixed("source", term.source.arguments)
        given["weights_at"] = constant(term.layer.weight_offset)
        given["bias_at"] = constant(term.layer.bias_offset or 0)
        arguments |= prefixed(f"terms.at<{i}>()", given)
        span = {"first_summed": starts[i], "end_summed": starts[i + 1]}
        definitions.append(term.source.define(f"Source{i}"))
        types = {"Source": f"Source{i}Endpoint"}
        definitions.append(
            describe_layer(f"Term{i}", _anywhere(term.layer), [term.piece], types, **span)
        )
    config = struct(
        "Config",
        {
            "Engine": builder.engine_for(
                "float16" if builder.type_bytes == 4 else builder.precision
            ),
            "Type": builder.type_name,
            "Param": TYPE_NAMES[builder.spec.param_dtype],
            "Terms": f"List<{', '.join(f'Term{i}' for i in range(len(terms)))}>",
            "Target": "TargetEndpoint",
        },
        reverses=reverses,
        parts=job.parts,
        first_wanted=first_wanted,
        has_ddparams=job.ddparams,
        threads=threads,
        slices=slicing.count,
        stride=slicing.stride,
        slice=slicing.width,
        summed=summed,
        depth=depth,
        unrolled_pieces=_unrolled_pieces(builder),
    )
    builder.launches.append(
        make_launch(
            "network/gemm",
            "Gemm",
            "\n".join([*definitions, config]),
            arguments,
            threads=threads,
            blocks=blocks,
            shared_bytes=shared_bytes(slicing.width, depth),
            needs_cache=not builder.is_small,
            beside_previous=taken > 0,
        )
    )


def _unrolled_pieces(builder: Builder) -> int:
    """As many as spill nothing."""
    if builder.type_bytes == 4 or builder.job.is_curved:
        return 1
    return 4 if builder.has_wgmma else 2


def _threads(builder: Builder, width: int, n_sums: int) -> int:
    """As many teams as have the registers."""
    if builder.type_bytes == 4 or builder.job.ddparams or builder.job.is_curved:
        return 256
    teams = 4 if n_sums == 1 and width <= 2 * PIECE else 3
    return 128 * (teams if builder.has_wgmma else teams - 1)


def _weight_gradient(
    builder: Builder, terms: Sequence[Term], own: Endpoint, multiprocessors: int
) -> None:
    """A launch for each source, which fills that one's columns of the same partial sums."""
    tilings = [_tiling(builder, *term.sides) for term in terms]
    widest = max(tilings, key=lambda tiling: tiling.count / tiling.resident)
    splits = min(max(widest.resident * multiprocessors // widest.count, 1), most_shares(builder))
    shares = Blocks(per_group=1, group_rows=4 * widest.outs, most=splits)
    partials = reserve_partials(builder, [terms[0].layer], shares)
    for term, tiling in zip(terms, tilings, strict=True):
        _weight_columns(builder, term, own, tiling, shares, partials)


def _tiling(builder: Builder, n_in: int, n_out: int) -> Tiling:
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
    pieces = divide_up(n_out, outs) * across
    shared_bytes = 128 + outs * (outs + ins) * builder.type_bytes
    resident = 128 // outs if 2 * shared_bytes < builder.limits.shared_bytes else 1
    return Tiling(outs, ins, pieces, shared_bytes, resident)


def _weight_columns(
    builder: Builder, term: Term, own: Endpoint, tiling: Tiling, shares: Blocks, partials: Arguments
) -> None:
    layer, threads = term.layer, 2 * tiling.outs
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
    sizes = {"threads": threads, "ins": tiling.ins, "partial_floats": partial_floats(layer)}
    definitions = [
        term.source.define("Input"),
        own.define("Exit"),
        describe_layer("WideLayer", _anywhere(layer), [term.piece]),
        struct("Config", types, parts=builder.job.parts, **sizes),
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
            shared_bytes=tiling.shared_bytes,
            needs_cache=not builder.is_small,
            blocks_per_multiprocessor=tiling.resident,
        )
    )
