"""Plans the products of a layer that fits no segment."""

from ngpnet.layout.parts import Layer
from ngpnet.plan.builder import Arguments, Builder, prefixed
from ngpnet.plan.layers import (
    Ends,
    describe_layer,
    layer_arguments,
    most_shares,
    padded,
    partial_floats,
    reserve_partials,
)
from ngpnet.plan.program import Blocks
from ngpnet.plan.segments import Mode
from ngpnet.plan.source import TYPE_NAMES, Constant, make_launch, struct
from ngpnet.rounding import divide_up, round_up

PIECE = 64  # summed columns per product; also the group of columns that shares an exponent
# The outputs and inputs of a weight gradient that one block may own. Larger ones reread less.
GRADIENT_PIECES = ((128, 256), (128, 128), (64, 256), (64, 128), (128, 64))
MOST_ROW_BYTES = 768  # of operands, which wait in registers beside the sums
WEIGHT_GRADIENT_SHARE = 0.455  # of the multiprocessors, so that both products keep the same pace


def plan_sums(builder: Builder, layer: Layer, ends: Ends) -> None:
    _product(builder, layer, ends, reverses=False)


def plan_gradients(builder: Builder, layer: Layer, ends: Ends, mode: Mode) -> None:
    everything = builder.limits.multiprocessors
    if mode.wants_dparams and mode.wants_input_gradient and _shares_card(builder, layer):
        share = round(WEIGHT_GRADIENT_SHARE * everything)
        _weight_gradient(builder, layer, ends, share)
        _product(builder, layer, ends, reverses=True, taken=share)
        return
    if mode.wants_dparams:
        _weight_gradient(builder, layer, ends, everything)
    if mode.wants_input_gradient:
        _product(builder, layer, ends, reverses=True)


def _shares_card(builder: Builder, layer: Layer) -> bool:
    """Side by side, the two gradients fetch each row from memory once. Wider layers are bound by
    their products instead, and have too few blocks to a row for a fair split."""
    is_bound_by_memory = _is_light(builder) and all(192 < side <= 256 for side in padded(layer))
    return builder.may_share_card and is_bound_by_memory


def _is_light(builder: Builder) -> bool:
    """Whether a row takes few registers."""
    return builder.job.parts == 1 and builder.type_bytes == 2


def _product(builder: Builder, layer: Layer, ends: Ends, *, reverses: bool, taken: int = 0) -> None:
    """The layer's sums, or with `reverses` the gradient by its input.

    It runs beside the previous launch if that has only `taken` some multiprocessors.
    """
    summed, made = padded(layer)[:: -1 if reverses else 1]
    summed = round_up(summed, PIECE)
    is_light = _is_light(builder)
    column_bytes = (2 if builder.job.ddparams else 1) * builder.type_bytes

    def shared_bytes(width: int, depth: int) -> int:
        return 128 + 2 * 4 * width + width * depth * column_bytes

    limit = builder.limits.shared_bytes
    width = 128 if is_light and made > 64 and shared_bytes(128, summed) <= limit else 64
    depth = max(s for s in range(PIECE, summed + 1, PIECE) if shared_bytes(width, s) <= limit)
    slices = divide_up(made, width)
    splits = max((builder.limits.multiprocessors - taken) // slices, 1)
    blocks = Blocks(per_group=slices, most=slices * splits)
    threads = 512 if is_light else 256
    arguments = {} if reverses else ends[1].bind(builder, "exit", blocks, threads)
    constants: dict[str, Constant] = {"reverses": reverses, "slice": width, "depth": depth}
    launch = (threads, 1, shared_bytes(width, depth))
    _launch(builder, "Gemm", layer, ends, constants, arguments, blocks, launch, beside=taken > 0)


def _weight_gradient(builder: Builder, layer: Layer, ends: Ends, multiprocessors: int) -> None:
    n_in, n_out = padded(layer)

    def fits(outs: int, ins: int) -> bool:
        row_bytes = (outs + ins) * builder.type_bytes
        is_filled = outs <= round_up(n_out, 64) and ins <= round_up(n_in, 64)
        fits_registers = builder.job.parts * row_bytes <= MOST_ROW_BYTES
        fits_shared = 128 + outs * row_bytes <= builder.limits.shared_bytes
        return is_filled and fits_registers and fits_shared

    outs, ins = next((piece for piece in GRADIENT_PIECES if fits(*piece)), (64, 64))
    pieces = divide_up(n_out, outs) * divide_up(n_in, ins)
    shared_bytes = 128 + outs * (outs + ins) * builder.type_bytes
    resident = 128 // outs if 2 * shared_bytes < builder.limits.shared_bytes else 1
    splits = min(max(resident * multiprocessors // pieces, 1), most_shares(builder))
    shares = Blocks(per_group=1, group_rows=4 * outs, most=splits)
    blocks = Blocks(per_group=pieces, group_rows=shares.group_rows, most=pieces * splits)
    arguments = reserve_partials(builder, [layer], shares)
    constants: dict[str, Constant] = {"slice": ins, "partial_floats": partial_floats(layer)}
    launch = (2 * outs, resident, shared_bytes)
    _launch(builder, "GemmWeights", layer, ends, constants, arguments, blocks, launch)


def _launch(
    builder: Builder,
    template: str,
    layer: Layer,
    ends: Ends,
    constants: dict[str, Constant],
    arguments: Arguments,
    blocks: Blocks,
    launch: tuple[int, int, int],
    beside: bool = False,
) -> None:
    threads, resident, shared_bytes = launch
    if beside:
        next(builder.layer_launches)  # skips a number, to take the rows in its neighbour's order
    types = {
        "Engine": builder.engine(),
        "Param": TYPE_NAMES[builder.spec.param_dtype],
        "Layer": "WideLayer",
        "Input": "InputEndpoint",
        "Exit": "ExitEndpoint",
    }
    common = {"parts": builder.job.parts, "has_ddparams": builder.job.ddparams, "threads": threads}
    arguments = prefixed("exit", ends[1].arguments) | arguments
    definitions = [
        ends[0].define("Input"),
        ends[1].define("Exit"),
        describe_layer("WideLayer", layer),
        struct("Config", types, **(common | constants)),
    ]
    builder.launches.append(
        make_launch(
            "network/gemm",
            template,
            "\n".join(definitions),
            layer_arguments(builder) | prefixed("input", ends[0].arguments) | arguments,
            threads=threads,
            blocks=blocks,
            shared_bytes=shared_bytes,
            needs_cache=not builder.is_small,
            beside_previous=beside,
            blocks_per_multiprocessor=resident,
        )
    )
