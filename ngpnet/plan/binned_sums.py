"""Plans the gradient of large levels, in rounds of two kernels; see records.cuh."""

from dataclasses import dataclass
from functools import cached_property

from ngpnet.plan.builder import BATCH, REGISTERS, RESERVED_BYTES, Arguments, constant, prefixed
from ngpnet.plan.program import Argument, Binding, Blocks, Launch
from ngpnet.plan.scatter_source import EXCHANGE_BYTES, VAST_ENTRIES, Scatter
from ngpnet.plan.source import Constant, make_launch, table
from ngpnet.rounding import divide_up, floor_power_of_two, round_up

# A run of entries stays together in a slice. A block should have sums for a whole one.
LONG_RUN_BITS, RUN_BITS, WIDE_RUN_BITS, VAST_RUN_BITS = 10, 9, 8, 7
SPLIT_SLOT_BITS = 15  # of a record that splits float16 values
MOST_SLICE_BITS = 12  # each slice costs every tile two bytes
BAND = 16  # slices whose ends lie together
MOST_TILES = 1024  # in a chunk
ROUND_BYTES_PER_ROW = 1536  # of room for records, between one bin kernel and its sum
TILE_RECORDS, FEW_TILE_RECORDS = 4096, 2048  # where all corners are paired
LEAST_HELD = 9 / 8  # of a tile's usual records, in shared memory
MOST_PAIRED_FLOATS = 16
MOST_SHORT_RECORD_BYTES = 20  # a thread has the registers for several rows of these
BIN_REGISTERS, LIGHT_BIN_REGISTERS, SUM_REGISTERS = 80, 64, 64  # a thread
FEW_SUMS, MANY_SUMS = 4096, 8192  # of a block
# Corners of wide entries share no group, so a batch of 2^k rows would fill 8192 sums by half or
# overflow them. These have room for chance, and two such blocks still leave 60 KiB of L1.
WIDE_ENTRY_SUMS = 9600
FEW_SUM_THREADS, MANY_SUM_THREADS = 256, 512
FILL = 0.87  # of a block's sums, by a slice of the usual number of records


def _bits_to_count(count: int) -> int:
    return (max(count, 1) - 1).bit_length()


