"""Times inference and training steps, after checking each against the CPU back end."""

import argparse
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.cases import KINDS
from benchmarks.kernels import can_profile
from benchmarks.peer import RECORDED
from benchmarks.report import geometric_means, kernel_lines
from benchmarks.run import Run
from benchmarks.workloads import read_workloads
from ngpnet.dtypes import FLOAT_TYPES


def main(argv: list[str] | None = None) -> int:
    known = read_workloads()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"workloads; by default {', '.join(known)}")
    parser.add_argument("--kind", action="append", choices=KINDS, help="time only this kind of row")
    parser.add_argument("--batch", type=int, help="rows a call, in place of each workload's own")
    parser.add_argument("--precision", choices=FLOAT_TYPES, default="float16", help="ours alone")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default the GPU if there is one")
    parser.add_argument("--recorded", action="store_true", help="do not time tinycudann itself")
    parser.add_argument(
        "--kernels", action="store_true", help="also time each kernel (needs torch)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no workload is called {unknown[0]}; choose from {', '.join(known)}")
    if options.batch is not None and options.batch < 1:
        parser.error(f"--batch is {options.batch}, but must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no directory {options.json.parent}")

    workloads = [known[name] for name in options.names or known]
    workloads = [replace(each, batch=options.batch or each.batch) for each in workloads]
    run = Run(options.device, live_peer=not options.recorded, precision=options.precision)
    print(run.introduction())
    kernels = options.kernels and run.device != "cpu" and can_profile()
    if options.kernels and not kernels:
        print("WARNING: --kernels needs a GPU and a CUDA build of torch, so it is skipped.")
    print(f"\n{run.table.header()}", flush=True)
    rows = run.measure(workloads, options.kind or list(KINDS), kernels)

    means = geometric_means([row for row in rows if not known[row.workload].repeats])
    for kind, ratios in means.items():
        print(run.table.mean(kind, ratios))
    for row in rows:
        if row.kernels:
            print(f"\n{kernel_lines(row)}")
        for error in row.errors:
            print(f"\n{row.workload} {row.kind} failed: {error}", file=sys.stderr)
    if options.json:
        results = {
            "card": run.clock.card,
            "recorded": {key: RECORDED[key] for key in ("version", "card", "software")},
            "rows": [asdict(row) | {"ratios": row.ratios} for row in rows],
            "geometric_means": means,
        }
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    return 1 if any(row.errors for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
