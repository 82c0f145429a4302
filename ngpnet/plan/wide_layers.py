"""Plans the products by the weights of a layer that fits no segment, forward or in reverse."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from ngpnet.layout.parts import Layer
from ngpnet.plan.builder import Builder, constant, prefixed
from ngpnet.plan.layers import Endpoint, Endpoints, describe_layer, layer_arguments, padded
from ngpnet.plan.program import Blocks
from ngpnet.plan.source import TYPE_NAMES, make_launch, numbered_types, struct
from ngpnet.plan.wiring import Piece, lone_pieces
from ngpnet.rounding import divide_up, round_up

PIECE = 64  # summed columns per product; also the group of columns that shares an exponent
MOST_EXTRA_COLUMNS = 32
LEAST_FILLED = 0.8  # of wide slices; below that, narrow ones share the work more evenly
MOST_TERMS = 16  # of one kernel, which has only so many arguments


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

    @classmethod
    def of(cls, columns: int, stride: int, most_extra: int = 0) -> "Slicing":
        """The last slice takes up to `most_extra` more columns, to save another."""
        count = max(divide_up(columns - most_extra, stride), 1)
        return cls(count, stride, min(max(stride, columns - (count - 1) * stride), columns))


def plan_sums(builder: Builder, layer: Layer, inputs: Endpoints, target: Endpoint) -> None:
    _product(builder, terms_of(layer, inputs), target, padded(layer)[1], reverses=False)


def plan_pull(builder: Builder, pull: Pull, taken: int) -> None:
    """It runs beside the previous launch if that has only `taken` some multiprocessors."""
    for first in range(0, len(pull.terms), MOST_TERMS):
        terms = pull.terms[first : first + MOST_TERMS]
        target = pull.target.adding() if first else pull.target
        _product(builder, terms, target, pull.width, reverses=True, taken=taken)


def terms_of(layer: Layer, inputs: Endpoints) -> list[Term]:
    return [Term(layer, piece, inputs[piece.source.layer]) for piece in lone_pieces(layer)]


def anywhere(layer: Layer) -> Layer:
    """Without its place among the parameters, so that equal layers have equal kernels."""
    return replace(layer, weight_offset=0, bias_offset=None if layer.bias_offset is None else 0)


def _slicings(builder: Builder, made: int, n_sums: int) -> list[Slicing]:
    """Best first. Wide slices read the operand less often, if there are registers for them."""
    has_spare_registers = builder.type_bytes == 2 or builder.has_wgmma
    wide = Slicing.of(made, 2 * PIECE, MOST_EXTRA_COLUMNS if has_spare_registers else 0)
    suits = n_sums == 1 and made >= LEAST_FILLED * wide.count * wide.width
    widened = [Slicing.of(made, PIECE, MOST_EXTRA_COLUMNS)] if n_sums < 4 else []
    return [wide] * suits + widened + [Slicing.of(made, PIECE)]


def _product(
    builder: Builder,
    terms: Sequence[Term],
    target: Endpoint,
    made: int,
    *,
    reverses: bool,
    taken: int = 0,
) -> None:
    """A layer's sums, or with `reverses` the gradient by a boundary."""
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
            describe_layer(f"Term{i}", anywhere(term.layer), [term.piece], types, **span)
        )
    config = struct(
        "Config",
        {
            "Engine": builder.engine_for(
                "float16" if builder.type_bytes == 4 else builder.precision
            ),
            "Type": builder.type_name,
            "Param": TYPE_NAMES[builder.spec.param_dtype],
            "Terms": numbered_types("Term", len(terms)),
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
