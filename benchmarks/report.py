"""The results, as a table and as JSON."""

import json
import statistics
import sys
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.kernels import KernelTime


@dataclass
class Row:
    workload: str
    kind: str
    batch: int
    microseconds: float | None = None  # None if it failed or gave a wrong result
    peer: dict[str, float] = field(default_factory=dict)  # the rivals' times, by their source
    kernels: list[KernelTime] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def ratios(self) -> dict[str, float]:
        """How many times faster than each of the peer's times this is."""
        ours = self.microseconds
        return {source: theirs / ours for source, theirs in self.peer.items()} if ours else {}


def geometric_means(rows: list[Row]) -> dict[str, dict[str, float]]:
    """The mean ratio by kind and source, where every row of that kind has one."""
    by_kind: dict[str, list[dict[str, float]]] = defaultdict(list)
    for row in rows:
        by_kind[row.kind].append(row.ratios)
    return {
        kind: {
            source: statistics.geometric_mean(each[source] for each in ratios)
            for source in ratios[0]
            if all(source in each for each in ratios)
        }
        for kind, ratios in by_kind.items()
    }


class Table:
    """Lines of text with two columns for each source of the peer's times."""

    def __init__(self, sources: list[str]) -> None:
        self.sources = sources

    def header(self) -> str:
        return self._line("workload", "kind", "ngpnet us", {s: (s, "ratio") for s in self.sources})

    def row(self, row: Row) -> str:
        ours = "FAILED" if row.microseconds is None else f"{row.microseconds:.1f}"
        peers = {s: (f"{row.peer[s]:.1f}", f"{ratio:.2f}x") for s, ratio in row.ratios.items()}
        return self._line(row.workload, row.kind, ours, peers)

    def mean(self, kind: str, ratios: dict[str, float]) -> str:
        peers = {source: ("", f"{ratio:.2f}x") for source, ratio in ratios.items()}
        return self._line("geometric mean", kind, "", peers)

    def _line(self, workload: str, kind: str, ours: str, peers: dict[str, tuple[str, str]]) -> str:
        cells = ["{:>11}{:>8}".format(*peers.get(source, ("", "-"))) for source in self.sources]
        return f"{workload:<18}{kind:<16}{ours:>10}{''.join(cells)}"


def conclude(rows: list[Row], path: Path | None) -> int:
    """Says why rows failed, writes all to `path` as JSON, and returns the exit status."""
    failed = [row for row in rows if row.errors]
    for row in failed:
        print(f"\n{row.workload} {row.kind} failed: {row.errors[0]}", file=sys.stderr)
    if path:
        path.write_text(json.dumps([asdict(row) for row in rows], indent=2))
    return 1 if failed else 0


def kernel_lines(row: Row) -> str:
    total = sum(kernel.launches * kernel.microseconds for kernel in row.kernels)
    lines = [f"  {k.launches:5g} x {k.microseconds:8.1f} us  {k.name}" for k in row.kernels]
    return "\n".join([f"{row.workload} {row.kind}: {total:.1f} us in kernels", *lines])
