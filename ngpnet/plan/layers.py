"""What the kernels of kernels/network are told: their layers, and what lies at either end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ngpnet.config.graphs import ENCODING
from ngpnet.layout.parts import Formula, Layer, Output
from ngpnet.plan.builder import (
    BATCH,
    OUTPUT,
    RESULT_PARTS,
    UPSTREAM_PARTS,
    Arguments,
    Builder,
    Job,
    Partials,
    prefixed,
    rows_of,
    tile_bytes,
)
from ngpnet.plan.features import is_lone_grid
from ngpnet.plan.program import Argument, Binding, Blocks
from ngpnet.plan.saved import (
    Place,
    finds_layers_saved,
    job_reads_input,
    kept_array,
    saves_encoding,
    saves_layers,
    slope_arrays,
)
from ngpnet.plan.source import TYPE_NAMES, Constant, struct, type_list
from ngpnet.plan.wiring import Piece, lone_identity, operand_width, outputs_of, padded_width, pieces
from ngpnet.rounding import round_up

PARTIALS_LIMIT = 2**28  # bytes


@dataclass(frozen=True)
class Endpoint:
    """A `Boundary` in scratch, one of the field's `Head`s, or what is `Remade` in their place."""

    template: str
    types: dict[str, str]
    constants: dict[str, Constant]
    arguments: Arguments
    outputs: tuple[Output, ...] = ()  # of a head
    needs: tuple[str, ...] = ()  # the definitions of its `types`

    @property
    def needs_values(self) -> bool:
        """False for a head that only passes the upstream gradient on."""
        return bool(self.constants.get("needs_values", True))

    @property
    def writes_dx(self) -> bool:
        return bool(self.constants.get("dx_width"))

    @property
    def has_values(self) -> bool:
        return bool(self.constants.get("has_values"))

    @property
    def holds_gradient(self) -> bool:
        return "gradients[0].array.data" in self.arguments

    @property
    def column_bytes(self) -> int:
        """Of shared memory, for each column that is remade."""
        return int(self.constants.get("column_bytes", 0))

    @property
    def is_complete(self) -> bool:
        """Whether it has its values, and needs no tangents."""
        return self.has_values and self.constants["parts"] == 1

    def adding(self) -> "Endpoint":
        """The same boundary, for a kernel that is not the first to give it a gradient."""
        return replace(self, constants=self.constants | {"adds": True})

    def define(self, name: str) -> str:
        """Defines the C++ type `{name}Endpoint`."""
        outputs, types = describe_outputs(name, self.outputs) if self.outputs else ("", {})
        config = struct(f"{name}Config", self.types | types, **self.constants)
        alias = f"using {name}Endpoint = {self.template}<{name}Config>;"
        return "\n".join([*self.needs, outputs + config, alias])

    def bind(self, builder: Builder, member: str, blocks: Blocks, threads: int) -> Arguments:
        """The arguments of a kernel that hands its results to this endpoint."""
        arguments = self.arguments
        if self.constants.get("upstream") == "Upstream::Loss":
            each = threads // 32
            warps = replace(blocks, per_group=blocks.per_group * each, most=blocks.most * each)
            arguments = arguments | {"losses": builder.scratch.floats(warps.most)}
            builder.losses.append((arguments["losses"], warps))
        return prefixed(member, arguments)


Endpoints = Mapping[int, Endpoint]  # by the index of the layer that each follows, or ENCODING


def describe_outputs(prefix: str, outputs: Sequence[Output]) -> tuple[str, dict[str, str]]:
    """Their definitions, and the member that lists them; see network/outputs.cuh."""
    names = [f"{prefix}Output{i}" for i in range(len(outputs))]
    definitions = ""
    for name, output in zip(names, outputs, strict=True):
        source, first = output.source, output.first_output
        constants = {"column": source.column, "width": source.width, "first_output": first}
        definitions += struct(name, **constants, **activation_constants(output)) + "\n"
    return definitions, {"Outputs": type_list(names)}


def activation_constants(layer: Layer | Output | None) -> dict[str, Constant]:
    return {
        "activation": f"Activation::{layer.activation if layer else 'None'}",
        "activation_parameter": float(layer.activation_parameter) if layer else 1.0,
    }


def is_reversed(builder: Builder) -> bool:
    """Whether a reverse sweep will read the boundaries, in this pass or a later one."""
    return builder.job.reverses or saves_layers(builder)


