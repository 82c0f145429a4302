"""The Hessian, and losses on the Laplacian: sweeps on curved numbers that move along axes.

A sweep is planned once, and repeated for each set of axes. kernels/curvature.cuh has the planes.
"""

from dataclasses import replace
from itertools import combinations_with_replacement

from ngpnet.config.graphs import ENCODING
from ngpnet.config.limits import MAX_HESSIAN_INPUTS
from ngpnet.plan.builder import (
    AXES,
    BATCH,
    RESULT_PARTS,
    UPSTREAM_PARTS,
    Arguments,
    Builder,
    Job,
    Sink,
    constant,
    gradient_sink,
    rows_of,
)
from ngpnet.plan.encoding import ROW_THREADS
from ngpnet.plan.objective import objective_arguments, plan_sum_of_shares, reserve_shares
from ngpnet.plan.passes import plan_job, plan_sweeps, plan_whole_pass
from ngpnet.plan.program import Argument, Binding, Blocks, Plan
from ngpnet.plan.request import TERM_NAMES, DeviceLimits, FieldSpec
from ngpnet.plan.source import Constant, make_launch, struct
from ngpnet.plan.wiring import outputs_of
from ngpnet.rounding import divide_up

AXES_PER_SWEEP = len(AXES)


def laplacian_sweeps(spec: FieldSpec) -> int:
    return divide_up(spec.layout.n_input_dims, AXES_PER_SWEEP)


def plan_hessian(spec: FieldSpec, limits: DeviceLimits) -> Plan:
    """As `plan_jacobian`, and the second derivatives into HESSIAN."""
    n_inputs, n_outputs = spec.layout.n_input_dims, spec.layout.n_output_dims
    if n_inputs > MAX_HESSIAN_INPUTS:
        raise ValueError(
            f"the model has {n_inputs} inputs, but hessian takes at most {MAX_HESSIAN_INPUTS} on a "
            "GPU; triple_backward and double_backward give its products with vectors"
        )
    job = Job(result=Binding.Y, curved_tangents=2, planes=4)

    def fill(builder: Builder) -> None:
        results = builder.scratch.array("float32", job.planes * n_outputs)
        plan_sweeps(builder, [])
        arguments = {
            "i": AXES[0],
            "j": AXES[1],
            "results.data": results,
            "y": rows_of(Binding.Y, n_outputs),
            "first": rows_of(Binding.DX, n_outputs * n_inputs),
            "second": rows_of(Binding.HESSIAN, n_outputs * n_inputs**2),
        }
        _launch(builder, "StoreHessian", arguments, threads_per_row=n_outputs)
        planes = {RESULT_PARTS[p]: _plane(builder, results, p) for p in range(job.parts)}
        pairs = combinations_with_replacement(range(n_inputs), 2)
        builder.repeat_with(
            0, [planes | {AXES[0]: constant(i), AXES[1]: constant(j)} for i, j in pairs]
        )

    return plan_job(spec, limits, job, fill)


def plan_laplacian_gradient(
    spec: FieldSpec, limits: DeviceLimits, loss: str, sink: Sink | None = None
) -> Plan:
    """As `plan_objective_gradient`. Each sweep adds to the gradient, so several take no `sink`."""
    layout, n_sweeps = spec.layout, laplacian_sweeps(spec)
    curved = Job(curved_tangents=AXES_PER_SWEEP, planes=1 + 4 * n_sweeps)
    job = replace(curved, upstream="Given", dparams=True, sink=sink or gradient_sink())

    def fill(builder: Builder) -> None:
        width = job.planes * layout.n_output_dims
        results, seeds = (builder.scratch.array("float32", width) for _ in range(2))
        sweeps = [_sweep_arguments(builder, sweep, results, seeds) for sweep in range(n_sweeps)]

        def plan_terms() -> None:
            shares = {"shares": reserve_shares(builder, TERM_NAMES)}
            arguments = objective_arguments(layout, TERM_NAMES) | shares
            arguments |= {"results.data": results, "seeds.data": seeds}
            _launch(builder, "LaplacianTerms", arguments, loss=f"Loss::{loss}")
            plan_sum_of_shares(builder, TERM_NAMES, shares)

        # A lone sweep can go back through the boundaries that it has just filled.
        if n_sweeps == 1 and layout.layers and not outputs_of(layout, ENCODING):
            first_launch, reversing = 0, builder.doing(replace(job, turn=plan_terms))
        else:
            plan_sweeps(builder.doing(replace(curved, result=Binding.Y)), [])
            builder.repeat_with(0, sweeps)
            plan_terms()
            first_launch, reversing = len(builder.launches), builder
        plan_whole_pass(reversing)
        builder.repeat_with(first_launch, sweeps)

    return plan_job(spec, limits, job, fill)


def _sweep_arguments(
    builder: Builder, sweep: int, results: Argument, seeds: Argument
) -> dict[Argument, Argument]:
    values, *slopes, bend = 0, *range(1 + 4 * sweep, 5 + 4 * sweep)
    arguments = {axis: constant(AXES_PER_SWEEP * sweep + k) for k, axis in enumerate(AXES)}
    for part, plane in zip(RESULT_PARTS, (values, *slopes, bend), strict=True):
        arguments[part] = _plane(builder, results, plane)
    for part, plane in zip(UPSTREAM_PARTS, (bend, *slopes, values), strict=True):
        arguments[part] = _plane(builder, seeds, plane)
    if sweep > 0:  # the values' term is in the gradient already
        arguments |= {UPSTREAM_PARTS[-1]: constant(0), Argument(Binding.ACCUMULATE): constant(1)}
    return arguments


def _plane(builder: Builder, array: Argument, index: int) -> Argument:
    return replace(array, offset=array.offset + 4 * index * builder.layout.n_output_dims)


def _launch(
    builder: Builder,
    template: str,
    arguments: Arguments,
    threads_per_row: int = 1,
    **more: Constant,
) -> None:
    sizes = {"n_inputs": builder.layout.n_input_dims, "n_outputs": builder.layout.n_output_dims}
    builder.launches.append(
        make_launch(
            "curvature",
            template,
            struct("Config", threads=ROW_THREADS, **sizes, **more),
            BATCH | arguments,
            threads=ROW_THREADS,
            blocks=Blocks(per_group=threads_per_row, group_rows=ROW_THREADS),
            shared_bytes=128,
        )
    )
