"""Looks for cliffs: times `volume`'s field over batch sizes, table sizes and features a level."""

import argparse
import itertools
import json
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial

import torch

import ngpnet
from benchmarks.buffers import PASSES, Buffers
from benchmarks.failures import card_answers, in_new_process, noting_failure
from benchmarks.options import add_common_options, positive
from benchmarks.timing import Clock, clock_for, time_briefly
from benchmarks.workloads import read_workloads

_NOISE = 1.1  # how far beyond proportion a time may grow unflagged


@dataclass
class Series:
    """One field's times in microseconds, by the log2 of the batch size."""

    features: int
    log2_table: int
    forward: dict[int, float] = field(default_factory=dict)
    backward: dict[int, float] = field(default_factory=dict)  # forward + backward
    errors: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"F={self.features} T=2^{self.log2_table}"


def cliffs(times: dict[int, float]) -> list[int]:
    """The sizes at which the time has grown faster than the batch since the size before."""
    pairs = itertools.pairwise(sorted(times))
    return [now for last, now in pairs if times[now] > _NOISE * 2 ** (now - last) * times[last]]


def sweep(all_series: list[Series], log2_batches: list[int], device: str) -> list[Series]:
    """Fills in and prints each series. A failure is noted in its series, and the rest go on."""
    clock = clock_for(device)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        handles = [pool.submit(_prepared_field, series, device) for series in all_series]
    for done, (series, handle) in enumerate(zip(all_series, handles, strict=True), 1):
        with noting_failure(series.errors):
            _measure(series, handle, log2_batches, clock)
        for kind, times in (("fwd", series.forward), ("f+b", series.backward)):
            marked = {n: f"{t:.0f}{'!' if n in cliffs(times) else ' '}" for n, t in times.items()}
            cells = [marked.get(n, "FAILED ") for n in log2_batches]
            print(_line(f"{series.name:<11}{kind}", cells), flush=True)
        if (rest := all_series[done:]) and not card_answers(clock):
            return all_series[:done] + in_new_process(sweep, rest, log2_batches, device)
    return all_series


def _prepared_field(series: Series, device: str) -> ngpnet.Field:
    volume = read_workloads()["volume"]
    sizes = {"n_features_per_level": series.features, "log2_hashmap_size": series.log2_table}
    handle = ngpnet.Field(3, 1, volume.encoding | sizes, volume.network, device=device)
    handle.prepare(PASSES)
    return handle


def _measure(
    series: Series, handle: Future[ngpnet.Field], log2_batches: list[int], clock: Clock
) -> None:
    device = handle.result().device
    random = torch.Generator(device).manual_seed(0)
    x = torch.rand(2 ** max(log2_batches), 3, generator=random, device=device)
    buffers = Buffers(handle.result(), x)
    buffers.check_forward()
    for log2 in log2_batches:
        n = 2**log2
        with noting_failure(series.errors):
            buffers.check(n)
            series.forward[log2] = time_briefly(clock, partial(buffers.forward, n))
            series.backward[log2] = time_briefly(clock, partial(buffers.forward_and_backward, n))


def _line(name: str, cells: list[str]) -> str:
    return f"{name:<14}" + "".join(f"{cell:>8}" for cell in cells)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    for name, default, meaning in [
        ("--batches", range(8, 25), "log2 of each batch size; by default 8 to 24"),
        ("--tables", range(12, 23, 2), "log2 of each table size; by default 12, 14, ..., 22"),
        ("--features", (2, 8), "features a level; by default 2 and 8"),
    ]:
        parser.add_argument(name, type=positive, nargs="+", default=default, help=meaning)
    add_common_options(parser)
    options = parser.parse_args(argv)

    log2_batches = sorted(set(options.batches))
    print(f"Microseconds a call on {clock_for(options.device).card}, with float32 parameters.")
    print(f"! marks a time that grew over {_NOISE - 1:.0%} faster than the batch.\n")
    print(_line("rows", [f"2^{log2} " for log2 in log2_batches]), flush=True)
    wanted = [Series(*sizes) for sizes in itertools.product(options.features, options.tables)]
    results = sweep(wanted, log2_batches, options.device)

    print(f"\nCliffs: {sum(len(cliffs(s.forward) + cliffs(s.backward)) for s in results)}")
    for series in results:
        if series.errors:
            print(f"\n{series.name} failed: {series.errors[0]}", file=sys.stderr)
    if options.json:
        options.json.write_text(json.dumps([asdict(series) for series in results], indent=2))
    return 1 if any(series.errors for series in results) else 0


if __name__ == "__main__":
    sys.exit(main())
