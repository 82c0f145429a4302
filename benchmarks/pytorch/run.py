"""One run: prepare every shape in parallel, then check and time their rows one at a time."""

import os
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from benchmarks.failures import card_answers, in_new_process, noting_failure
from benchmarks.peer import RECORDED, peer_if_usable
from benchmarks.pytorch.nothing import Nothing
from benchmarks.pytorch.peer import measured_time, recorded_time
from benchmarks.pytorch.shapes import Batch, Shape
from benchmarks.pytorch.subject import Subject
from benchmarks.pytorch.work import KINDS, Eager, Graphs
from benchmarks.report import Row, Table
from benchmarks.timing import Clock, EventClock, HostClock, time_call
from benchmarks.workloads import N_BATCHES


class Run:
    def __init__(self, device: str, live_peer: bool) -> None:
        self.device = device
        self.clock: Clock = HostClock()
        self.stream: Any = None
        self.tcnn = peer_if_usable(device) if live_peer else None
        self.callers = {"": Eager}  # by the suffix of a row's kind
        if device != "cpu":
            torch.cuda.set_device(device)
            self.stream = torch.cuda.Stream()
            self.clock = EventClock(torch.cuda.current_device(), self.stream.cuda_stream)
            self.callers["/graph"] = Graphs
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        self.table = Table(["recorded", "measured"] if self.tcnn else ["recorded"])

    def introduction(self) -> str:
        lines = [
            f"Microseconds a call on {self.clock.card}, through PyTorch {torch.__version__}. "
            "A ratio above 1 means ngpnet is faster.",
            f"recorded: the PyTorch modules of {RECORDED['version']}, on {RECORDED['card']}.",
            "measured: the same, in this run." if self.tcnn else "It is not measured in this run.",
            "backward is forward + backward. /graph replays a CUDA graph; the peer stays eager.",
            "nothing is an autograd function that launches no kernel: PyTorch's own host time.",
        ]
        if self.clock.card != RECORDED["card"]:
            lines.append("WARNING: this is not the recorded card, so recorded ratios mean little.")
        return "\n".join(lines)

    def measure_nothing(self, kinds: list[str]) -> list[Row]:
        shape = Shape("nothing", 3, 1, {}, {}, 256, "uniform")
        rows = [Row(shape.name, kind, shape.batch) for kind in kinds]
        for row in rows:
            with noting_failure(row.errors), torch.cuda.stream(self.stream):
                batches = [shape.draw(index, self.device) for index in range(N_BATCHES)]
                work = KINDS[row.kind](Nothing(self.device))
                row.microseconds = time_call(self.clock, Eager(work, batches))
            print(self.table.row(row), flush=True)
        return rows

    def measure(self, shapes: list[Shape]) -> list[Row]:
        """Prints each row as it is known. A failure is noted in its row, and the rest go on."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            subjects = [pool.submit(Subject, shape, self.device) for shape in shapes]

        rows: list[Row] = []
        for done, shape in enumerate(shapes, 1):
            rows += self._measure_shape(shape, subjects.pop(0))
            if shapes[done:] and not card_answers(self.clock):
                print("A fault has spoilt the CUDA context. The rest get a process each:")
                return rows + [row for each in shapes[done:] for row in self._retry(each)]
        return rows

    def _measure_shape(self, shape: Shape, subject: Future[Subject]) -> list[Row]:
        rows = []
        batches: list[Batch] = []
        for kind in shape.kinds:
            peer: dict[str, float] = {}
            for suffix, caller in self.callers.items():
                row = Row(shape.name, kind + suffix, shape.batch, peer=peer)
                with noting_failure(row.errors), torch.cuda.stream(self.stream):
                    self._synchronize()
                    batches = batches or subject.result().batches()
                    call = caller(KINDS[kind](subject.result().module), batches)
                    subject.result().check(kind, call)
                    row.microseconds = time_call(self.clock, call)
                    if not peer:
                        self._add_peers(shape, kind, batches, peer)
                print(self.table.row(row), flush=True)
                rows.append(row)
        return rows

    def _synchronize(self) -> None:
        """Subjects were prepared on the default stream, which ours does not wait for."""
        if self.stream is not None:
            torch.cuda.synchronize()

    def _add_peers(
        self, shape: Shape, kind: str, batches: list[Batch], peer: dict[str, float]
    ) -> None:
        if recorded := recorded_time(shape, kind):
            peer["recorded"] = recorded
        if self.tcnn:
            peer["measured"] = measured_time(self.tcnn, self.clock, shape, kind, batches)

    def _retry(self, shape: Shape) -> list[Row]:
        lost = Row(shape.name, "+".join(shape.kinds), shape.batch)
        with noting_failure(lost.errors):
            return in_new_process(_measure_alone, self.device, bool(self.tcnn), shape)
        return [lost]


def _measure_alone(device: str, live_peer: bool, shape: Shape) -> list[Row]:
    return Run(device, live_peer).measure([shape])
