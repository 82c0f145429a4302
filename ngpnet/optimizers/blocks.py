"""How Novograd and Shampoo see their parameters; see math/block_optimizers.cuh."""

from dataclasses import asdict, dataclass
from itertools import groupby

from ngpnet.jit.declarations import pack, static_member
from ngpnet.layout import Layout, named_blocks
from ngpnet.rounding import divide_up

_PARAMS_PER_SHARE = 4096


@dataclass(frozen=True)
class ParameterBlock:
    """A matrix, a bias or a grid level, or the part of one that lies in a slice."""

    first: int
    n_params: int
    rows: int  # 0 unless it is a whole matrix

    @property
    def statistics(self) -> int:
        """The floats in Shampoo's two square matrices."""
        return self.rows and self.rows**2 + (self.n_params // self.rows) ** 2


def blocks_between(layout: Layout, begin: int, end: int, base: int) -> list[ParameterBlock]:
    """The blocks of parameters `[begin, end)`, with positions counted from `base`."""
    blocks = []
    whole = named_blocks(layout)
    ends = [*(block.offset for block in whole[1:]), layout.n_params]
    for block, block_end in zip(whole, ends, strict=True):
        first, last = max(block.offset, begin), min(block_end, end)
        is_matrix = block_end <= layout.n_matrix_params and last - first == block_end - block.offset
        if first < last:
            blocks.append(ParameterBlock(first - base, last - first, block.shape[0] * is_matrix))
    return blocks


def count_shares(blocks: list[ParameterBlock]) -> int:
    """How many teams work on each block. Shampoo needs two, one for each root."""
    largest = max(block.n_params for block in blocks)
    most_shares = static_member("Novograd", "most_shares")
    return min(max(divide_up(largest, _PARAMS_PER_SHARE), 2), most_shares)


def block_arrays(kind: str, blocks: list[ParameterBlock]) -> list[tuple[str, int, bool]]:
    """The name and length of each array that is not per parameter, and if it outlives a step."""
    if kind == "Novograd":
        sums = len(blocks) * (static_member("Novograd", "most_shares") + 1)
        return [("second_moments", len(blocks), True), ("sums", sums, False)]
    matrix_params = sum(block.n_params for block in blocks if block.rows)
    statistics = sum(block.statistics for block in blocks)
    return [
        ("directions", matrix_params, True),
        ("statistics", statistics, True),
        ("roots", statistics, True),
        ("momenta", matrix_params, False),
        ("half_directions", matrix_params, False),
        ("iterates", 4 * statistics, False),
    ]


def pack_blocks(blocks: list[ParameterBlock]) -> bytes:
    """An array of the kernels' `ParameterBlock`. Neighbouring matrices of a shape form a group."""
    runs = [list(run) for _, run in groupby(blocks, lambda block: (block.rows, block.n_params))]
    n_groups = sum(run[0].rows > 0 for run in runs)
    packed, group, matrix_at, statistics_at = b"", 0, 0, 0
    for run in runs:
        for block in run:
            packed += pack(
                "ParameterBlock",
                **asdict(block),
                group=group,
                n_groups=n_groups,
                matrix_at=matrix_at,
                statistics_at=statistics_at,
            )
            matrix_at += block.n_params if block.rows else 0
            statistics_at += block.statistics
        group += run[0].rows > 0
    return packed
