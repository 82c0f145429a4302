"""Plans the gradient of levels that shared memory holds in a few pieces."""

import math

from ngpnet.plan.builder import Builder, Partials
from ngpnet.plan.program import Blocks, Launch
from ngpnet.plan.scatter_source import EXCHANGE_BYTES, VAST_ENTRIES, Scatter
from ngpnet.plan.source import braced, make_launch, table
from ngpnet.rounding import divide_up, round_up

THREADS = 1024
CURVED_THREADS = 512  # which leaves each the registers for a cell's weights
# The fewest rows that repay a block for its partial table. A small batch has idle blocks to spend.
SHARE_ROWS, SMALL_SHARE_ROWS = 4096, 2048
BESIDE_SHARE_ROWS = 16384  # beside binned sums, which take that long anyway and want the room
# Of a block's partial table, against visiting all the rows of a large batch, or of a small one.
PARTIAL_COST, SMALL_PARTIAL_COST = 0.05, 0.4
MOST_SHARES_IN_WAVES = 5  # whose blocks do not all run at once
MEASURED_STRIPES = (8, 2)  # in flight while a block measures its rows: values, or with tangents
SPARE_SLOTS = 32
MOST_LISTED = 4096  # faint rows
OTHER_BYTES = EXCHANGE_BYTES + 16 + 2 * MOST_LISTED  # of shared memory, beside the sums
# Of summing one feature of a binned level, against one of a piece; and of a vast or updated level.
BINNED_COST, HEAVY_BINNED_COST = 0.6, 1.5
MOST_PARAMS = 2**24  # that all of a field's grids sum directly, since each needs partial sums


def most_direct_entries(scatter: Scatter) -> int:
    """The size of the largest level that should be summed directly."""
    builder, piece = scatter.builder, _piece_entries(scatter)
    affordable = MOST_PARAMS // sum(grid.width for grid in builder.layout.encoding.grids)
    largest = max(level.size for level in scatter.grid.levels)
    if largest <= min(_most_pieces(scatter) * piece, affordable):
        return largest
    # More pieces pay only by sparing the binning kernels, to which a small batch is best left.
    return 0 if builder.is_small else min(2 * piece, affordable, largest - 1)


def _most_pieces(scatter: Scatter) -> int:
    """Each feature of each piece visits every row, so beyond these, binning is cheaper."""
    builder = scatter.builder
    if scatter.floating:  # which visits them twice
        return 2
    if builder.is_crowded or not builder.may_share_card:
        return 4
    # Beside direct sums, a binned level costs two or three visits, or with tangents four.
    return 2 if scatter.grid.n_features == 1 or builder.job.parts > 1 else 1


def direct_sums(scatter: Scatter, levels: list[int], *, levels_beside: float = 0) -> Launch:
    """Leaves multiprocessors for the sums of so many binned `levels_beside`."""
    builder, grid = scatter.builder, scatter.grid
    pieces, places, stride = [], {}, 0
    for i in levels:
        size = grid.levels[i].size
        length = round_up(divide_up(size, divide_up(size, _piece_entries(scatter))), 8)
        pieces += [
            (i, first, min(length, size - first), stride) for first in range(0, size, length)
        ]
        places[i], stride = stride, stride + round_up(size, 8) * grid.n_features

    owners = len(pieces) * grid.n_features
    most_shares = _shares(builder, owners)
    share_rows = SMALL_SHARE_ROWS if builder.is_small else SHARE_ROWS
    if levels_beside:
        is_vast = max(level.size for level in grid.levels) >= VAST_ENTRIES
        cost = HEAVY_BINNED_COST if scatter.is_updated or is_vast else BINNED_COST
        work = owners + cost * levels_beside * grid.n_features
        most_shares = min(most_shares, math.ceil(builder.multiprocessors / work))
        share_rows = BESIDE_SHARE_ROWS
    shares = Blocks(per_group=1, group_rows=share_rows, most=most_shares)
    partials = builder.scratch.floats(most_shares * stride)
    for i, place in places.items():
        level, at = grid.levels[i], partials.offset // 4 + place
        count = level.size * grid.n_features
        builder.partials.append(
            Partials(level.offset, count, at, stride, shares, grid.n_features, i)
        )

    capacity = round_up(max(length for _, _, length, _ in pieces), 32) + SPARE_SLOTS
    shared_bytes = capacity * _slot_bytes(scatter) + OTHER_BYTES
    resident = builder.side_by_side(shared_bytes)
    threads = (CURVED_THREADS if builder.job.is_curved else THREADS) // resident
    config = scatter.config(
        {},
        {"TablePiece piece(int i)": "pieces[i]"},
        threads=threads,
        rows_per_thread=min(_rows_per_thread(scatter), share_rows // threads),
        measured_stripes=1 if builder.is_small else MEASURED_STRIPES[builder.job.parts > 1],
        n_pieces=len(pieces),
        levels_are_whole=len(pieces) == len(levels),
        capacity=capacity,
        most_listed=MOST_LISTED,
        partial_floats=stride,
        shared_bytes=shared_bytes,
    )
    return make_launch(
        "table_gradient/sum_direct",
        "SumDirect",
        table("TablePiece", "pieces", (braced(*piece) for piece in pieces)) + config,
        scatter.arguments | {"partials": partials},
        threads=threads,
        blocks=Blocks(per_group=owners, group_rows=share_rows, most=owners * most_shares),
        shared_bytes=shared_bytes,
        blocks_per_multiprocessor=resident,
    )


def _rows_per_thread(scatter: Scatter) -> int:
    """As many as have the registers."""
    n_inputs, parts = scatter.grid.n_inputs, scatter.builder.job.parts
    if n_inputs > 4 or parts > 2:
        return 1
    return 4 if n_inputs * parts <= 3 else 2


def _slot_bytes(scatter: Scatter) -> int:
    return 12 if scatter.floating else 4


def _piece_entries(scatter: Scatter) -> int:
    slots = (scatter.builder.limits.shared_bytes - OTHER_BYTES) // _slot_bytes(scatter)
    return (slots - SPARE_SLOTS) // 32 * 32


def _shares(builder: Builder, owners: int) -> int:
    """Into how many shares to cut the rows, so that the blocks come in few and full waves."""
    at_once = builder.multiprocessors
    partial = SMALL_PARTIAL_COST if builder.is_small or builder.is_crowded else PARTIAL_COST
    counts = range(1, max(at_once // owners, MOST_SHARES_IN_WAVES) + 1)
    return min(counts, key=lambda n: divide_up(owners * n, at_once) * (1 / n + partial))
