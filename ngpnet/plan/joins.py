"""Plans the kernel that adds up the blocks' partial sums."""

from ngpnet.plan.builder import BATCH, Builder, Partials, prefixed
from ngpnet.plan.program import Argument, Binding, Blocks
from ngpnet.plan.source import braced, make_launch, struct, table
from ngpnet.rounding import divide_up, floor_power_of_two

THREADS, BLOCKS_PER_MULTIPROCESSOR = 256, 4
SHARES_PER_LANE = 8
MOST_LANES = 16  # or half that, unless all blocks then run at once


def plan_join(builder: Builder, *, beside_previous: bool) -> None:
    sink = builder.job.sink
    resident = BLOCKS_PER_MULTIPROCESSOR * builder.multiprocessors
    is_one_wave = sum(_blocks(run, MOST_LANES) for run in builder.partials) < resident
    most_lanes = MOST_LANES if is_one_wave else MOST_LANES // 2
    rows, n_blocks = [], 0
    for run in builder.partials:
        lanes = _lanes(run, most_lanes)
        sizes = (run.first_param, run.n_params, run.at, run.stride)
        shape = (run.n_features.bit_length() - 1, run.level, lanes.bit_length() - 1)
        rows.append(braced(n_blocks, *sizes, *shape, _shares(run.shares)))
        n_blocks += _blocks(run, most_lanes)

    arguments = BATCH | prefixed("sink", sink.arguments)
    arguments["active_levels"] = Argument(Binding.ACTIVE_LEVELS)
    arguments["partials"] = Argument(Binding.SCRATCH)
    loss_shares = "Shares{}"
    for i, (losses, warps) in enumerate(builder.losses):
        arguments |= {f"losses[{i}]": losses, "loss": Argument(Binding.LOSS)}
        loss_shares = f"head == {i} ? Shares{_shares(warps)} : {loss_shares}"
    functions = {"Run run(int i)": "runs[i]", "Shares loss_shares(int head)": loss_shares}
    n_blocks += bool(builder.losses)
    if n_blocks == 0:
        return
    config = struct(
        "Config",
        {"Sink": sink.type_name},
        functions,
        threads=THREADS,
        resident_blocks=resident,
        n_runs=len(rows),
        n_heads=len(builder.losses),
    )
    builder.launches.append(
        make_launch(
            "join",
            "Join",
            sink.include + table("Run", "runs", rows or ["{}"]) + config,
            arguments,
            threads=THREADS,
            blocks=Blocks(fixed=n_blocks),
            shared_bytes=128,
            blocks_per_multiprocessor=BLOCKS_PER_MULTIPROCESSOR,
            beside_previous=beside_previous,
            prepares=sink.is_optimizer and builder.limits.may_start_early and not beside_previous,
            one_field=sink.is_optimizer,
        )
    )


def _lanes(run: Partials, most: int) -> int:
    """That split the shares of four parameters."""
    return min(floor_power_of_two(run.shares.most // SHARES_PER_LANE), most)


def _blocks(run: Partials, most_lanes: int) -> int:
    return divide_up(divide_up(run.n_params, 4) * _lanes(run, most_lanes), THREADS)


def _shares(blocks: Blocks) -> str:
    return braced(blocks.most // blocks.per_group, blocks.group_rows, blocks.per_group)