def hidden_boundary(
    builder: Builder, layer: Layer, gradients: list[Argument], *, is_fused: bool, holds_values: bool
) -> Endpoint:
    """Follows `layer`, which `is_fused` if it goes back in a segment.

    The slope of a curved number takes much code, so that segment works it out, and not the readers.
    """
    applies_slope = is_reversed(builder) and not (is_fused and builder.job.is_curved)
    width = round_up(layer.n_out, 16)
    arguments = _activations(builder, layer, width, saves_layers(builder)) if holds_values else {}
    if applies_slope:
        for member, size in slope_arrays(layer).items():
            arguments |= kept_array(builder, layer, member, size, saves_layers(builder))
        if builder.job.parts == 2 and "inputs[0].data" in arguments:
            arguments["inputs[1].data"] = builder.scratch.array("float32", width)
        elif "inputs[0].data" in arguments:
            arguments |= _later_parts(builder, "input_tangents", width)
    arguments |= _gradient_arguments(gradients)
    return _boundary(builder, layer, width, builder.type_name, arguments, None, applies_slope)


def encoding_gradients(builder: Builder) -> list[Argument]:
    """The arrays of the gradient by the encoding's columns, one for each part."""
    return _gradient_arrays(builder, "float32", builder.layout.encoding.n_columns)


def encoding_boundary(
    builder: Builder,
    gradients: list[Argument],
    *,
    features: Arguments | None = None,
    holds_values: bool = True,
) -> Endpoint:
    """Precedes the first layer. It may be the gathered `features` of a lone grid, as they are.

    Without `gradients`, a job's dx comes straight from it, which takes a `lone_identity`.
    """
    encoding = builder.layout.encoding
    width, tangent_type, arguments = encoding.width, builder.type_name, {}
    if features:
        width, tangent_type = encoding.grids[0].width, "float"
        for member in ("values.data", "values.gap"):
            if argument := features.get(f"gathered.features.{member}"):
                arguments[member] = argument
        for member in (f"tangents[{k}]" for k in range(builder.job.parts - 1)):
            arguments[f"{member}.array.data"] = features[f"gathered.features.{member}.data"]
    elif job_reads_input(builder):
        inputs = builder.layout.n_input_dims, builder.spec.input_dtype
        arguments["values.data"] = rows_of(Binding.X, *inputs)
        if builder.job.ddx:
            arguments["tangents[0].array.data"] = rows_of(Binding.DDX, *inputs)
    elif holds_values:
        is_saved = builder.job.saved and saves_encoding(builder.layout, builder.precision)
        arguments = _activations(builder, "encoded", width, is_saved)
    arguments |= _gradient_arguments(gradients)
    if builder.job.dx and not gradients and (identity := lone_identity(builder.layout)):
        arguments["dx.data"] = rows_of(Binding.DX, identity.n_inputs, builder.spec.input_dtype)
        return _boundary(builder, None, width, tangent_type, arguments, identity)
    return _boundary(builder, None, width, tangent_type, arguments)


def needs_result(builder: Builder) -> bool:
    """Whether the loss reads a row's colour from Y, because no one head has all of the row."""
    first, *others = builder.layout.outputs
    is_scattered = bool(others) or first.source.column > 0
    return (
        builder.job.upstream == "Loss"
        and builder.job.loss == "RelativeL2Luminance"
        and is_scattered
    )


