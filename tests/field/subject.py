"""A `Field` under test, beside its reference."""

import numpy as np

import ngpnet
from tests.field.batches import random_batch
from tests.field.buffers import GuardedBuffer
from tests.reference import ReferenceField, relative_error

# Relative, in the 2-norm: a few roundings to the format.
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5}
# A third derivative of a sharp activation makes more of the rounding of its input.
THIRD_ORDER_TOLERANCES = TOLERANCES | {"float16": 4e-3, "bfloat16": 4e-2}
ROW_ALLOWANCE = 10  # times the tolerance, for the worst single row

# A batch of each regime. The large one is several chunks on the emulator, and on a GPU it is more
# than two tiles for each of up to 195 multiprocessors.
ROWS = {
    "small": {"cpu": 257, "emulator": 257, "cuda": 257},
    "large": {"cpu": 2501, "emulator": 1101, "cuda": 25013},
}


class Subject:
    """Makes calls on guarded pointers, and returns their results as a dict of float32 arrays."""

    def __init__(self, case, device, backend, tolerances=TOLERANCES):
        self.case, self.device, self.backend = case, device, backend
        self.reference = ReferenceField(*case.config)
        self.field = ngpnet.Field(
            *case.config,
            precision=case.precision,
            output_dtype=case.output_dtype,
            param_dtype=case.param_dtype,
            input_dtype=case.input_dtype,
            device=device,
        )
        assert self.field.n_params == self.reference.n_params
        assert self.field.n_output_dims == self.reference.n_output_dims
        self.tolerance = tolerances["float32" if backend == "cpu" else case.precision]

    def rows(self, size):
        """The length of a "small" or "large" batch; a number stands for itself."""
        return ROWS[size][self.backend] if size in ROWS else size

    def batch(self, size, **options):
        return random_batch(self.case, self.reference, self.rows(size), **options)

    def scratch(self, n_bytes):
        return GuardedBuffer(self.device, (n_bytes,), "uint8", odd=True)

    def forward(self, batch, **options):
        return self._call("forward", batch, (), ("y",), **options)

    def backward(self, batch, results=("dx", "dparams"), **options):
        return self._call("backward", batch, ("dy",), results, **options)

    def double_backward(
        self, batch, tangents=("ddx", "ddparams"), results=("dx", "dparams", "ddy"), **options
    ):
        inputs = tangents if results == ("ddy",) else ("dy", *tangents)
        return self._call("double_backward", batch, inputs, results, **options)

    def triple_backward(self, batch, results=("dx", "dparams", "ddy"), **options):
        inputs = ("u", "v") if results == ("ddy",) else ("dy", "u", "v")
        return self._call("triple_backward", batch, inputs, results, **options)

    def first_order(self, batch, **options):
        return self.forward(batch, **options) | self.backward(batch, **options)

    def expected_first_order(self, batch, **options):
        dx, dparams = self.reference.backward(batch.x, batch.params, batch.dy, **options)
        y = self.reference.forward(batch.x, batch.params, **options)
        return {"y": y, "dx": dx, "dparams": dparams}

    def expected_second_order(self, batch, tangents=("ddx", "ddparams"), **options):
        options |= {name: getattr(batch, name) for name in tangents}
        results = self.reference.double_backward(batch.x, batch.params, batch.dy, **options)
        return dict(zip(("dx", "dparams", "ddy"), results, strict=True))

    def expected_third_order(self, batch, **options):
        inputs = batch.x, batch.params, batch.dy, batch.u, batch.v
        results = self.reference.triple_backward(*inputs, **options)
        return dict(zip(("dx", "dparams", "ddy"), results, strict=True))

    def check_first_order(self, size, **drawing):
        self._check(self.first_order, self.expected_first_order, size, drawing)

    def check_second_order(self, size, **drawing):
        self._check(self.double_backward, self.expected_second_order, size, drawing)

    def check_third_order(self, size, **drawing):
        self._check(self.triple_backward, self.expected_third_order, size, drawing)

    def assert_close(self, results, expected):
        """Holds each result, each of its rows and each block of `dparams` to the tolerance."""
        faults = []
        for name, ours in results.items():
            tolerance = self.tolerance
            if name in ("y", "ddy"):
                tolerance = max(tolerance, TOLERANCES[self.case.output_dtype])
            if name == "dx":
                tolerance = max(tolerance, TOLERANCES[self.case.input_dtype])
            if name == "dparams":
                errors = dict(self._block_errors(ours, expected[name]))
            else:
                errors = {"all": relative_error(ours, expected[name])}
                if len(rows := _bad_rows(ours, expected[name], tolerance)):
                    faults.append(
                        f"{name} is wrong in {len(rows)} of {len(ours)} rows: {rows[:16]}"
                    )
            faults += [
                f"{name} ({k}) is off by {e:.3g}" for k, e in errors.items() if not e <= tolerance
            ]
        assert not faults, "\n".join(faults)

    def _block_errors(self, ours, expected):
        """With few rows a level's gradient can be small by chance, so the median level's counts."""
        sizes = {part: np.linalg.norm(expected[span]) for part, span in self.reference.blocks}
        levels = [part for part in sizes if "level" in part and sizes[part]]
        for part, span in self.reference.blocks:
            error = relative_error(ours[span], expected[span])
            if part in levels:
                error *= min(1, sizes[part] / np.median([sizes[level] for level in levels]))
            yield part, error

    def _check(self, run, expect, size, drawing):
        """A long batch repeats its rows with `dy` of either sign, so the reference stays cheap."""
        n, has_tables = self.rows(size), self.reference.encoding.n_params > 0
        batch = self.batch(min(n, 8191 if has_tables else 1021), **drawing)
        source = np.arange(n) % max(len(batch.x), 1)
        # With even odds a block's sum can cancel by chance, and leave mostly rounding to compare.
        factors = np.random.default_rng(0).choice([-2, 2], n, p=[0.3, 0.7])
        factors[: len(batch.x)] = 1  # so that no row's total is zero
        totals = np.bincount(source, factors)
        expected = expect(batch.weighted(totals))
        for name in expected.keys() - {"dparams"}:
            expected[name] = expected[name][source]
        expected["dx"] *= (factors / totals[source])[:, None]
        self.assert_close(run(batch.rows(source).weighted(factors)), expected)

    def _call(self, method, batch, inputs, results, *, odd=False, add_to=None, **options):
        def buffer(name, values):
            return GuardedBuffer(self.device, *self._format(name, len(batch.x)), values, odd=odd)

        read = {name: buffer(name, getattr(batch, name)) for name in ("x", "params", *inputs)}
        written = {name: buffer(name, add_to if name == "dparams" else None) for name in results}
        scratch = {name: options.pop(name) for name in ("saved", "workspace") if name in options}
        arguments = {name: guarded.ptr for name, guarded in (read | written | scratch).items()}
        if add_to is not None:
            options["accumulate"] = True
        positional = [arguments.pop("x"), arguments.pop("params")]
        positional.append(arguments.pop("y" if method == "forward" else "dy", None))
        getattr(self.field, method)(len(batch.x), *positional, **arguments, **options)
        self.field.synchronize()
        for name, guarded in read.items():
            assert guarded.is_unchanged(), f"wrote to {name}"
        for name, guarded in scratch.items():
            guarded.read(name)
        return {name: guarded.read(name) for name, guarded in written.items()}

    def _format(self, name, n):
        if name.endswith("params"):
            return (self.field.n_params,), self.case.param_dtype if name == "params" else "float32"
        if name.endswith("y"):
            return (n, self.field.n_output_dims), self.case.output_dtype
        return (n, self.case.n_input_dims), self.case.input_dtype


def _bad_rows(ours, expected, tolerance):
    sizes = np.linalg.norm(expected, axis=1)
    typical = np.linalg.norm(sizes) / max(len(sizes), 1) ** 0.5
    allowed = ROW_ALLOWANCE * tolerance * np.maximum(sizes, typical)
    return np.flatnonzero(~(np.linalg.norm(ours - expected, axis=1) <= allowed))


def assert_same_bits(results, others):
    assert results.keys() == others.keys()
    for name, values in results.items():
        differing = np.argwhere(values.view(np.uint32) != others[name].view(np.uint32))
        assert not len(differing), f"{len(differing)} values of {name} differ, from {differing[0]}"
