"""Plans how the grids' tables are read: inline, through L2, or from shared memory."""

from typing import Any

from ngpnet.layout.parts import Grid, Level
from ngpnet.plan.builder import (
    BATCH,
    Arguments,
    Builder,
    constant,
    feature_columns,
    prefixed,
    tile_bytes,
)
from ngpnet.plan.encoding import TABLES, describe_encoding, input_arguments, step_name
from ngpnet.plan.features import slope_columns
from ngpnet.plan.program import Blocks, Launch
from ngpnet.plan.saved import grid_slopes, kept_array
from ngpnet.plan.source import TYPE_BYTES, Constant, make_launch, struct
from ngpnet.rounding import divide_up, round_up

GATHER_THREADS = 256
MOST_LEVELS_PER_BLOCK = 4
LANE_FEATURES = 8  # a wider entry is shared out among lanes
STAGED_THREADS = 1024
STAGED_ROWS = 8192  # the fewest that repay a block for copying a table
LEAST_STAGED_LEVELS = 2  # that repay a launch of their own
BANK_ROW_BYTES = 128
INLINE_CORNERS = 256  # the most reads per row that are compiled into a segment


def prefers_inline_gather(builder: Builder) -> bool:
    """Whether a segment that encodes should also read the tables itself.

    That saves a launch and hides the layers behind the reads. But it reads all levels at once, so
    their tables must fit L2 together, and the reverse sweep leaves it too few warps.
    """
    grids, job = builder.layout.encoding.grids, builder.job
    if not grids:  # so that its batch regimes share their kernels
        return False
    if job.saved or job.dx or sum(len(g.levels) << g.n_inputs for g in grids) > INLINE_CORNERS:
        return False
    if any(grid.n_features > LANE_FEATURES for grid in grids):
        return False
    if builder.is_small:
        return True
    n_params = builder.layout.n_params - builder.layout.n_network_params
    fits_cache = n_params * TYPE_BYTES[builder.spec.param_dtype] <= builder.limits.l2_bytes / 2
    is_all_staged = all(_count_staged(builder, grid) == len(grid.levels) for grid in grids)
    return fits_cache and not job.reverses and not is_all_staged


def plan_features(builder: Builder, *, slopes: bool) -> Arguments:
    """Makes the grids' features available. Returns the arguments of the kernels' `Gathered`."""
    encoding, job, scratch = builder.layout.encoding, builder.job, builder.scratch
    slopes |= job.saved_slopes
    values_suffice = not slopes and job.parts == 1
    is_saved = job.saved and (values_suffice or job.saved_slopes)

    def tangents(member: str, width: int) -> Arguments:
        names = (f"gathered.{member}.tangents[{k}].data" for k in range(job.parts - 1))
        return {name: scratch.array("float32", width) for name in names}

    width = feature_columns(encoding)[-1]
    size = tile_bytes(builder.precision, width)
    values = kept_array(builder, "features", "values", size, is_saved)
    gathered = prefixed("gathered.features", values) | tangents("features", width)
    if slopes:
        gathered["gathered.slopes.values.data"] = grid_slopes(builder)
        gathered |= tangents("slopes", slope_columns(encoding)[-1])
    if not (is_saved and job.reverses):
        for grid in encoding.grids:
            n_staged = _count_staged(builder, grid) if values_suffice else 0
            if n_staged > 0:
                builder.launches.append(_staged(builder, grid, n_staged, gathered))
            if n_staged < len(grid.levels):
                builder.launches.append(_cached(builder, grid, n_staged, gathered, slopes))
    return gathered


def _staged_bytes(builder: Builder, grid: Grid, level: Level) -> int:
    return level.size * grid.n_features * builder.type_bytes


def _count_within(builder: Builder, grid: Grid, room: int) -> int:
    """How many of the first levels take at most `room` bytes each."""
    sizes = [_staged_bytes(builder, grid, level) for level in grid.levels]
    return next((i for i, size in enumerate(sizes) if size > room), len(sizes))


