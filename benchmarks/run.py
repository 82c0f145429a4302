"""One run: prepare every case in parallel, then check and time them one at a time."""

import os
from concurrent.futures import ThreadPoolExecutor

import ngpnet
from benchmarks.cases import KINDS
from benchmarks.failures import card_answers, in_new_process, noting_failure
from benchmarks.kernels import profile_call
from benchmarks.peer import RECORDED, LivePeer
from benchmarks.report import Row, Table
from benchmarks.timing import Clock, EventClock, HostClock, time_call
from benchmarks.workloads import Workload, read_workloads


class Run:
    def __init__(self, device: str | None, live_peer: bool, precision: str = "float16") -> None:
        self.precision = precision
        self.clock: Clock = HostClock()
        self.peer: LivePeer | None = None
        with ngpnet.Field(1, encoding={"otype": "Identity"}, device=device) as field:
            self.device = str(field.device)
            if self.device != "cpu":
                ordinal = int(self.device.partition(":")[2] or 0)
                self.clock = EventClock(ordinal, field.stream.__cuda_stream__()[1])
                self.peer = _live_peer(ordinal) if live_peer else None
        self.table = Table(["recorded", "measured"] if self.peer else ["recorded"])

    def introduction(self) -> str:
        lines = [
            f"Microseconds a call on {self.clock.card}. A ratio above 1 means ngpnet is faster.",
            f"recorded: the C++ API of {RECORDED['version']}, on {RECORDED['card']}.",
            "Its eikonal step is its Encoding into a torch.nn MLP, and has no optimizer.",
            f"measured: tinycudann, in this run. {self.peer.description}"
            if self.peer
            else "tiny-cuda-nn is not measured in this run.",
        ]
        if self.clock.card != RECORDED["card"]:
            lines.append("WARNING: this is not the recorded card, so recorded ratios mean little.")
        return "\n".join(lines)

    def measure(self, workloads: list[Workload], kinds: list[str], kernels: bool) -> list[Row]:
        """Prints each row as it is known. A failure is noted in its row, and the rest go on."""
        jobs = [(w, Row(w.name, k, w.batch)) for w in workloads for k in kinds if KINDS[k].suits(w)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            cases = [
                pool.submit(KINDS[row.kind], workload, self.device, self.precision)
                for workload, row in jobs
            ]

        for (workload, row), case in zip(jobs, cases, strict=True):
            with noting_failure(row.errors):
                case.result().check()
                row.microseconds = time_call(self.clock, case.result().call)
                self._add_peers(workload, row)
            print(self.table.row(row), flush=True)
        rows = [row for _, row in jobs]

        # Profiling comes last, because the profiler slows every later launch.
        for row, case in zip(rows, cases, strict=True):
            if kernels and row.microseconds is not None:
                with noting_failure(row.errors):
                    row.kernels = profile_call(self.clock, case.result().call)

        if len(jobs) > 1 and not card_answers(self.clock):
            print("A fault has spoilt the CUDA context. Each failed row gets a process of its own:")
            return [self._retry(w, row, kernels) if row.errors else row for w, row in jobs]
        return rows

    def _retry(self, workload: Workload, row: Row, kernels: bool) -> Row:
        arguments = self.device, self.peer is not None, self.precision, workload, row.kind, kernels
        with noting_failure(row.errors):
            return in_new_process(_measure_alone, *arguments)
        return row

    def _add_peers(self, workload: Workload, row: Row) -> None:
        if workload == read_workloads().get(workload.name):
            recorded = RECORDED["microseconds"].get(workload.name, {})
            if row.kind in recorded:
                row.peer["recorded"] = recorded[row.kind]
        if self.peer and row.kind in self.peer.kinds:
            row.peer["measured"] = self.peer.time(workload, row.kind)


def _measure_alone(
    device: str, live_peer: bool, precision: str, workload: Workload, kind: str, kernels: bool
) -> Row:
    return Run(device, live_peer, precision).measure([workload], [kind], kernels)[0]


def _live_peer(ordinal: int) -> LivePeer | None:
    try:
        return LivePeer(ordinal)
    except (ImportError, OSError) as error:
        print(f"tinycudann does not import: {error}")
        return None
