"""What a forward pass leaves in the caller's `saved`, so that a backward pass can start from it.

That is the grids' features and, in a network that goes layer by layer, each layer's input. The two
passes cut a batch into different chunks, so a tile's arrays lie together.

The features' slopes, which only `dx` needs, may be kept too, in a buffer of their own.
"""

from ngpnet.layout.parts import Layer, Layout
from ngpnet.plan.builder import (
    Arguments,
    Builder,
    constant,
    feature_columns,
    prefixed,
    tile_bytes,
    working_precision,
)
from ngpnet.plan.features import is_lone_grid, slope_columns
from ngpnet.plan.program import TILE_ROWS, Argument, Binding
from ngpnet.plan.request import DeviceLimits, FieldSpec
from ngpnet.plan.source import TYPE_BYTES
from ngpnet.plan.wiring import hidden_layers, is_bare
from ngpnet.rounding import divide_up, round_up

PIECEWISE_LINEAR = ("None", "ReLU", "LeakyReLU")
OUTPUT_TELLS_SLOPE = ("Softplus",)
MOST_FUSED_ROW_BYTES = 256  # past this, a segment cannot hold a hidden layer's weight gradient

Place = Layer | str  # the boundary after a layer, "encoded" for that before the first, "features"


def goes_layer_by_layer(layout: Layout, precision: str) -> bool:
    """Whether a reverse sweep has kernels for each layer, and reads their inputs from memory."""
    widths = [layer.n_out for layer in hidden_layers(layout)]
    most_fused = MOST_FUSED_ROW_BYTES // TYPE_BYTES[precision]
    # Nor can it hold that of a first layer twice as wide, beside which narrow ones cost little.
    is_mostly_input = 2 * max(sum(widths), most_fused) < layout.encoding.width
    return max(widths, default=0) > most_fused or (bool(widths) and is_mostly_input)


def reads_input(layout: Layout, precision: str) -> bool:
    """Whether wide layers read the caller's input itself, as a copy would be no smaller."""
    return precision == "float32" and is_bare(layout) and goes_layer_by_layer(layout, precision)


def job_reads_input(builder: Builder) -> bool:
    """Only the tangent of a dual is an array like the input."""
    return reads_input(builder.layout, builder.precision) and not builder.job.is_curved


def saves_encoding(layout: Layout, precision: str) -> bool:
    """Whether the first layer's input has an array of its own in `saved`."""
    is_elsewhere = reads_input(layout, precision) or is_lone_grid(layout.encoding)
    return goes_layer_by_layer(layout, precision) and not is_elsewhere


def saves_layers(builder: Builder) -> bool:
    """Whether the job's boundaries are in `saved`, all but their tangents."""
    return builder.job.saved and goes_layer_by_layer(builder.layout, builder.precision)


def finds_layers_saved(builder: Builder) -> bool:
    """Whether an earlier pass has put them there."""
    return saves_layers(builder) and builder.job.result != Binding.Y


def saved_bytes_per_tile(spec: FieldSpec, limits: DeviceLimits) -> int:
    return sum(_contents(spec.layout, working_precision(spec, limits)).values())


def slope_bytes_per_tile(spec: FieldSpec, limits: DeviceLimits) -> int:
    return tile_bytes(working_precision(spec, limits), slope_columns(spec.layout.encoding)[-1])


def grid_slopes(builder: Builder) -> Argument:
    """Their values, in scratch or saved."""
    size = slope_bytes_per_tile(builder.spec, builder.limits)
    if not builder.job.saved_slopes:
        return builder.scratch.per_group(size)
    builder.scratch.saved_per_tile += size
    return Argument(Binding.SLOPES, per_row=size // TILE_ROWS)


def slope_arrays(layer: Layer) -> dict[str, int]:
    """The bytes a tile of each member of a `Boundary` that only tells a reverse sweep the slope."""
    width = round_up(layer.n_out, 16)
    if layer.activation in PIECEWISE_LINEAR:
        return {"signs": tile_bytes("float32", 2 * divide_up(width, 64))}
    if layer.activation in OUTPUT_TELLS_SLOPE:
        return {}
    return {"inputs[0]": tile_bytes("float32", width)}


def kept_array(builder: Builder, place: Place, member: str, size: int, is_saved: bool) -> Arguments:
    """An array of `size` bytes a tile, in scratch or at its place in `saved`."""
    if not is_saved:
        return {f"{member}.data": builder.scratch.per_group(size)}
    contents = _contents(builder.layout, builder.precision)
    sizes = list(contents.values())
    offset = sum(sizes[: list(contents).index((place, member))])
    builder.scratch.saved_per_tile += size
    arguments = {"data": Argument(Binding.SAVED, offset, per_row=sum(sizes) // TILE_ROWS)}
    if gap := sum(sizes) - size:
        arguments["gap"] = constant(gap // (4 * TILE_ROWS))
    return prefixed(member, arguments)


def _contents(layout: Layout, precision: str) -> dict[tuple[Place, str], int]:
    """The bytes a tile of each array, in their order."""
    sizes: dict[tuple[Place, str], int] = {
        ("features", "values"): tile_bytes(precision, feature_columns(layout.encoding)[-1])
    }
    if saves_encoding(layout, precision):
        sizes["encoded", "values"] = tile_bytes(precision, layout.encoding.width)
    if goes_layer_by_layer(layout, precision):
        for layer in hidden_layers(layout):
            sizes[layer, "values"] = tile_bytes(precision, round_up(layer.n_out, 16))
            sizes |= {(layer, member): size for member, size in slope_arrays(layer).items()}
    return sizes
