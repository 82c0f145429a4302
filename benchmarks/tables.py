"""Times forward + backward on four large grids, for points that lie in many ways."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

import ngpnet
from benchmarks.buffers import PASSES, Buffers
from benchmarks.failures import noting_failure
from benchmarks.options import add_common_options, positive
from benchmarks.peer import jit_modes, peer_if_usable
from benchmarks.points import POINTS
from benchmarks.report import Row, Table, conclude
from benchmarks.timing import Clock, EventClock, clock_for, time_briefly
from benchmarks.workloads import hash_grid, read_workloads

GRIDS = {
    "16x2-2^19": hash_grid(16, 2, 19, 16, 2**19),
    "10x4-2^21": hash_grid(10, 4, 21, 16, 2**13),
    "8x8-2^22": hash_grid(8, 8, 22, 32, 2**12),
    "12x2-2^24": hash_grid(12, 2, 24, 16, 2**15),
}
_N_BATCHES = 2


class Peer:
    """The native module of `tinycudann`, whose parameters and gradients are float16."""

    def __init__(self, tcnn: Any, arguments: tuple[Any, ...]) -> None:
        self.modes = jit_modes(tcnn)
        self.module = tcnn.NetworkWithInputEncoding(*arguments)
        stream = torch.cuda.current_stream()
        self.clock = EventClock(stream.device_index, stream.cuda_stream)

    def time(self, buffers: Buffers, n: int) -> float:
        """Of the faster mode, on the same batches of `n` rows."""
        native, params = self.module.native_tcnn_module, buffers.params.half().requires_grad_()
        dy = torch.nn.functional.pad(buffers.dy, (0, native.n_output_dims() - buffers.dy.shape[1]))
        batches = list(zip(buffers.x.split(n), dy.half().split(n), strict=True))

        def call(index: int) -> None:
            x, dy = batches[index % len(batches)]
            context, y = native.fwd(x, params)
            native.bwd(context, x, params, y, dy)

        times = []
        for jit in self.modes:
            self.module.jit_fusion = jit
            call(0)
            times.append(time_briefly(self.clock, call))
        return min(times)


def field_arguments(grid: str) -> tuple[Any, ...]:
    return 3, 4, GRIDS[grid], read_workloads()["volume"].network


def prepared_field(grid: str, device: str) -> ngpnet.Field:
    field = ngpnet.Field(*field_arguments(grid), device=device)
    field.prepare(PASSES)
    return field


def draw(points: str, n: int, device: str) -> torch.Tensor:
    batches = [POINTS[points](np.random.default_rng(i), n) for i in range(_N_BATCHES)]
    return torch.from_numpy(np.concatenate(batches, dtype=np.float32)).to(device)


def measure(row: Row, field: ngpnet.Field, clock: Clock, peer: Peer | None) -> None:
    """Fills in a row whose `kind` names its points."""
    buffers = Buffers(field, draw(row.kind, row.batch, field.device))
    if row.kind == "uniform":
        buffers.check_forward()
    buffers.check(row.batch)
    row.microseconds = time_briefly(clock, partial(buffers.forward_and_backward, row.batch))
    if peer:
        row.peer["measured"] = peer.time(buffers, row.batch)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("--grids", nargs="+", choices=GRIDS, default=list(GRIDS))
    parser.add_argument("--points", nargs="+", choices=POINTS, default=list(POINTS))
    parser.add_argument("--batch", type=positive, default=2**18, help="default: %(default)s")
    add_common_options(parser)
    options = parser.parse_args(argv)

    clock, tcnn = clock_for(options.device), peer_if_usable(options.device)
    table = Table(["measured"] if tcnn else [])
    print(f"Microseconds of forward + backward on {clock.card}, with float32 parameters.")
    print(f"\n{table.header()}", flush=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        fields = {grid: pool.submit(prepared_field, grid, options.device) for grid in options.grids}
    rows = []
    for grid in options.grids:
        peer = Peer(tcnn, field_arguments(grid)) if tcnn else None
        for points in options.points:
            rows.append(row := Row(grid, points, options.batch))
            with noting_failure(row.errors):
                measure(row, fields[grid].result(), clock, peer)
            print(table.row(row), flush=True)
    return conclude(rows, options.json)


if __name__ == "__main__":
    sys.exit(main())
