"""Plans the gradient of large levels, in rounds of two kernels; see records.cuh."""

from dataclasses import dataclass
from itertools import accumulate

from ngpnet.plan.builder import Arguments, constant, prefixed
from ngpnet.plan.program import Blocks, Launch
from ngpnet.plan.scatter_source import EXCHANGE_BYTES, Scatter
from ngpnet.plan.source import Constant, braced, make_launch, table
from ngpnet.rounding import divide_up, floor_power_of_two, round_up

MOST_SLICE_ENTRIES = 2**13  # what a record can address
MOST_SLICES = 2048  # in a region
ROUND_BYTES_PER_ROW = 1536  # of records, between one bin kernel and its sum
TILE_RECORDS, WIDE_TILE_RECORDS = 4096, 2048  # for records of 8 bytes, and of more
ROWS_PER_THREAD = {8: 4, 12: 2, 20: 2}  # by record size: a thread holds its records in registers
BIN_REGISTERS, SUM_REGISTERS = 80, 64
SUM_THREADS = 512


@dataclass(frozen=True)
class Format:
    """The sizes of `Records`."""

    paired: bool
    per_row: int
    record_bytes: int
    capacity: int  # of a tile
    slice_entries: int

    @property
    def tile_rows(self) -> int:
        return self.capacity // self.per_row

    @property
    def constants(self) -> dict[str, Constant]:
        slice_bits = self.slice_entries.bit_length() - 1
        return {"paired": self.paired, "slice_bits": slice_bits, "tile_rows": self.tile_rows}


class Regions:
    """The levels, cut so that none has more than MOST_SLICES slices."""

    def __init__(self, scatter: Scatter, levels: list[int], slice_entries: int) -> None:
        length = MOST_SLICES * slice_entries
        sizes = {i: scatter.grid.levels[i].size for i in levels}
        rows = [
            (i, first, min(length, size - first))
            for i, size in sizes.items()
            for first in range(0, size, length)
        ]
        slices = [divide_up(n_entries, slice_entries) for _, _, n_entries in rows]
        self.count, self.most_slices = len(rows), max(slices)
        self.first_slices = [0, *accumulate(slices)]
        self.are_whole = len(rows) == len(levels)
        self.are_hashed = all(scatter.grid.levels[i].hashed for i in levels)
        self.table = table(
            "Region", "regions", (braced(*row, self.first_slices[i]) for i, row in enumerate(rows))
        )
        self.accessor = {"Region region(int i)": "regions[i]"}


def binned_sums(scatter: Scatter, levels: list[int], *, shares_card: bool = False) -> list[Launch]:
    """With `shares_card`, the first sum runs beside a launch that the caller puts before it."""
    builder, form = scatter.builder, _format(scatter)
    regions = Regions(scatter, levels, form.slice_entries)
    most_per_round = max(ROUND_BYTES_PER_ROW // (form.per_row * form.record_bytes), 1)
    per_round = divide_up(regions.count, divide_up(regions.count, most_per_round))
    tile_bytes = {
        "records": form.capacity * form.record_bytes,
        "spans": 4 * (regions.most_slices + 1),
        "bounds": 8,
    }
    arrays = {
        name: builder.scratch.per_group(per_round * size, form.tile_rows)
        for name, size in tile_bytes.items()
    }
    launches = []
    for first in range(0, regions.count, per_round):
        end = min(first + per_round, regions.count)
        records = arrays | {"first_region": constant(first)}
        tiles = Blocks(per_group=end - first, group_rows=form.tile_rows)
        slices = Blocks(fixed=regions.first_slices[end] - regions.first_slices[first])
        launches += [
            _bin(scatter, form, regions, records, tiles),
            _sum(scatter, form, regions, records, slices, shares_card and first == 0),
        ]
    return launches


def _format(scatter: Scatter) -> Format:
    grid, budget = scatter.grid, scatter.builder.limits.shared_bytes // 2
    keeps_neighbours = grid.hash == "CoherentPrime" or not any(v.hashed for v in grid.levels)
    paired = keeps_neighbours and grid.interpolation != "Nearest"
    per_row = 1 if grid.interpolation == "Nearest" else 2**grid.n_inputs // (2 if paired else 1)
    splits = paired and scatter.builder.job.parts == 1 and not scatter.floating
    n_values = grid.n_features * (2 if paired and not splits else 1)
    record_bytes = 4 + (4 * n_values if scatter.floating else round_up(2 * n_values, 4))
    most_records = min(TILE_RECORDS if record_bytes == 8 else WIDE_TILE_RECORDS, 1024 * per_row)
    capacity = min(most_records, floor_power_of_two(budget // record_bytes))
    slice_entries = floor_power_of_two(budget // (grid.n_features * scatter.slot_bytes))
    return Format(paired, per_row, record_bytes, capacity, min(slice_entries, MOST_SLICE_ENTRIES))


def _bin(
    scatter: Scatter, form: Format, regions: Regions, records: Arguments, blocks: Blocks
) -> Launch:
    rows_per_thread = 1 if form.per_row > 4 else ROWS_PER_THREAD.get(form.record_bytes, 1)
    threads = form.capacity // (min(form.per_row, 4) * rows_per_thread)
    bins_per_lane = divide_up(regions.most_slices + 1 + 32, 32) | 1
    shared_bytes = form.capacity * form.record_bytes + 32 * 4 * (bins_per_lane + 2)
    config = scatter.config(
        {},
        regions.accessor,
        **form.constants,
        threads=threads,
        rows_per_thread=rows_per_thread,
        most_slices=regions.most_slices,
        levels_are_hashed=regions.are_hashed,
        regions_are_whole=regions.are_whole,
    )
    return make_launch(
        "table_gradient/bin",
        "Bin",
        regions.table + config,
        scatter.arguments | prefixed("out", records),
        threads=threads,
        blocks=blocks,
        shared_bytes=shared_bytes,
        blocks_per_multiprocessor=_resident(scatter, threads * BIN_REGISTERS, shared_bytes),
    )


def _sum(
    scatter: Scatter,
    form: Format,
    regions: Regions,
    records: Arguments,
    blocks: Blocks,
    beside_previous: bool,
) -> Launch:
    sink = scatter.builder.job.sink
    n_slots = scatter.grid.n_features * (form.slice_entries + 4)
    shared_bytes = EXCHANGE_BYTES + n_slots * scatter.slot_bytes
    usual_span = form.capacity // regions.most_slices
    config = scatter.config(
        {"Sink": sink.type_name},
        regions.accessor,
        **form.constants,
        threads=SUM_THREADS,
        n_regions=regions.count,
        lanes_per_span=min(max(floor_power_of_two(usual_span // 4), 2), 32),
        records_in_flight=5 if form.record_bytes <= 12 else 2,
    )
    return make_launch(
        "table_gradient/sum_binned",
        "SumBinned",
        regions.table + config,
        scatter.arguments | prefixed("in", records) | prefixed("sink", sink.arguments),
        threads=SUM_THREADS,
        blocks=blocks,
        shared_bytes=shared_bytes,
        needs_cache=True,
        beside_previous=beside_previous,
        blocks_per_multiprocessor=_resident(scatter, SUM_THREADS * SUM_REGISTERS, shared_bytes),
    )


def _resident(scatter: Scatter, registers: int, shared_bytes: int) -> int:
    """How many blocks a multiprocessor should hold, which caps their registers."""
    by_memory = scatter.builder.limits.shared_bytes // (shared_bytes + 1024)
    return max(min(65536 // registers, by_memory), 1)
