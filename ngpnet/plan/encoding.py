"""Describes an encoding to the kernels, and plans those of kernels/encoding."""

from collections.abc import Sequence

from ngpnet.config.graphs import ENCODING
from ngpnet.layout.parts import Encoding, Fill, Formula, Grid, Layout, Level, Step
from ngpnet.plan.builder import (
    AXES,
    BATCH,
    OUTPUT,
    Arguments,
    Builder,
    feature_columns,
    prefixed,
    rows_of,
)
from ngpnet.plan.features import (
    features_are_encoding,
    held_columns,
    operand_features,
    reduces_in_place,
    slope_columns,
)
from ngpnet.plan.input_maps import describe_maps, inputs_reached, is_affine, is_one_to_one, map_name
from ngpnet.plan.layers import Endpoint
from ngpnet.plan.program import Argument, Binding, Blocks
from ngpnet.plan.source import TYPE_NAMES, Constant, braced, make_launch, struct, table, type_list
from ngpnet.plan.wiring import is_bare, padded_width

ROW_THREADS = 128
MOST_RESIDENT, MOST_MOVING_BLOCKS = 12, 32  # for each multiprocessor
ROWS_PER_BLOCK = ROW_THREADS // 2
MOST_TRANSPOSED = 128  # features through shared memory; more would leave too few warps resident
MOST_INPUTS_IN_REGISTERS = 16
SLOPES_RESIDENT = 4  # leaves a thread the registers to hold its row's slopes

TABLES: Arguments = {
    "tables.params": Argument(Binding.PARAMS),
    "tables.ddparams": Argument(Binding.DDPARAMS),
}


def step_name(encoding: Encoding, step: Step) -> str:
    return f"Step{encoding.steps.index(step)}"


def describe_encoding(builder: Builder, steps: Sequence[Step], *, gathers: bool = False) -> str:
    """Defines `steps`, and `EncodingConfig`."""
    encoding, job = builder.layout.encoding, builder.job
    config = struct(
        "EncodingConfig",
        {
            "Type": builder.type_name,
            "Input": TYPE_NAMES[builder.spec.input_dtype],
            "Param": TYPE_NAMES[builder.spec.param_dtype],
            "Steps": type_list(step_name(encoding, step) for step in steps),
        },
        parts=job.parts,
        has_ddx=job.ddx,
        has_ddparams=job.ddparams,
        along_axes=job.planes > 0,
        gathers=gathers,
        n_inputs=builder.layout.n_input_dims,
        width=encoding.width,
        n_columns=encoding.n_columns,
        held_columns=encoding.n_columns if gathers else held_columns(encoding),
        feature_width=feature_columns(encoding)[-1],
        slope_width=slope_columns(encoding)[-1],
    )
    maps = describe_maps(encoding, [step for step in steps if isinstance(step, Grid | Formula)])
    return "\n".join([*maps, *(_describe_step(encoding, step) for step in steps), config])


def input_arguments(builder: Builder) -> Arguments:
    """For a kernel's `inputs` and `active_levels`."""
    return _point_arguments(builder) | {"active_levels": Argument(Binding.ACTIVE_LEVELS)}


def _point_arguments(builder: Builder) -> Arguments:
    width, dtype = builder.layout.n_input_dims, builder.spec.input_dtype
    job, arrays = builder.job, [Binding.X, Binding.DDX]
    if job.is_curved and not job.planes:
        arrays += [Binding.U, Binding.V]
    arguments = {f"inputs.{each.name.lower()}.data": rows_of(each, width, dtype) for each in arrays}
    if job.planes:
        arguments |= {f"inputs.axes[{k}]": AXES[k] for k in range(job.curved_tangents)}
    return arguments


