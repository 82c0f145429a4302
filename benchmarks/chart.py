"""Draws the ratios in a results file of `python -m benchmarks --json`. Needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

KINDS = {"inference": ("inference", "#8fb8de"), "step": ("training step", "#1f4e79")}
BAR_WIDTH = 0.4


def _ratio(kind: str, ratios: dict[str, float]) -> float:
    """The peer's own trainer has no Python binding, so a step's time is always the recorded one."""
    return ratios["measured" if kind == "inference" and "measured" in ratios else "recorded"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    rows = [row for row in results["rows"] if row["kind"] in KINDS]
    ratios = {(row["workload"], row["kind"]): _ratio(row["kind"], row["ratios"]) for row in rows}
    names = list(dict.fromkeys(name for name, _ in ratios))

    figure = Figure(figsize=(10.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for i, (kind, (label, colour)) in enumerate(KINDS.items()):
        places = [place + (i - 0.5) * BAR_WIDTH for place in range(len(names))]
        heights = [ratios[name, kind] for name in names]
        bars = axes.bar(places, heights, BAR_WIDTH, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.axhline(1, color="#c0392b", linewidth=1, label="tiny-cuda-nn")
    axes.set_xticks(range(len(names)), names)
    axes.set_ylabel("times as fast")
    axes.set_title(f"ngpnet against {results['recorded']['version']}, on {results['card']}", pad=12)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3)
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