def head(builder: Builder, node: int, gradients: list[Argument]) -> Endpoint:
    """Makes the outputs that come from a layer, or from the encoding.

    `gradients` receive that by the layer's sums, unless the head's kernel goes on with it. If the
    layer is hidden too, they are its boundary's, and its readers will add to them.
    """
    job, layout, dtype = builder.job, builder.layout, builder.spec.output_dtype
    n_outputs = layout.n_output_dims
    arguments = _gradient_arguments(gradients)
    if job.result or needs_result(builder):
        arguments["result.data"] = rows_of(job.result or Binding.Y, n_outputs, dtype)
    if job.upstream == "Given":
        arguments["given.data"] = rows_of(Binding.DY, n_outputs, dtype)
    if job.upstream == "Given" and job.parts == 2:
        arguments["given_tangents[0].data"] = rows_of(Binding.DY_TANGENT, n_outputs, dtype)
    if job.planes:
        arguments |= _plane_arguments(job)
    if job.upstream == "Loss":
        arguments["given.data"] = rows_of(Binding.TARGET, n_outputs)
        arguments["pdf.data"] = rows_of(Binding.PDF, n_outputs)
        arguments["batch_rows"] = Argument(Binding.N)
    if job.weighs:
        arguments |= prefixed("weights", weight_arguments("value"))
    if job.upstream == "One":
        arguments |= {"output": OUTPUT, "upstream_tangent.data": rows_of(Binding.DY, 1)}
    last, outputs = None if node == ENCODING else layout.layers[node], outputs_of(layout, node)
    types = {
        "Output": TYPE_NAMES[dtype],
        "Given": TYPE_NAMES[dtype if job.upstream == "Given" else "float32"],
        "GradientType": builder.type_name if last else "float",
    }
    activations = {each.activation for each in (last, *outputs) if each}
    is_linear = last is not None and activations == {"None"}
    needs_values = job.result is not None or job.upstream == "Loss" or not is_linear
    constants: dict[str, Constant] = activation_constants(last) | {
        "parts": job.parts,
        "stores_gradients": bool(gradients),
        "needs_values": needs_values,
        "n_outputs": n_outputs,
        "pitch": n_outputs * max(job.planes, 1),
        "stores": job.result is not None,
        "follows_layer": last is not None,
        "has_result": needs_result(builder),
        "upstream": f"Upstream::{job.upstream}",
        "loss": f"Loss::{job.loss}",
        "weighs": job.weighs,
        "gradient_width": padded_width(layout, node) if last else layout.encoding.n_columns,
    }
    return Endpoint("Head", types, constants, arguments, outputs)


def layer_gradients(builder: Builder, layer: Layer) -> list[Argument]:
    """The arrays of the gradient by a layer's sums, if there is a reverse sweep."""
    width = round_up(layer.n_out, 16)
    return _gradient_arrays(builder, builder.precision, width) if builder.job.reverses else []


def weight_arguments(term: str) -> Arguments:
    """For the `RowWeights` of one of `TERM_NAMES`."""
    name = f"{term.upper()}_WEIGHT"
    return {"rows": rows_of(Binding[f"{name}S"], 1), "bits": Argument(Binding[f"{name}_BITS"])}


def _activations(builder: Builder, place: Place, width: int, is_saved: bool) -> Arguments:
    size = tile_bytes(builder.precision, width)
    values = kept_array(builder, place, "values", size, is_saved)
    return values | _later_parts(builder, "tangents", width)


def _later_parts(builder: Builder, member: str, width: int) -> Arguments:
    return {
        f"{member}[{k}].array.data": builder.scratch.array(builder.precision, width, scaled=True)
        for k in range(builder.job.parts - 1)
    }


def _plane_arguments(job: Job) -> Arguments:
    arguments, later = {}, range(job.parts - 1)
    if job.result:
        arguments["result.data"] = RESULT_PARTS[job.parts - 1]
        arguments |= {f"lower_results[{k}].data": RESULT_PARTS[k] for k in later}
    if job.upstream == "Given":
        arguments["given.data"] = UPSTREAM_PARTS[0]
        arguments |= {f"given_tangents[{k}].data": UPSTREAM_PARTS[k + 1] for k in later}
    return arguments


def _gradient_arrays(builder: Builder, dtype: str, width: int) -> list[Argument]:
    return [builder.scratch.array(dtype, width, scaled=True) for _ in range(builder.job.parts)]


def _gradient_arguments(gradients: list[Argument]) -> Arguments:
    return {f"gradients[{part}].array.data": array for part, array in enumerate(gradients)}


