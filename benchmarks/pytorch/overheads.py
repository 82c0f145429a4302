"""Measures what the modules cost beside their kernels: host time, start-up and reserved memory.

Each figure comes from a new process, after CUDA's own start.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

import ngpnet.torch
from benchmarks.failures import in_new_process, noting_failure
from benchmarks.options import add_common_options
from benchmarks.peer import import_peer, peer_if_usable
from benchmarks.pytorch.nothing import Nothing
from benchmarks.pytorch.shapes import mlp, read_groups
from benchmarks.pytorch.work import Backward, Eikonal
from benchmarks.timing import wait_for_compiler
from benchmarks.workloads import hash_grid

SHAPES = {shape.name: shape for group in read_groups().values() for shape in group}
N_ROUNDS, N_CALLS = 40, 50  # of the host's time
N_RAYS = 4096  # of the first step
N_STEPS, MOST_ROWS = 100, 2**19  # of the memory's

Figures = dict[str, float]


def host(library: Any, device: str) -> Figures:
    """Forward + backward of `small`, in turns with a function that does nothing."""
    batch = SHAPES["small"].draw(0, device)
    ours, nothing = Backward(SHAPES["small"].module(library)), Backward(Nothing(device))
    narrow = batch._replace(dy=batch.dy[:, :1].contiguous())
    ours(batch)
    wait_for_compiler()

    def microseconds(call: Callable[[], object]) -> float:
        return _seconds(lambda: [call() is None for _ in range(N_CALLS)], device) / N_CALLS * 1e6

    rounds = [
        (microseconds(lambda: ours(batch)), microseconds(lambda: nothing(narrow)))
        for _ in range(N_ROUNDS)
    ]
    return {
        "us a call": statistics.median(each for each, _ in rounds),
        "us above nothing": statistics.median(each - floor for each, floor in rounds),
    }


def first_step(library: Any, device: str) -> Figures:
    """Nerfacto's five modules, with a gradient by the positions as for refining the cameras."""
    modules: list[Any] = []

    def construct() -> None:
        for finest in (128, 256):
            grid = hash_grid(5, 2, 17, 16, finest)
            modules.append(library.NetworkWithInputEncoding(3, 1, grid, mlp(16, 1, "None")))
        grid = hash_grid(16, 2, 19, 16, 2048)
        modules.append(library.NetworkWithInputEncoding(3, 16, grid, mlp(64, 1, "None")))
        modules.append(library.Encoding(3, {"otype": "SphericalHarmonics", "degree": 4}))
        modules.append(library.Network(63, 3, mlp(64, 2, "Sigmoid")))

    def step(coarse: Any, fine: Any, main: Any, harmonics: Any, head: Any) -> None:
        x = [torch.rand(N_RAYS * k, 3, device=device, requires_grad=True) for k in (256, 96, 48)]
        densities = coarse(x[0]), fine(x[1])
        appearance = torch.zeros(len(x[2]), 32, device=device)
        colours = head(torch.cat([main(x[2])[:, 1:], harmonics(x[2].detach()), appearance], 1))
        torch.autograd.backward(sum(each.float().sum() for each in (*densities, colours)))

    # PyTorch's own first launches and threads are not the library's.
    step(*(torch.nn.Linear(*dims).to(device) for dims in [(3, 1)] * 2 + [(3, 16)] * 2 + [(63, 3)]))
    making = _seconds(construct, device)
    return {"s to construct": making, "s of the step": _seconds(lambda: step(*modules), device)}


def construction(library: Any, device: str) -> Figures:
    """Of a table with 366 M parameters, as the process's first module."""
    return {"s": _seconds(lambda: SHAPES["huge-encoding"].module(library), device)}


def memory(library: Any, device: str) -> Figures:
    """Eikonal steps of `surface` with Adam, on batches that grow 64-fold and vary by a fifth."""
    module, sizes = SHAPES["surface"].module(library), random.Random(0)
    work, adam = Eikonal(module), torch.optim.Adam(module.parameters(), fused=True)
    for index in range(N_STEPS):
        n = int(MOST_ROWS * 64 ** ((index + 1) / N_STEPS - 1) * sizes.uniform(0.9, 1.1))
        work(replace(SHAPES["surface"], batch=n).draw(index, device))
        adam.step()
    return {
        "MiB allocated": torch.cuda.max_memory_allocated(device) / 2**20,
        "MiB reserved": torch.cuda.max_memory_reserved(device) / 2**20,
    }


KINDS = {"host": host, "first-step": first_step, "construction": construction, "memory": memory}


@dataclass
class Overhead:
    kind: str
    ours: Figures = field(default_factory=dict)
    peer: Figures = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


def measure(kind: str, device: str, has_peer: bool) -> Overhead:
    overhead = Overhead(kind)
    with tempfile.TemporaryDirectory() as cache, noting_failure(overhead.errors):
        overhead.ours = in_new_process(_with_empty_cache, cache, kind, device, False)
        if has_peer and kind != "memory":  # its fused module has no second derivative
            overhead.peer = in_new_process(_with_empty_cache, cache, kind, device, True)
    return overhead


def _with_empty_cache(cache: str, kind: str, device: str, is_peer: bool) -> Figures:
    # NVRTC may keep kernels in the driver's cache too.
    os.environ.update(NGPNET_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")
    ngpnet.torch.set_defaults(device=device)
    if device != "cpu":
        torch.cuda.set_device(device)
    torch.zeros(1, device=device)
    return KINDS[kind](import_peer() if is_peer else ngpnet.torch, device)


def _seconds(work: Callable[[], object], device: str) -> float:
    wait = torch.cpu.synchronize if device == "cpu" else torch.cuda.synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def main(argv: list[str] | None = None) -> int:
    name = "python -m benchmarks.pytorch.overheads"
    parser = argparse.ArgumentParser(prog=name, description=__doc__)
    parser.add_argument("--kind", action="append", choices=KINDS, help="measure only this")
    parser.add_argument("--alone", action="store_true", help="do not measure tinycudann")
    add_common_options(parser)
    options = parser.parse_args(argv)
    if options.device == "cpu" and "memory" in (options.kind or ()):
        parser.error("only a GPU has reserved memory")
    kinds = options.kind or [k for k in KINDS if k != "memory" or options.device != "cpu"]
    has_peer = not options.alone and peer_if_usable(options.device) is not None

    line = "{:<14}{:<18}{:>10}{:>12}".format
    print(line("kind", "figure", "ngpnet", "tinycudann"), flush=True)
    overheads = []
    for kind in kinds:
        overheads.append(overhead := measure(kind, options.device, has_peer))
        for figure, value in overhead.ours.items():
            peer = f"{overhead.peer[figure]:.2f}" if overhead.peer else "-"
            print(line(kind, figure, f"{value:.2f}", peer), flush=True)
        if overhead.errors:
            print(f"{kind} failed: {overhead.errors[0]}", file=sys.stderr)
    if options.json:
        options.json.write_text(json.dumps(list(map(asdict, overheads)), indent=2))
    return 1 if any(overhead.errors for overhead in overheads) else 0


if __name__ == "__main__":
    sys.exit(main())
