"""Puts the kernels of a pass in order: features, encoding, network, and back.

The Jacobian, and losses on it, gather once and then sweep the network once for each output.
"""

from collections.abc import Callable
from dataclasses import replace

from ngpnet.config.graphs import ENCODING
from ngpnet.plan.builder import (
    CROWDED_MULTIPROCESSORS,
    OUTPUT,
    Arguments,
    Builder,
    Job,
    Sink,
    feature_columns,
    gradient_sink,
    rows_of,
)
from ngpnet.plan.encoding import (
    TABLES,
    describe_encoding,
    gradient_arguments,
    has_only_grids,
    input_arguments,
    plan_assemble,
    plan_by_row,
    plan_pullback,
)
from ngpnet.plan.features import is_lone_grid
from ngpnet.plan.gathers import plan_features, prefers_inline_gather
from ngpnet.plan.joins import plan_join
from ngpnet.plan.layers import (
    encoding_boundary,
    encoding_gradients,
    head,
    needs_result,
)
from ngpnet.plan.network import group_layers, plan_network
from ngpnet.plan.objective import objective_arguments, plan_sum_of_shares, reserve_shares
from ngpnet.plan.program import TILE_ROWS, Argument, Binding, Plan, Schedule
from ngpnet.plan.request import TERM_NAMES, DeviceLimits, FieldSpec, Pass, Terms
from ngpnet.plan.saved import job_reads_input, saves_layers
from ngpnet.plan.segments import InlineEncoding
from ngpnet.plan.table_gradients import plan_table_gradient
from ngpnet.plan.wiring import Run, lone_identity, outputs_of

# Up to this many tiles for each multiprocessor, launches cost more than the work in them.
SMALL_TILES = 2

_FIRST_ORDER = Job(result=Binding.Y, upstream="One", dx=True)


def plan_pass(spec: FieldSpec, limits: DeviceLimits, request: Pass) -> Plan:
    result = Binding.Y if request.name == "forward" else Binding.DDY if request.ddy else None
    job = Job(
        result=result,
        upstream="Given" if request.dx or request.dparams else "None",
        ddx=request.ddx,
        ddparams=request.ddparams,
        dx=request.dx,
        dparams=request.dparams,
        saved=request.saved,
        saved_slopes=request.slopes,
        curved_tangents=2 if request.name == "triple_backward" else 0,
    )
    return _with_crowded(plan_job(spec, limits, job, plan_whole_pass), spec, limits, job)


def _with_crowded(plan: Plan, spec: FieldSpec, limits: DeviceLimits, job: Job) -> Plan:
    """Adds a schedule for small batches of so many fields that each has only part of the card."""
    crowd = limits.multiprocessors // CROWDED_MULTIPROCESSORS
    if crowd < 2:
        return plan
    builder = Builder(spec, limits, job, is_small=False, is_crowded=True)
    plan_whole_pass(builder)
    small = plan.small or plan.large
    return Plan(plan.large, small, _small_rows(limits), builder.schedule(), crowd)


def _small_rows(limits: DeviceLimits) -> int:
    return SMALL_TILES * TILE_ROWS * limits.multiprocessors


def plan_gradient(
    spec: FieldSpec,
    limits: DeviceLimits,
    loss: str,
    sink: Sink | None = None,
    *,
    weighs: bool = False,
) -> Plan:
    """The mean loss against TARGET, into LOSS, and its gradient, by default into DPARAMS."""
    job = Job(upstream="Loss", loss=loss, weighs=weighs, dparams=True, sink=sink or gradient_sink())

    def fill(builder: Builder) -> None:
        if not needs_result(builder):
            return plan_whole_pass(builder)
        plan_whole_pass(builder, plan_sweeps(builder.doing(Job(result=Binding.Y)), []))
        builder.keep_in_scratch({Binding.Y: spec.layout.n_output_dims})

    return plan_job(spec, limits, job, fill)


def plan_job(
    spec: FieldSpec, limits: DeviceLimits, job: Job, fill: Callable[[Builder], None]
) -> Plan:
    """Has `fill` plan the launches of each batch regime."""

    def schedule(is_small: bool) -> Schedule:
        builder = Builder(spec, limits, job, is_small)
        fill(builder)
        return builder.schedule()

    large, small = schedule(is_small=False), schedule(is_small=True)
    if small == large:
        return Plan(large)
    return Plan(large, small, _small_rows(limits))


def plan_whole_pass(builder: Builder, gathered: Arguments | None = None) -> None:
    """`gathered` is as for `plan_sweeps`."""
    job, encoding = builder.job, builder.layout.encoding
    scatters = job.dparams and bool(encoding.grids)
    pulls_back = job.dx and not lone_identity(builder.layout)
    gradients = encoding_gradients(builder) if pulls_back or scatters else []
    gathered = plan_sweeps(builder, gradients, gathered)

    if pulls_back or (scatters and encoding.reductions):
        plan_pullback(builder, gathered, gradients)
    if job.dparams:
        ends_binned = False
        for grid in encoding.grids:
            ends_binned = plan_table_gradient(builder, grid, gradients)
        plan_join(builder, beside_previous=ends_binned)


def plan_sweeps(
    builder: Builder, gradients: list[Argument], gathered: Arguments | None = None
) -> Arguments:
    """From the input to the head, and back to the encoding's `gradients`.

    Returns the grids' features, which it gathers unless they are given.
    """
    plan = _with_network if builder.layout.layers else _without_network
    return plan(builder, gradients, gathered or {})