def _count_staged(builder: Builder, grid: Grid) -> int:
    """How many of the first levels to read from shared memory.

    The rate of L2's requests bounds the other levels, and not the multiprocessors. So where two
    launches can share the card, a few of those take the small levels meanwhile.
    """
    if builder.is_small or grid.n_features > LANE_FEATURES:  # wide entries would queue for banks
        return 0
    # An entry is halved at most, since each piece works out the same corners.
    count = _count_within(builder, grid, min(grid.n_features, 2) * builder.limits.shared_bytes)
    if count == len(grid.levels):
        return count
    repays = count >= LEAST_STAGED_LEVELS and not builder.is_crowded
    return count if builder.may_share_card and repays else 0


def _staged(builder: Builder, grid: Grid, n_levels: int, gathered: Arguments) -> Launch:
    n_whole = _count_within(builder, grid, builder.limits.shared_bytes)
    n_halved, owners = n_levels - n_whole, 2 * n_levels - n_whole
    sizes = [_staged_bytes(builder, grid, level) for level in grid.levels[:n_levels]]
    largest = max(sizes[:n_whole] + [size // 2 for size in sizes[n_whole:]])
    shared_bytes = round_up(largest, BANK_ROW_BYTES)
    resident = builder.side_by_side(shared_bytes)
    shares = max(builder.multiprocessors // (len(grid.levels) + n_halved), 1)
    return _launch(
        builder,
        grid,
        "GatherStaged",
        {"n_whole": n_whole, "n_halved": n_halved},
        gathered,
        threads=STAGED_THREADS // resident,
        blocks=Blocks(per_group=owners, group_rows=STAGED_ROWS, most=shares * owners),
        shared_bytes=shared_bytes,
        blocks_per_multiprocessor=resident,
    )


def _levels_per_block(builder: Builder, grid: Grid) -> int:
    """Several levels share a read of the point, but their tables must stay in L2 together."""
    if grid.n_features > LANE_FEATURES:  # one has work enough for a block
        return 1
    entry_bytes = grid.n_features * TYPE_BYTES[builder.spec.param_dtype]
    level_bytes = max(level.size for level in grid.levels) * entry_bytes
    return min(max(builder.limits.l2_bytes // 2 // level_bytes, 1), MOST_LEVELS_PER_BLOCK)


def _cached(
    builder: Builder, grid: Grid, first_level: int, gathered: Arguments, slopes: bool
) -> Launch:
    lane_features = min(grid.n_features, LANE_FEATURES)
    lanes = max(grid.n_features // lane_features, 2)
    levels_per_block = _levels_per_block(builder, grid)
    n_groups = divide_up(len(grid.levels) - first_level, levels_per_block)
    constants: dict[str, Constant] = {
        "first_level": first_level,
        "levels_per_block": levels_per_block,
        "lanes": lanes,
        "lane_features": lane_features,
        "slopes": slopes,
    }
    return _launch(
        builder,
        grid,
        "Gather",
        constants,
        gathered | {"from_finest": constant(builder.job.sink.is_optimizer)},
        threads=GATHER_THREADS,
        blocks=Blocks(per_group=n_groups, group_rows=GATHER_THREADS // lanes),
        needs_cache=not builder.is_small,
        beside_previous=first_level > 0,
    )


def _launch(
    builder: Builder,
    grid: Grid,
    template: str,
    constants: dict[str, Constant],
    arguments: Arguments,
    *,
    threads: int,
    **options: Any,
) -> Launch:
    types = {"Encoding": "EncodingConfig", "Grid": step_name(builder.layout.encoding, grid)}
    config = struct("Config", types, threads=threads, **constants)
    return make_launch(
        "encoding/gather",
        template,
        f"{describe_encoding(builder, [grid])}\n{config}",
        BATCH | input_arguments(builder) | TABLES | arguments,
        threads=threads,
        **options,
    )