def _boundary(
    builder: Builder,
    layer: Layer | None,
    width: int,
    tangent_type: str,
    arguments: Arguments,
    identity: Formula | None = None,
    applies_slope: bool = False,
) -> Endpoint:
    """Follows `layer`, or the encoding, whose gradient is float and covers all its columns."""
    own = builder.type_name
    types = {"TangentType": tangent_type, "GradientType": own if layer else "float", "Type": own}
    is_input = layer is None and job_reads_input(builder)
    types["Input"] = TYPE_NAMES[builder.spec.input_dtype if identity or is_input else "float32"]
    gathers_again = not layer and is_lone_grid(builder.layout.encoding) and builder.job.parts > 1
    constants = activation_constants(layer) | {
        "is_hidden": layer is not None,
        "parts": builder.job.parts,
        "applies_slope": applies_slope,
        "adds": False,
        "has_values": finds_layers_saved(builder) and not gathers_again,
        "holds_values": "values.data" in arguments,
        "width": width,
        "gradient_width": width if layer else builder.layout.encoding.n_columns,
        "input_width": builder.layout.n_input_dims if is_input else 0,
        "dx_width": identity.n_inputs if identity else 0,
        "dx_scale": float(identity.scale) if identity else 1.0,
    }
    return Endpoint("Boundary", types, constants, arguments)


def row_order(builder: Builder, *, beside_previous: bool = False) -> Arguments:
    """For the next launch. Odd ones take the rows backwards; see `WarpTeam::rows_at`."""
    if beside_previous:
        next(builder.layer_launches)  # skips a number, to take the rows in its neighbour's order
    earlier = next(builder.layer_launches)
    return BATCH | ({"backwards": Argument(Binding.ZERO, earlier % 2)} if earlier else {})


def layer_arguments(builder: Builder, *, beside_previous: bool = False) -> Arguments:
    weights = {"params": Argument(Binding.PARAMS), "ddparams": Argument(Binding.DDPARAMS)}
    return row_order(builder, beside_previous=beside_previous) | weights


def padded(layer: Layer, read: Sequence[Piece] = ()) -> tuple[int, int]:
    """Its inputs, by default all, and its outputs, as the kernels multiply them."""
    return operand_width(read or pieces(layer)), round_up(layer.n_out, 16)


def describe_layer(
    name: str,
    layer: Layer,
    read: Sequence[Piece],
    types: Mapping[str, str] | None = None,
    /,
    **more: Constant,
) -> str:
    """As tile/weights.cuh wants it, for an operand that is made of `read`."""
    n_in, n_out = padded(layer, read)
    runs = [(piece.begin, piece.source.width, piece.weight_column) for piece in read]
    tests, column = [], ""
    for begin, width, first in runs:
        tests.append(f"(c >= {begin} && c < {begin + width})" if begin else f"c < {width}")
        column = (
            f"c >= {begin} ? c + {first - begin} : {column}" if column else f"c + {first - begin}"
        )
    functions = {"bool reads(int c)": " || ".join(tests), "int weight_column(int c)": column}
    sizes: dict[str, Constant] = {
        "n_in": layer.n_in,
        "n_out": layer.n_out,
        "in": n_in,
        "out": n_out,
    }
    return struct(
        name,
        types,
        functions,
        **sizes,
        is_plain=runs == [(0, layer.n_in, 0)],
        has_whole_runs=all(number % 8 == 0 for run in runs for number in (layer.n_in, *run)),
        weight_offset=layer.weight_offset,
        bias_offset=-1 if layer.bias_offset is None else layer.bias_offset,
        **activation_constants(layer),
        **more,
    )


def partial_floats(layer: Layer) -> int:
    """One block's sums for a layer: its weights, then its biases."""
    return _weight_floats(layer) + (0 if layer.bias_offset is None else round_up(layer.n_out, 4))


def _weight_floats(layer: Layer) -> int:
    return round_up(layer.n_out * layer.n_in, 4)


def most_shares(builder: Builder) -> int:
    """How many blocks may each keep their own sums of a weight gradient."""
    return max(PARTIALS_LIMIT // (4 * builder.layout.n_network_params), 1)


def reserve_partials(builder: Builder, layers: Sequence[Layer], shares: Blocks) -> Arguments:
    """Room for `[shares][layers]` weight gradients, which the join kernel will add up."""
    stride = sum(map(partial_floats, layers))
    partials = builder.scratch.floats(shares.most * stride)
    at = partials.offset // 4
    for layer in layers:
        n_weights = layer.n_out * layer.n_in
        builder.partials.append(Partials(layer.weight_offset, n_weights, at, stride, shares))
        if layer.bias_offset is not None:
            biases = Partials(
                layer.bias_offset, layer.n_out, at + _weight_floats(layer), stride, shares
            )
            builder.partials.append(biases)
        at += partial_floats(layer)
    found_inf = builder.job.sink.found_inf
    return {"partials": partials} | ({"found_inf": found_inf} if found_inf else {})