def _describe_step(encoding: Encoding, step: Step) -> str:
    name = step_name(encoding, step)
    kind = f"StepKind::{type(step).__name__}"
    if isinstance(step, Grid):
        return _describe_grid(encoding, step, name)
    if isinstance(step, Formula):
        place = (step.first_input, step.n_inputs, step.column, step.width)
        values = (step.count, float(step.scale), float(step.offset))
        formula = braced(f"FormulaKind::{step.kind}", *place, *values)
        types, functions = {"Map": map_name(encoding, step.map)}, {"Formula formula()": formula}
        return struct(name, types, functions, kind=kind, is_one_to_one=is_one_to_one(step))
    if isinstance(step, Fill):
        return struct(
            name, kind=kind, column=step.column, width=step.width, value=float(step.value)
        )
    runs = operand_features(encoding, step)
    lists = {"operand": step.operands, "operand_feature": [run.start for run in runs] or [0]}
    tables = (table("int", f"{key}s_of_{name}", map(str, lists[key])) for key in lists)
    return "".join(tables) + struct(
        name,
        None,
        {f"int {key}(int i)": f"{key}s_of_{name}[i]" for key in lists},
        kind=kind,
        product=step.product,
        column=step.column,
        width=step.width,
        n_operands=len(step.operands),
        n_gathered=len(runs[0]) if runs else 0,
    )


def _describe_grid(encoding: Encoding, grid: Grid, name: str) -> str:
    index = encoding.grids.index(grid)
    n_scales = 1 if all(len(set(level.scales)) == 1 for level in grid.levels) else grid.n_inputs
    rows = (_level_row(level, n_scales) for level in grid.levels)
    return table(f"GridLevel<{n_scales}>", f"levels_of_{name}", rows) + struct(
        name,
        {"Level": f"GridLevel<{n_scales}>", "Map": map_name(encoding, grid.map)},
        {"const Level& level(int l)": f"levels_of_{name}[l]"},
        kind="StepKind::Grid",
        first_input=grid.first_input,
        n_inputs=grid.n_inputs,
        column=grid.column,
        n_features=grid.n_features,
        n_levels=len(grid.levels),
        interpolation=f"Interpolation::{grid.interpolation}",
        hash=f"Hash::{grid.hash}",
        stochastic=grid.stochastic,
        clamp=grid.clamp,
        align_corners=grid.align_corners,
        feature_column=feature_columns(encoding)[index],
        slope_column=slope_columns(encoding)[index],
    )


def _level_row(level: Level, n_scales: int) -> str:
    inverse = (2**32 - 1) // level.size
    scales, strides = braced(*level.scales[:n_scales]), braced(*level.strides)
    return braced(scales, level.size, inverse, level.offset, level.hashed, strides)


def has_only_grids(layout: Layout) -> bool:
    """Whether one thread can make a row's input gradient from the gathered slopes alone."""
    encoding = layout.encoding
    is_narrow = layout.n_input_dims <= MOST_INPUTS_IN_REGISTERS
    only_grids = all(isinstance(step, Grid | Fill) for step in encoding.steps)
    return bool(encoding.grids) and only_grids and is_narrow


def plan_assemble(builder: Builder, gathered: Arguments, end: Endpoint, evaluates: bool) -> None:
    """Without `evaluates`, it only takes `dy` through the head."""
    node = end.outputs[0].source.layer if end.outputs else ENCODING
    width = padded_width(builder.layout, node)
    is_curved = builder.job.is_curved
    may_copy = evaluates and (width > MOST_TRANSPOSED or is_curved)
    copies = {
        "copies_features": may_copy and features_are_encoding(builder.layout.encoding),
        "copies_inputs": may_copy and is_bare(builder.layout) and not is_curved,
    }
    evaluates &= not any(copies.values())
    # The caller's wide rows arrive faster in long pieces, and many short blocks end together.
    only_moves_rows = not (evaluates or copies["copies_features"] or is_curved)
    sizes = {"width": width, "most_columns": 128 if only_moves_rows else 64}
    most = MOST_MOVING_BLOCKS if only_moves_rows else MOST_RESIDENT
    _run_steps(builder, "Assemble", gathered, evaluates, {}, end, most, **sizes, **copies)


