"""Times many small fields in one call, against one field with as many rows and a call for each."""

import argparse
import json
import sys
from collections.abc import Callable

import numpy as np

import ngpnet
from benchmarks.cases import WrongResultError
from benchmarks.options import add_common_options, positive
from benchmarks.timing import clock_for, time_briefly
from benchmarks.workloads import ADAM, Floats, read_workloads
from ngpnet import DeviceArray

LOG2_TABLE, TOLERANCE = 10, 1e-2
ALLOWED_RATIO, BYTES_PER_MICROSECOND = 3, 2e6
# For each parameter. A step reads and writes the weight, its gradient, two moments and a count.
MOVED_BYTES = {"forward": 4, "step": 2 * (4 + 4 + 4 + 4 + 2)}


class Fields:
    """The buffers and the optimizer of as many fields as `params` has rows."""

    def __init__(self, field: ngpnet.Field, params: Floats, x: Floats, dy: Floats) -> None:
        self.field, (self.count, self.n, _) = field, x.shape
        values = {"params": params, "dparams": params, "x": x, "y": dy, "dy": dy}
        self.arrays = {k: DeviceArray.from_numpy(v, field.device) for k, v in values.items()}
        size = field.saved_bytes(self.n, self.count)
        self.arrays["saved"] = DeviceArray(size, "uint8", field.device)
        self.at = {name: array.ptr for name, array in self.arrays.items()}
        self.optimizer = ngpnet.Optimizer(field, ADAM, self.count)

    def forward(self, saved: int = 0) -> None:
        at = self.at
        self.field.forward(self.n, at["x"], at["params"], at["y"], n_fields=self.count, saved=saved)

    def step(self) -> None:
        x, params, dy, dparams = (self.at[name] for name in ("x", "params", "dy", "dparams"))
        saved = self.at["saved"]
        self.forward(saved)
        self.field.backward(
            self.n, x, params, dy, dparams=dparams, n_fields=self.count, saved=saved
        )
        self.optimizer.step(params, dparams)


def check(together: Fields, separate: list[Fields]) -> None:
    for fields in (together, *separate):
        fields.step()
    for name in ("y", "dparams"):
        for ours, alone in zip(together.arrays[name].numpy(), separate, strict=True):
            theirs = alone.arrays[name].numpy()[0]
            if not (error := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) <= TOLERANCE:
                raise WrongResultError(
                    f"a field's {name} differs from its own call's by {error:.3g}"
                )


def calls(method: str, all_fields: list[Fields]) -> Callable[[int], object]:
    methods = [getattr(fields, method) for fields in all_fields]
    return lambda _: [each() for each in methods]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fields", description=__doc__)
    parser.add_argument("--fields", type=positive, default=256, help="default: %(default)s")
    parser.add_argument("--rows", type=positive, default=1024, help="a field; default: %(default)s")
    add_common_options(parser)
    options = parser.parse_args(argv)

    n_inputs, n_outputs, grid, network = read_workloads()["small"].field_arguments
    grid = grid | {"log2_hashmap_size": LOG2_TABLE}
    field = ngpnet.Field(n_inputs, n_outputs, grid, network, device=options.device)
    random, shape = np.random.default_rng(0), (options.fields, options.rows)
    params = random.uniform(-0.2, 0.2, (options.fields, field.n_params)).astype(np.float32)
    x, dy = (random.random((*shape, width), np.float32) for width in (n_inputs, n_outputs))
    subjects = {
        "together": [Fields(field, params, x, dy)],
        "one": [
            Fields(field, params[:1], x.reshape(1, -1, n_inputs), dy.reshape(1, -1, n_outputs))
        ],
        "separate": [
            Fields(field, *own) for own in zip(*(a[:, None] for a in (params, x, dy)), strict=True)
        ],
    }
    try:
        check(subjects["together"][0], subjects["separate"])
    except WrongResultError as error:
        print(f"FAILED: {error}")
        return 1

    clock, rows = clock_for(options.device), {}
    print(f"Microseconds on {clock.card}, for {options.fields} fields of {options.rows} rows.\n")
    print(f"{'':<9}" + "".join(f"{name:>11}" for name in (*subjects, "allowed")))
    for method, moved in MOVED_BYTES.items():
        row = {}
        for name, all_fields in subjects.items():
            (call := calls(method, all_fields))(0)
            row[name] = time_briefly(clock, call)
        row["allowed"] = ALLOWED_RATIO * row["one"] + moved * params.size / BYTES_PER_MICROSECOND
        print(f"{method:<9}" + "".join(f"{time:>11.1f}" for time in row.values()), flush=True)
        rows[method] = row
    if options.json:
        options.json.write_text(json.dumps({"card": clock.card, "rows": rows}, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
