"""Times bare MLPs through PyTorch, against `torch.nn` and `tinycudann` in the same run."""

import argparse
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.failures import noting_failure
from benchmarks.networks.shapes import KNOWN, PRECISIONS, sampled
from benchmarks.networks.subject import Subject
from benchmarks.networks.work import KINDS
from benchmarks.options import add_common_options, positive
from benchmarks.peer import peer_if_usable
from benchmarks.report import Row, Table, conclude
from benchmarks.timing import Clock, EventClock, HostClock, time_briefly

RIVALS = ["torch.nn", "autocast", "tinycudann"]


class Timer:
    """With `graphs`, it replays the work from a CUDA graph, which leaves the host's time out."""

    def __init__(self, device: str, graphs: bool) -> None:
        self.clock: Clock = HostClock()
        self.stream: Any = None
        self.graphs = graphs
        if device != "cpu":
            torch.cuda.set_device(device)
            torch.cuda.synchronize()  # the subjects were made on the default stream
            self.stream = torch.cuda.Stream()
            self.clock = EventClock(torch.cuda.current_device(), self.stream.cuda_stream)

    def __call__(self, work: Callable[[], object]) -> float:
        work()
        if self.graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self.stream):
                work()
            work = graph.replay
            work()
        return time_briefly(self.clock, lambda _: work())


def measure(row: Row, kind: str, subject: Subject, timer: Timer, tcnn: Any) -> None:
    x, dy = subject.draw(row.batch)
    subject.check(kind, x, dy)
    row.microseconds = timer(partial(subject.ours(dy), kind, x))
    for name, rival in subject.rivals(dy, tcnn):
        time = timer(partial(rival, kind, x))
        row.peer[name] = min(time, row.peer.get(name, time))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.networks", description=__doc__)
    parser.add_argument("--sample", type=positive, metavar="N", help="time N random shapes instead")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--graphs", action="store_true", help="replay all work from CUDA graphs")
    parser.add_argument("--batch", type=positive, help="rows a call, in place of each shape's own")
    add_common_options(parser)
    options = parser.parse_args(argv)
    if options.graphs and options.device == "cpu":
        parser.error("--graphs needs a GPU")

    shapes = [
        replace(shape, precision=precision, batch=options.batch or shape.batch)
        for shape in (map(sampled, range(options.sample)) if options.sample else KNOWN)
        for precision in options.precisions
    ]
    kinds = {shape: [kind for kind in shape.kinds if kind in options.kinds] for shape in shapes}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        subjects = {s: pool.submit(Subject, s, kinds[s], options.device) for s in shapes}

    timer = Timer(options.device, options.graphs)
    tcnn = None if options.graphs else peer_if_usable(options.device)
    table = Table(RIVALS)
    print(f"Microseconds a call on {timer.clock.card}, through PyTorch {torch.__version__}.")
    print(f"Beside float16, torch.nn may use TF32.\n\n{table.header()}", flush=True)
    rows = []
    for shape, subject in subjects.items():
        for kind in kinds[shape]:
            rows.append(row := Row(shape.name, f"{kind}/{shape.precision[-2:]}", shape.batch))
            with noting_failure(row.errors), torch.cuda.stream(timer.stream):
                measure(row, kind, subject.result(), timer, tcnn)
            print(table.row(row), flush=True)
    n_slower = sum(min(row.ratios.values(), default=1) < 1 for row in rows)
    print(f"\n{n_slower} of {len(rows)} rows are slower than a rival.")
    return conclude(rows, options.json)


if __name__ == "__main__":
    sys.exit(main())