def plan_pullback(
    builder: Builder, gathered: Arguments, gradients: list[Argument], *, jacobian: bool = False
) -> None:
    """With `jacobian`, DX is `[n, outputs, inputs]`, and one output's part of it is written."""
    layout = builder.layout
    dx_width = layout.n_input_dims * (layout.n_output_dims if jacobian else 1)
    arguments = gradient_arguments(gradients)
    arguments["dx.data"] = rows_of(Binding.DX, dx_width, builder.spec.input_dtype)
    if jacobian:
        arguments["output"] = OUTPUT
    if has_only_grids(layout):
        arguments = gathered | arguments
        plan_by_row(builder, "encoding/slopes", "GridPullback", arguments, dx_width=dx_width)
        return
    readers = layout.encoding.readers
    read = sorted(i for step in readers for i in inputs_reached(step))
    is_partitioned = read == list(range(layout.n_input_dims)) and all(map(is_one_to_one, readers))
    constants: dict[str, Constant] = {
        "wants_dx": builder.job.dx,
        "dx_width": dx_width,
        "inputs_are_partitioned": is_partitioned,
    }
    evaluates = layout.encoding.has_products and not reduces_in_place(layout.encoding)
    _run_steps(
        builder, "Pullback", gathered, evaluates, arguments, None, MOST_RESIDENT, **constants
    )


def plan_by_row(
    builder: Builder, header: str, template: str, arguments: Arguments, **constants: Constant
) -> None:
    """A kernel on the grids' slopes, with a thread for each row."""
    grids = builder.layout.encoding.grids
    if not all(is_affine(grid.map) for grid in grids):
        arguments = arguments | _point_arguments(builder)
    encoding = describe_encoding(builder, grids)
    config = struct("Config", {"Encoding": "EncodingConfig"}, threads=ROW_THREADS, **constants)
    builder.launches.append(
        make_launch(
            header,
            template,
            f"{encoding}\n{config}",
            BATCH | arguments,
            threads=ROW_THREADS,
            blocks=Blocks(per_group=1, group_rows=ROW_THREADS),
            shared_bytes=128,
            blocks_per_multiprocessor=SLOPES_RESIDENT,
        )
    )


def gradient_arguments(gradients: list[Argument]) -> Arguments:
    """For a kernel's `JetArray gradients`."""
    members = ["values", *(f"tangents[{k}]" for k in range(len(gradients) - 1))]
    return {f"gradients.{m}.data": array for m, array in zip(members, gradients, strict=False)}


def _run_steps(
    builder: Builder,
    template: str,
    gathered: Arguments,
    evaluates: bool,
    arguments: Arguments,
    end: Endpoint | None,
    most_blocks: int,
    **constants: Constant,
) -> None:
    encoding, limits = builder.layout.encoding, builder.limits
    block_floats = ROW_THREADS // 32 * builder.job.parts * held_columns(encoding) * 17 * evaluates
    spills = 4 * block_floats > limits.shared_bytes
    shared_bytes = max(128, 0 if spills else 4 * block_floats)
    resident = 1 if spills else min(most_blocks, limits.shared_bytes // shared_bytes)
    blocks = Blocks(per_group=1, group_rows=ROWS_PER_BLOCK, most=resident * builder.multiprocessors)

    arguments = BATCH | prefixed("encoder", input_arguments(builder) | gathered) | arguments
    if spills:
        arguments["spill"] = builder.scratch.floats(blocks.most * block_floats)
    definitions = [describe_encoding(builder, encoding.steps)]
    types = {"Encoding": "EncodingConfig"}
    if end:
        definitions.append(end.define("Exit"))
        types["Exit"] = "ExitEndpoint"
        arguments |= end.bind(builder, "exit", blocks, ROW_THREADS)
    constants = {"threads": ROW_THREADS, "spills": spills, "evaluates": evaluates, **constants}
    builder.launches.append(
        make_launch(
            "encoding/assemble",
            template,
            "\n".join([*definitions, struct("Config", types, **constants)]),
            arguments,
            threads=ROW_THREADS,
            blocks=blocks,
            shared_bytes=shared_bytes,
        )
    )