def _without_network(builder: Builder, gradients: list[Argument], gathered: Arguments) -> Arguments:
    job, encoding = builder.job, builder.layout.encoding
    evaluates = job.result is not None or job.upstream == "Loss"
    if encoding.grids and not gathered and (evaluates or job.dx or encoding.has_products):
        gathered = plan_features(builder, slopes=job.dx)
    plan_assemble(builder, gathered, head(builder, ENCODING, gradients), evaluates)
    return gathered


def _with_network(builder: Builder, gradients: list[Argument], gathered: Arguments) -> Arguments:
    job, encoding = builder.job, builder.layout.encoding
    can_inline = job.parts == 1 and not encoding.reductions
    is_output = bool(outputs_of(builder.layout, ENCODING))
    gathers_inline = can_inline and not (gathered or is_output) and prefers_inline_gather(builder)
    may_encode = can_inline and (gathers_inline or not is_lone_grid(encoding))
    groups = group_layers(builder, may_encode=may_encode)
    first = groups[0]
    gathers_inline &= first.mode.encodes
    if encoding.grids and not (gathered or gathers_inline):
        gathered = plan_features(builder, slopes=job.dx)
    if is_output:
        plan_assemble(builder, gathered, head(builder, ENCODING, gradients), evaluates=True)

    readers = [group for group in groups if ENCODING in Run(builder.layout, group.layers).inputs]
    inline = None
    if first.mode.encodes:
        is_read_again = not first.shape and (job.dparams or saves_layers(builder))
        source = encoding_boundary(
            builder, gradients, holds_values=is_read_again or len(readers) > 1
        )
        inline = InlineEncoding(
            describe_encoding(builder, encoding.steps, gathers=gathers_inline),
            input_arguments(builder) | TABLES | gathered,
        )
    elif is_lone_grid(encoding) and (job.parts == 1 or all(group.shape for group in readers)):
        source = encoding_boundary(builder, gradients, features=gathered)
    else:
        source = encoding_boundary(builder, gradients)
        if not (source.is_complete or job_reads_input(builder)):
            plan_assemble(builder, gathered, source, evaluates=True)
    plan_network(builder, groups, source, inline)
    return gathered


def plan_jacobian(spec: FieldSpec, limits: DeviceLimits) -> Plan:
    """The values, into Y, and their derivatives by the input, into DX: `[n, outputs, inputs]`."""

    def fill(builder: Builder) -> None:
        gathered, gradients = _gather(builder), encoding_gradients(builder)
        first_launch = len(builder.launches)
        plan_sweeps(builder, gradients, gathered)
        plan_pullback(builder, gathered, gradients, jacobian=True)
        builder.repeat_for_each_output(first_launch)

    return plan_job(spec, limits, _FIRST_ORDER, fill)


def plan_objective_gradient(
    spec: FieldSpec, limits: DeviceLimits, loss: str, terms: Terms, sink: Sink | None = None
) -> Plan:
    """The terms of math/objective.cuh, into LOSS, and their gradient, by default into DPARAMS.

    With all terms each output adds to the gradient of those before it, so several take no `sink`.
    """
    if terms != Terms.ALL:
        return plan_gradient(spec, limits, loss, sink, weighs=terms == Terms.WEIGHTED_VALUE)
    n_inputs, n_outputs = spec.layout.n_input_dims, spec.layout.n_output_dims
    if sink is None:
        sink = gradient_sink()
        sink = replace(sink, arguments={**sink.arguments, "accumulate": OUTPUT})
    dual = Job(upstream="One", ddx=True, dparams=True, sink=sink)

    def fill(builder: Builder) -> None:
        gathered, gradients = _gather(builder), encoding_gradients(builder)
        first_launch = len(builder.launches)
        plan_sweeps(builder, gradients, gathered)
        if not has_only_grids(builder.layout):
            plan_pullback(builder, gathered, gradients)
        if gathered:
            tangents = builder.scratch.array("float32", feature_columns(spec.layout.encoding)[-1])
            gathered = gathered | {"gathered.features.tangents[0].data": tangents}
        _plan_terms(builder, loss, gathered | gradient_arguments(gradients))
        plan_whole_pass(builder.doing(dual), gathered)
        builder.keep_in_scratch(
            {Binding.Y: n_outputs, Binding.DY: 1, Binding.DX: n_inputs, Binding.DDX: n_inputs}
        )
        builder.repeat_for_each_output(first_launch)

    return plan_job(spec, limits, _FIRST_ORDER, fill)


def _gather(builder: Builder) -> Arguments:
    return plan_features(builder, slopes=True) if builder.layout.encoding.grids else {}


def _plan_terms(builder: Builder, loss: str, arrays: Arguments) -> None:
    layout = builder.layout
    n_inputs, n_outputs = layout.n_input_dims, layout.n_output_dims
    terms = TERM_NAMES[:3]
    rows = {
        "y.data": rows_of(Binding.Y, n_outputs),
        "dy.data": rows_of(Binding.DY, 1),
        "dx.data": rows_of(Binding.DX, n_inputs),
        "ddx.data": rows_of(Binding.DDX, n_inputs),
    }
    shares = {"output": OUTPUT, "shares": reserve_shares(builder, terms)}
    plan_by_row(
        builder,
        "terms",
        "Terms",
        objective_arguments(layout, terms) | arrays | rows | shares,
        loss=f"Loss::{loss}",
        n_outputs=n_outputs,
        pulls=has_only_grids(layout),
    )
    plan_sum_of_shares(builder, terms, shares)
