"""Plans feconv and its adjoint. A row is one node of one item."""

import math

from ngpnet.dtypes import ITEM_BYTES
from ngpnet.plan.builder import Arguments, Scratch, constant, prefixed
from ngpnet.plan.program import Argument, Binding, Blocks, Launch, Plan, Schedule
from ngpnet.plan.source import make_launch, struct
from ngpnet.rounding import divide_up

# As in math/stencil.cuh.
STENCIL_POINTS, NODE_TYPES, CHANNELS = 27, 256, 18
SLAB_ELEMENTS = 9 * NODE_TYPES

MOST_ROWS = 2**38  # in one launch, and so in one call
TABLE_THREADS = 256
NODES_PER_BLOCK = 64
STENCIL_THREADS = 576  # a slab is a whole number of 16-byte runs for each

# Where a call puts its buffers.
INPUT, OUTPUT, FILTERS, TYPES, COORDINATES = (
    Binding.X,
    Binding.Y,
    Binding.PARAMS,
    Binding.STATE,
    Binding.TARGET,
)


def plan_feconv(shape: tuple[int, ...], dtype: str, architecture: int, *, adjoint: bool) -> Plan:
    """The grid's sizes are arguments of the kernels, so all grids share their compiled code."""
    n_nodes, slab_bytes = math.prod(shape), SLAB_ELEMENTS * ITEM_BYTES[dtype]
    types = {"Type": "float" if dtype == "float32" else "double"}
    scratch = Scratch()

    def node_table() -> Arguments:
        return {"data": scratch.floats(STENCIL_POINTS * n_nodes), "n_nodes": constant(n_nodes)}

    slabs = {"slabs": scratch.floats(STENCIL_POINTS * slab_bytes // 4)}
    neighbours = node_table()
    first, later = (node_table(), node_table()) if adjoint else (neighbours, {})
    tables = prefixed("neighbours", neighbours)
    if adjoint:
        tables |= prefixed("readers.first", first) | prefixed("readers.next", later)
    grid = {f"grid.sizes[{axis}]": constant(size) for axis, size in enumerate(shape)}

    launches = [
        _table_launch(
            "SortFilters",
            struct("Config", types, threads=TABLE_THREADS),
            slabs | {"filters": Argument(FILTERS)},
            STENCIL_POINTS * SLAB_ELEMENTS // TABLE_THREADS,
        ),
        _table_launch(
            "NumberNeighbours",
            struct(
                "Config", threads=TABLE_THREADS, nodes_per_block=NODES_PER_BLOCK, adjoint=adjoint
            ),
            grid | tables | {"coordinates": Argument(COORDINATES)},
            divide_up(n_nodes, NODES_PER_BLOCK),
            shared_bytes=4 * STENCIL_POINTS * NODES_PER_BLOCK,
        ),
    ]
    if adjoint:
        n_blocks = STENCIL_POINTS * divide_up(n_nodes, TABLE_THREADS)
        config = struct("Config", threads=TABLE_THREADS)
        launches.append(_table_launch("ListReaders", config, tables, n_blocks))
    buffers = {"n": Binding.N, "input": INPUT, "output": OUTPUT, "types": TYPES}
    arguments = {member: Argument(binding) for member, binding in buffers.items()}
    launches.append(
        make_launch(
            "feconv",
            "Stencil",
            struct("Config", types, threads=STENCIL_THREADS, adjoint=adjoint),
            arguments | slabs | prefixed("sources", first) | prefixed("next", later),
            threads=STENCIL_THREADS,
            blocks=Blocks(per_group=1, group_rows=STENCIL_THREADS),
            shared_bytes=2 * slab_bytes,
            blocks_per_multiprocessor=2 if dtype == "float32" and architecture > 75 else 1,
        )
    )
    return Plan(Schedule(tuple(launches), MOST_ROWS, scratch.fixed))


def _table_launch(
    template: str, config: str, arguments: Arguments, n_blocks: int, shared_bytes: int = 0
) -> Launch:
    return make_launch(
        "feconv",
        template,
        config,
        arguments,
        threads=TABLE_THREADS,
        blocks=Blocks(fixed=n_blocks),
        shared_bytes=shared_bytes,
    )
