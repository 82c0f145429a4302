"""The plans of a trainer's calls: the field's gradient, with launches added before and after."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import ngpnet.plan
from ngpnet.jit.declarations import offset_of, static_member
from ngpnet.layout.parts import Layout
from ngpnet.optimizers.placement import Node, Placement
from ngpnet.optimizers.state import Stage, capacity
from ngpnet.plan.builder import ALIGNMENT, Sink, can_feed_optimizer, optimizer_sink
from ngpnet.plan.curvature import laplacian_sweeps
from ngpnet.plan.program import TILE_ROWS, Argument, Binding, Blocks, Launch, Plan, Schedule
from ngpnet.plan.request import DeviceLimits, FieldSpec, Terms
from ngpnet.plan.source import braced, make_launch, struct
from ngpnet.rounding import divide_up, floor_power_of_two, round_up

THREADS = 256
BLOCKS_PER_MULTIPROCESSOR = 3  # with more, Adam runs out of registers
WAVES = 4  # of many fields' blocks, so that the last, which is not full, costs little
TEAM_SHARED_BYTES = 128 + 2 * 16 * 68 * 4  # see `BlockTeam` in kernels/optimizer/update_blocks.cuh
DRAWN_BYTES_LIMIT = 128 * 2**20  # of one chunk


def plan_terms(
    spec: FieldSpec, limits: DeviceLimits, loss: str, terms: Terms, sink: Sink | None = None
) -> Plan:
    """The loss and its gradient."""
    if terms == Terms.LAPLACIAN:
        return ngpnet.plan.plan_laplacian_gradient(spec, limits, loss, sink)
    return ngpnet.plan.plan_objective_gradient(spec, limits, loss, terms, sink)


def plan_step(
    spec: FieldSpec, limits: DeviceLimits, loss: str, optimizer: Stage, terms: Terms = Terms.VALUE
) -> Plan:
    """A whole step. Where it can, the optimizer runs in the kernels that finish the gradient."""
    layout = spec.layout
    placement = Placement(optimizer, layout)
    sweeps = {Terms.ALL: layout.n_output_dims, Terms.LAPLACIAN: laplacian_sweeps(spec)}
    if sweeps.get(terms, 1) == 1 and can_feed_optimizer(layout) and not placement.blockwise:
        found_inf = Argument(Binding.STATE, offset_of("TrainingState", "skips_step"))
        sink = optimizer_sink(placement.cpp_type, optimizer_arguments(layout), found_inf)
        return plan_terms(spec, limits, loss, terms, sink)
    gradient = plan_terms(spec, limits, loss, terms)
    return _followed_by(gradient, _update_launches(layout, limits, optimizer, keeps_seed=False))


def plan_gradient_half(gradient: Plan) -> Plan:
    """`Trainer.gradient`."""
    arguments = {"state": Argument(Binding.STATE)}
    launch = make_launch(
        "optimizer/update",
        "NextBatch",
        struct("Config"),
        arguments,
        threads=32,
        blocks=Blocks(fixed=1),
    )
    return _followed_by(gradient, (launch,))


def plan_apply_half(
    layout: Layout, limits: DeviceLimits, optimizer: Stage, n_fields: int = 1
) -> Plan:
    """`Optimizer.step`, which runs as a batch of no rows."""
    launches = _update_launches(layout, limits, optimizer, n_fields, keeps_seed=True)
    return Plan(Schedule(launches, TILE_ROWS))


def with_drawn_rows(plan: Plan, widths: Mapping[Binding, int]) -> Plan:
    """`plan` on rows drawn from a data set of DATASET_ROWS rows.

    `widths` gives the floats in a row of each per-row array. Each chunk draws its own rows into
    scratch, behind what the plan keeps there, so a batch needs no memory of its own.
    """
    return _map_schedules(plan, lambda schedule: _drawing(schedule, widths))


def _drawing(schedule: Schedule, widths: Mapping[Binding, int]) -> Schedule:
    fixed = round_up(schedule.scratch_fixed, ALIGNMENT)
    per_tile = round_up(schedule.scratch_per_tile, ALIGNMENT)
    affordable_rows = floor_power_of_two(DRAWN_BYTES_LIMIT // (4 * sum(widths.values())))
    batch = {}
    for binding, width in widths.items():
        batch[binding] = Argument(Binding.SCRATCH, fixed, per_tile)
        per_tile += 4 * width * TILE_ROWS

    def redirected(argument: Argument) -> Argument:
        if argument.binding not in batch:
            return argument
        if argument.per_row != 4 * widths[argument.binding]:
            raise AssertionError(f"{argument} does not follow the chunk, so it cannot be drawn")
        return replace(batch[argument.binding], offset=fixed + argument.offset)

    launches = [
        replace(launch, arguments=tuple(map(redirected, launch.arguments)))
        for launch in schedule.launches
    ]
    chunk_rows = min(schedule.chunk_rows, max(affordable_rows, TILE_ROWS))
    return Schedule((_draw_launch(widths, batch), *launches), chunk_rows, fixed, per_tile)


def _draw_launch(widths: Mapping[Binding, int], batch: Mapping[Binding, Argument]) -> Launch:
    arguments = {
        "state": Argument(Binding.STATE),
        "dataset_rows": Argument(Binding.DATASET_ROWS),
        "first_row": Argument(Binding.FIRST_ROW),
        "rows": Argument(Binding.ROWS),
    }
    for i, binding in enumerate(widths):
        arguments |= {f"dataset[{i}]": Argument(binding), f"batch[{i}]": batch[binding]}
    config = struct(
        "Config",
        threads=THREADS,
        n_arrays=len(widths),
        widths=f"Vector<int, {len(widths)}>{braced(braced(*widths.values()))}",
    )
    blocks = Blocks(per_group=1, group_rows=THREADS)
    return make_launch(
        "draw", "Draw", config, arguments, threads=THREADS, blocks=blocks, shared_bytes=8 * THREADS
    )


def optimizer_arguments(layout: Layout) -> dict[str, Argument]:
    """For a kernel that has a member `OptimizerBuffers optimizer`."""
    return {
        "optimizer.state": Argument(Binding.STATE),
        "optimizer.params": Argument(Binding.PARAMS),
        "optimizer.inference": Argument(Binding.INFERENCE_PARAMS),
        "optimizer.arrays": Argument(Binding.OPTIMIZER),
        "optimizer.capacity": Argument(Binding.ZERO, capacity(layout.n_params)),
        "optimizer.n_network_params": Argument(Binding.ZERO, layout.n_network_params),
    }


def _update_launches(
    layout: Layout, limits: DeviceLimits, optimizer: Stage, n_fields: int = 1, *, keeps_seed: bool
) -> tuple[Launch, ...]:
    """Sizes are arguments, so all models share these kernels."""
    placement = Placement(optimizer, layout, n_fields)
    padded = capacity(layout.n_params)
    resident = limits.multiprocessors * BLOCKS_PER_MULTIPROCESSOR
    most_blocks = min(resident, divide_up(WAVES * resident, n_fields))
    gradient = {
        "dparams": Argument(Binding.DPARAMS),
        "n_params": Argument(Binding.ZERO, layout.n_params),
    }

    def launch(template: str, config: str, arguments: dict[str, Argument], shared: int) -> Launch:
        return make_launch(
            "optimizer/update",
            template,
            config,
            gradient | arguments,
            threads=THREADS,
            blocks=Blocks(fixed=min(most_blocks, padded // (4 * THREADS) + 1)),
            shared_bytes=shared,
            blocks_per_multiprocessor=BLOCKS_PER_MULTIPROCESSOR,
        )

    def update(traversal: str) -> Launch:
        config = struct(
            "Config",
            {"Root": placement.cpp_type},
            threads=THREADS,
            traversal=traversal,
            has_dense_average=placement.spare_offset is not None,
        )
        arguments = optimizer_arguments(layout)
        arguments["keeps_seed"] = Argument(Binding.ZERO, int(keeps_seed))
        if placement.spare_offset is not None:
            arguments["spare"] = Argument(Binding.OPTIMIZER, placement.spare_offset)
        return launch("Update", config, arguments, 16 * THREADS)

    arguments = {"state": Argument(Binding.STATE), "learning_rate": Argument(Binding.LEARNING_RATE)}
    screen = launch("ScreenGradient", struct("Config", threads=THREADS), arguments, 0)
    if not placement.blockwise:
        return screen, update("Traversal::Whole")
    phases = [phase for node in placement.blockwise for phase in _blockwise_launches(node)]
    return screen, update("Traversal::Down"), *phases, update("Traversal::Up")


def _blockwise_launches(node: Node) -> list[Launch]:
    """The phases are one kernel, so that it is compiled once."""
    config = struct("Config", {"Method": node.stage.kind}, threads=THREADS)
    slab = "4 * BlockTeam::slab_depth * BlockTeam::pitch"
    config += f"\nstatic_assert(128 + 2 * {slab} == {TEAM_SHARED_BYTES});"
    arguments = {
        "state": Argument(Binding.STATE),
        "params": Argument(Binding.PARAMS),
        "arrays": Argument(Binding.OPTIMIZER),
        "settings_offset": Argument(Binding.ZERO, node.settings_offset),
    }
    return [
        make_launch(
            "optimizer/update_blocks",
            "UpdateBlocks",
            config,
            arguments | {"phase": Argument(Binding.ZERO, phase)},
            threads=THREADS,
            blocks=Blocks(fixed=node.n_teams),
            shared_bytes=TEAM_SHARED_BYTES,
        )
        for phase in range(static_member(node.stage.kind, "n_phases"))
    ]


def _followed_by(plan: Plan, launches: tuple[Launch, ...]) -> Plan:
    ending = tuple(replace(launch, last_chunk_only=True) for launch in launches)
    return _map_schedules(plan, lambda s: replace(s, launches=s.launches + ending))


def _map_schedules(plan: Plan, change: Callable[[Schedule], Schedule]) -> Plan:
    return replace(plan, large=change(plan.large), small=plan.small and change(plan.small))
