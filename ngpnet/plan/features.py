"""Where the gather kernels leave the grids' features, and which columns of an encoding they are."""

from functools import lru_cache
from itertools import accumulate

from ngpnet.layout.parts import Encoding, Fill, Grid, Reduction
from ngpnet.plan.builder import feature_columns
from ngpnet.rounding import round_up


def slope_columns(encoding: Encoding) -> list[int]:
    return [0, *accumulate(round_up(grid.width * grid.n_inputs, 2) for grid in encoding.grids)]


def features_are_encoding(encoding: Encoding) -> bool:
    """Whether the gathered features, followed by zeros, are the whole encoding."""
    features = range(feature_columns(encoding)[-1])
    return bool(features) and _features_at(encoding, 0, encoding.width) == features


def is_lone_grid(encoding: Encoding) -> bool:
    return len(encoding.grids) == 1 and features_are_encoding(encoding)


def operand_features(encoding: Encoding, reduction: Reduction) -> list[range]:
    """The gathered features that each operand is. Empty unless all are, and equally many."""
    runs = [_features_at(encoding, column, reduction.width) for column in reduction.operands]
    return runs if runs[0] and len(set(map(len, runs))) == 1 else []


@lru_cache(maxsize=8)  # each of a plan's kernels asks
def reduces_in_place(encoding: Encoding) -> bool:
    """Whether all operands can be read where the gather left them."""
    return all(operand_features(encoding, reduction) for reduction in encoding.reductions)


def held_columns(encoding: Encoding) -> int:
    """The columns that a warp needs room for, to compute the encoding from gathered features."""
    return encoding.width if reduces_in_place(encoding) else encoding.n_columns


def _features_at(encoding: Encoding, column: int, width: int) -> range:
    """The features that these columns start with. Empty unless only zeros follow them."""
    starts = dict(zip((g.column for g in encoding.grids), feature_columns(encoding), strict=False))
    first, count = starts.get(column, 0), 0
    for step in encoding.steps:
        if not column <= step.column < column + width:
            continue
        follows = step.column == column + count and starts.get(step.column) == first + count
        if isinstance(step, Grid) and follows:
            count += step.width
        elif not (isinstance(step, Fill) and step.value == 0):
            return range(0)
    return range(first, first + count)