@dataclass(frozen=True)
class Binning:
    """The sizes of the records, tiles and slices of some of a grid's levels."""

    scatter: Scatter
    levels: list[int]

    @cached_property
    def entries(self) -> int:
        return max(self.scatter.grid.levels[i].size for i in self.levels)

    @property
    def is_vast(self) -> bool:
        return self.entries >= VAST_ENTRIES

    @property
    def corners(self) -> int:
        grid = self.scatter.grid
        return 1 if grid.interpolation == "Nearest" else 1 << grid.n_inputs

    @cached_property
    def sides(self) -> int:
        """The corners that a record usually serves."""
        grid = self.scatter.grid
        keeps_neighbours = grid.hash == "CoherentPrime" or not any(v.hashed for v in grid.levels)
        # Two corners' worth of the widest float entries would leave a tile too few rows for a warp.
        is_too_long = self.scatter.floating and grid.n_features > MOST_PAIRED_FLOATS
        return min(2 if keeps_neighbours and not is_too_long else 1, self.corners)

    @property
    def splits(self) -> bool:
        is_first_order = self.scatter.builder.job.parts == 1
        has_room = self.entries <= 1 << (SPLIT_SLOT_BITS + MOST_SLICE_BITS)
        return self.sides == 2 and is_first_order and (has_room or self.scatter.floating)

    @property
    def record_bytes(self) -> int:
        n_values = self.scatter.grid.n_features * (1 if self.splits else self.sides)
        if self.scatter.floating:
            return 4 * (1 + n_values + self.splits)
        return 4 + round_up(2 * n_values, 4)

    @property
    def is_light(self) -> bool:
        """Whether a thread of `bin` can take two whole rows in few registers."""
        return self.splits and self.record_bytes <= MOST_SHORT_RECORD_BYTES and self.corners <= 8

    @property
    def tile_rows(self) -> int:
        """Long tiles leave a slice fewer spans to find, but a small batch too few blocks."""
        is_long = self.record_bytes == 8 or (self.is_light and not self.scatter.builder.is_small)
        usual = TILE_RECORDS if is_long else FEW_TILE_RECORDS
        room = self.scatter.builder.limits.shared_bytes - self.counter_bytes
        fitting = floor_power_of_two(room // (self.corners * self.record_bytes))
        return min(usual * self.sides // self.corners, fitting, 1024)

    @property
    def tile_room(self) -> int:
        """The records of a tile in which no corners are paired."""
        return self.tile_rows * self.corners

    @property
    def tile_bytes(self) -> int:
        return self.tile_room * self.record_bytes

    @property
    def group_size(self) -> int:
        """The parameters whose sums a block keeps or omits together."""
        return max(self.scatter.grid.n_features, 4)

    @property
    def sum_bytes(self) -> int:
        return 12 if self.scatter.floating else 8

    @property
    def group_bytes(self) -> int:
        return self.group_size * self.sum_bytes

    @property
    def run_bits(self) -> int:
        """Long runs suit memory and part fewer pairs. Short ones deal a line to more blocks."""
        if self.is_vast:
            return VAST_RUN_BITS
        if self.has_busy_slices:
            return LONG_RUN_BITS
        return RUN_BITS if self.scatter.grid.n_features <= 4 else WIDE_RUN_BITS

    @property
    def mixes_levels(self) -> bool:
        """Writing a vast level of wide entries binds memory, which a small level leaves idle.

        Elsewhere it pays more to start with the coarse levels, whose slices may be crowded.
        """
        is_written = not self.scatter.builder.job.sink.is_optimizer
        return is_written and self.is_vast and self.scatter.grid.n_features > 4

    @property
    def most_sums(self) -> int:
        """Large slices spare blocks their start, but an optimizer's reads overlap less in them."""
        builder = self.scatter.builder
        if self.scatter.grid.n_features > 2:
            return WIDE_ENTRY_SUMS
        leaves_cache = 3 * MANY_SUMS * self.sum_bytes <= builder.limits.shared_bytes
        is_large = self.is_vast or (leaves_cache and not self.scatter.is_updated)
        return MANY_SUMS if is_large else FEW_SUMS

    @property
    def has_busy_slices(self) -> bool:
        """Whether they are large, and a batch touches much of each."""
        return self.most_sums == MANY_SUMS and not self.is_vast

    @property
    def sum_threads(self) -> int:
        """Many speed up a crowded slice, and leave the records in L2 for a second sweep.

        An optimizer's reads overlap better in small blocks.
        """
        has_few_sums = self.most_sums == FEW_SUMS and not self.scatter.floating
        has_optimizer = self.scatter.builder.job.sink.is_optimizer
        return FEW_SUM_THREADS if has_few_sums and has_optimizer else MANY_SUM_THREADS

    @property
    def records_in_flight(self) -> int:
        """For each thread. Only a busy slice has work for four."""
        if self.record_bytes == 8 and self.has_busy_slices:
            return 4
        return 2 if self.record_bytes <= 16 else 1

    @property
    def capacity(self) -> int:
        """The groups that a block has sums for."""
        fitting = self.scatter.builder.limits.shared_bytes // 2 // self.group_bytes
        return min(self.most_sums // self.group_size, fitting) // 32 * 32

    @property
    def rows_per_slice(self) -> int:
        """So many rows leave a slice's block some sums to spare, however they lie."""
        entries_per_group = self.group_size // self.scatter.grid.n_features
        groups_per_row = self.corners // self.sides * (1 + (self.sides - 1) / entries_per_group)
        return max(int(FILL * self.capacity / groups_per_row), 1)

    @cached_property
    def least_slice_bits(self) -> int:
        """Records must address a slice, and the blocks should fill the card."""
        addressable = _bits_to_count(self.entries) - SPLIT_SLOT_BITS
        blocks = 2 * self.scatter.builder.limits.multiprocessors
        filling = min(
            _bits_to_count(blocks // len(self.levels)), _bits_to_count(self.entries) - self.run_bits
        )
        return min(max(addressable, filling, 0), MOST_SLICE_BITS)

    @cached_property
    def most_slice_bits(self) -> int:
        """More slices gain nothing once a block has sums for all of one."""
        bits = self.least_slice_bits
        while (
            bits < MOST_SLICE_BITS
            and self.groups(bits) > self.capacity
            and self.entries >> bits > 1 << self.run_bits
        ):
            bits += 1
        return bits

    @property
    def n_ends(self) -> int:
        return round_up(1 << self.most_slice_bits, BAND)

    @property
    def counter_bytes(self) -> int:
        """Of the shared memory of `bin`, beside its records."""
        return 4 * self.n_ends + 2 * EXCHANGE_BYTES

    def groups(self, slice_bits: int) -> int:
        """Of a slice."""
        slots = round_up(divide_up(self.entries, 1 << slice_bits), 1 << self.run_bits)
        return slots * self.scatter.grid.n_features // self.group_size

    def config(self, types: dict[str, str], **more: Constant) -> str:
        return table("int", "levels", map(str, self.levels)) + self.scatter.config(
            types,
            {"int level(int i)": "levels[i]"},
            paired=self.sides == 2,
            splits=self.splits,
            tile_rows=self.tile_rows,
            run_bits=self.run_bits,
            band=BAND,
            rows_per_slice=self.rows_per_slice,
            least_slice_bits=self.least_slice_bits,
            most_slice_bits=self.most_slice_bits,
            **more,
        )


def binned_sums(scatter: Scatter, levels: list[int], *, shares_card: bool = False) -> list[Launch]:
    """With `shares_card`, the first sum runs beside a launch that the caller puts before it."""
    builder, binning = scatter.builder, Binning(scatter, levels)
    builder.row_limits.append(MOST_TILES * binning.tile_rows)
    most_per_round = max(ROUND_BYTES_PER_ROW * binning.tile_rows // binning.tile_bytes, 1)
    per_round = divide_up(len(levels), divide_up(len(levels), most_per_round))
    sizes = {"records": binning.tile_bytes, "ends": 2 * binning.n_ends, "exponents": 1}
    arrays = {
        name: builder.scratch.per_group(per_round * size, binning.tile_rows)
        for name, size in sizes.items()
    }
    launches = []
    for first in range(0, len(levels), per_round):
        count = min(per_round, len(levels) - first)
        tiles = arrays | {"first_level": constant(first)}
        launches += [
            _bin(binning, tiles, count),
            _sum(binning, tiles, count, shares_card and first == 0),
        ]
    return launches


def _bin_thread(binning: Binning) -> tuple[int, int]:
    """How many rows a thread of `bin` takes, and its registers."""
    builder = binning.scatter.builder
    has_long_records = binning.record_bytes > MOST_SHORT_RECORD_BYTES
    if has_long_records or binning.corners > 4 * binning.sides or builder.job.is_curved:
        return 1, BIN_REGISTERS
    # A long tile of larger records needs more warps, and so do a small batch's few tiles.
    if binning.is_light and (binning.record_bytes > 8 or builder.is_small):
        return 2, LIGHT_BIN_REGISTERS
    if binning.record_bytes > 8:
        return 2, BIN_REGISTERS
    return 4, BIN_REGISTERS


def _held_records(binning: Binning, registers: int) -> int:
    """All that a tile has room for, unless fewer let a second block hide this one's loads."""
    room = binning.tile_room
    half = (binning.scatter.builder.limits.shared_bytes - RESERVED_BYTES) // 2
    fitting = (half - binning.counter_bytes) // binning.record_bytes // 4 * 4
    has_company = 2 * registers <= REGISTERS and fitting >= LEAST_HELD * room / binning.sides
    return min(fitting, room) if has_company else room


def _bin(binning: Binning, tiles: Arguments, n_levels: int) -> Launch:
    rows_per_thread, registers = _bin_thread(binning)
    threads = binning.tile_rows * divide_up(binning.corners, 4 * binning.sides) // rows_per_thread
    held = _held_records(binning, threads * registers)
    shared_bytes = held * binning.record_bytes + binning.counter_bytes
    resident = _resident(binning, threads * registers, shared_bytes)
    config = binning.config(
        {},
        threads=threads,
        rows_per_thread=rows_per_thread,
        held_records=held,
        # That is half a block's lifetime. Any further, and the records push them out of L2 again.
        tiles_ahead=divide_up(resident * binning.scatter.builder.multiprocessors, 2),
        shared_bytes=shared_bytes,
    )
    return make_launch(
        "table_gradient/bin",
        "Bin",
        config,
        binning.scatter.arguments | prefixed("out", tiles),
        threads=threads,
        blocks=Blocks(per_group=n_levels, group_rows=binning.tile_rows),
        shared_bytes=shared_bytes,
        blocks_per_multiprocessor=resident,
    )


def _sum(binning: Binning, tiles: Arguments, n_levels: int, beside_previous: bool) -> Launch:
    sink, capacity = binning.scatter.builder.job.sink, binning.capacity
    most_groups = binning.groups(binning.least_slice_bits)
    sums, spans = capacity * binning.group_bytes, 8 * (MOST_TILES + 32) + EXCHANGE_BYTES
    touched = 8 * divide_up(most_groups, 32) + capacity * (4 if most_groups > 2**16 else 2)
    shared_bytes = round_up(sums + spans + touched + EXCHANGE_BYTES, 16)
    config = binning.config(
        {"Sink": sink.type_name},
        threads=binning.sum_threads,
        capacity=capacity,
        most_groups=most_groups,
        most_tiles=MOST_TILES,
        mixes_levels=binning.mixes_levels,
        records_in_flight=binning.records_in_flight,
        shared_bytes=shared_bytes,
    )
    blocks = Blocks(
        per_group=n_levels,
        group_rows=binning.rows_per_slice,
        most=n_levels << binning.most_slice_bits,
        doubles_from=1 << binning.least_slice_bits,
    )
    arguments = BATCH | {"active_levels": Argument(Binding.ACTIVE_LEVELS)}
    return make_launch(
        "table_gradient/sum_binned",
        "SumBinned",
        sink.include + config,
        arguments | prefixed("in", tiles) | prefixed("sink", sink.table_arguments),
        threads=binning.sum_threads,
        blocks=blocks,
        shared_bytes=shared_bytes,
        needs_cache=True,
        beside_previous=beside_previous,
        one_field=sink.is_optimizer,
        blocks_per_multiprocessor=_resident(
            binning, binning.sum_threads * SUM_REGISTERS, shared_bytes
        ),
    )


def _resident(binning: Binning, registers: int, shared_bytes: int) -> int:
    """How many blocks a multiprocessor should hold, which caps their registers."""
    available = binning.scatter.builder.limits.shared_bytes + RESERVED_BYTES
    by_memory = available // (shared_bytes + RESERVED_BYTES)
    return max(min(REGISTERS // registers, by_memory), 1)
