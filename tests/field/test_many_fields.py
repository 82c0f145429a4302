"""A call on many fields gives what a call on each would."""

from dataclasses import replace

import numpy as np
import pytest

import ngpnet
from ngpnet import DeviceArray
from tests.emulator import emulated_card
from tests.extensions.table import Table
from tests.field.batches import random_params
from tests.field.buffers import GuardedBuffer
from tests.field.cases import (
    BARE_NETWORK,
    DEEP_FIELD,
    LARGE_GRID,
    VOLUME_FIELD,
    Case,
    formula,
    grid,
    mlp,
    over,
    planes,
)
from tests.field.subject import TOLERANCES, Subject, assert_same_bits
from tests.reference import relative_error

TINY = Case("tiny", 3, grid(2, 4, 8), mlp(16, 1), 2, "sm_90")
# Odd sizes leave every other field's buffers aligned only to their elements.
RAGGED = Case("ragged", 3, grid(2, 1), mlp(16, 1, bias=True), 3, None, "float32", *["float16"] * 3)
WIDE = Case("wide", 3, formula("Frequency", n_frequencies=2), mlp(256, 2, "Softplus"), 2)
PLANES = Case("planes", 4, planes("Product"))
STOCHASTIC = Case("stochastic", 2, grid(stochastic_interpolation=True))
RESULTS = {
    "forward": ("y",),
    "backward": ("dx", "dparams"),
    "double_backward": ("dx", "dparams", "ddy"),
    "triple_backward": ("dx", "dparams", "ddy"),
}
INPUTS = {
    "forward": (),
    "backward": ("dy",),
    "double_backward": ("dy", "ddx", "ddparams"),
    "triple_backward": ("dy", "u", "v"),
}
USUAL = list(RESULTS)[:3]


class Fields:
    """Random buffers for `count` fields of `n` rows."""

    def __init__(self, subject, count, n):
        self.subject, self.count, self.n, rng = subject, count, n, np.random.default_rng(0)
        self.values = {
            name: rng.random((count, *subject._format(name, n)[0]))
            for name in ("x", "dy", "ddx", "u", "v")
        }
        for name in ("params", "ddparams"):
            weights = [random_params(subject.reference, rng) for _ in range(count)]
            self.values[name] = np.stack(weights)

    def run(self, method, fields=slice(None), limits=None, **options):
        subject, count = self.subject, len(range(self.count)[fields])

        def buffer(name, values=None):
            shape, dtype = subject._format(name, self.n)
            return GuardedBuffer(subject.device, (count, *shape), dtype, values)

        read = {k: buffer(k, self.values[k][fields]) for k in ("x", "params", *INPUTS[method])}
        written = {name: buffer(name) for name in RESULTS[method]}
        if limits is not None:
            limit = DeviceArray.from_numpy(np.int32(limits)[fields], subject.device)
            options["row_limit"] = limit.ptr
        pointers = {name: guarded.ptr for name, guarded in (read | written).items()}
        getattr(subject.field, method)(self.n, **pointers, n_fields=count, **options)
        subject.field.synchronize()
        return {name: guarded.read(name) for name, guarded in written.items()}

    def one_by_one(self, method, **options):
        each = [self.run(method, slice(i, i + 1), **options) for i in range(self.count)]
        return {name: np.concatenate([one[name] for one in each]) for name in each[0]}

    def scratch(self, size):
        self.held = [*getattr(self, "held", []), self.subject.scratch(size)]
        return self.held[-1].ptr


def assert_close(results, expected, case):
    """Field by field. What a call leaves unwritten is NaN."""
    for name, values in results.items():
        assert (np.isnan(values) == np.isnan(expected[name])).all(), name
        for ours, theirs in zip(np.nan_to_num(values), np.nan_to_num(expected[name]), strict=True):
            tolerance = max(TOLERANCES[case.precision], TOLERANCES[case.output_dtype])
            assert not (ours - theirs).any() or relative_error(ours, theirs) <= tolerance, name


OTHERS = (RAGGED, WIDE, PLANES, STOCHASTIC, replace(DEEP_FIELD, card=None))


@pytest.mark.parametrize("size", ["small", "large"])
@over(VOLUME_FIELD, BARE_NETWORK, replace(LARGE_GRID, card=None), *OTHERS)
def test_a_few_fields_have_the_bits_of_their_own_calls(subject, size):
    fields = Fields(subject, 2, subject.rows(size) - 200)
    for method in USUAL:
        results = fields.run(method, seed=5)
        assert all(np.isfinite(values).all() for values in results.values())
        assert_same_bits(results, fields.one_by_one(method, seed=5))


@over(TINY, replace(VOLUME_FIELD, card=None), *OTHERS)
def test_a_crowd_with_its_limits_saved_and_workspace(case, device, backend):
    if backend == "emulator":
        device = emulated_card(case.card, multiprocessors=24, chunk_rows=2048)
    subject, n = Subject(case, device, backend), 1100
    limits = [n + 5, -3, 65] + [n - 1] * (30 if backend == "cuda" else 0)
    fields, field = Fields(subject, len(limits), n), subject.field
    options = {
        "saved": fields.scratch(field.saved_bytes(n, len(limits))),
        "workspace": fields.scratch(field.workspace_bytes(n, n_fields=len(limits))),
    }
    for method in USUAL[: 2 if backend == "emulator" else None]:
        results = fields.run(method, limits=limits, **options)
        for name in results.keys() - {"dparams"}:
            assert np.isfinite(results[name]).all(axis=2).sum(axis=1)[:3].tolist() == [n, 0, 65]
        assert_close(results, fields.one_by_one(method, limits=limits), case)
    for guarded in fields.held:
        guarded.read("scratch")


@over(replace(TINY, network=mlp(16, 1, "Tanh"), card=None))
def test_the_third_order_takes_fields_and_limits(case, subject):
    fields, limits = Fields(subject, 20, 130), [130, 0, 65, 200] * 5
    results = fields.run("triple_backward", limits=limits)
    assert np.isfinite(results["ddy"]).all(axis=2).sum(axis=1)[:4].tolist() == [130, 0, 65, 130]
    assert_close(results, fields.one_by_one("triple_backward", limits=limits), case)


@over(VOLUME_FIELD)
def test_one_fields_nan_stays_in_that_field(subject):
    fields = Fields(subject, 3, 40)
    expected = fields.run("backward")
    fields.values["dy"][1, 7] = fields.values["params"][1, 0] = np.nan
    results = fields.run("backward")
    assert np.isnan(results["dparams"][1]).any()
    assert_same_bits(*({k: v[::2] for k, v in each.items()} for each in (results, expected)))


@over(replace(TINY, card=None))
def test_the_c_table_takes_many_fields(subject):
    fields, field, limits = Fields(subject, 3, 70), subject.field, [70, 0, 9]
    expected = fields.run("backward", limits=limits)
    field.prepare("backward")
    subject.field = table = Table(field)
    assert table.size("saved_bytes_of_fields", 70, 3) == field.saved_bytes(70, 3)
    size = table.size("workspace_bytes_of_fields", 70, 3)
    assert size == field.workspace_bytes(70, "backward", n_fields=3)
    options = {"workspace": fields.scratch(size), "workspace_bytes": size}
    assert_same_bits(fields.run("backward", limits=limits, **options), expected)


def test_arrays_have_an_axis_of_fields_which_one_field_may_lack():
    field = ngpnet.Field(*TINY.config, device="cpu")
    params = np.stack([field.initial_params(seed) for seed in range(2)])
    x, y = np.random.default_rng(0).random((2, 5, 3), np.float32), np.zeros((3, 5, 2), np.float32)
    field.forward(5, x, params, y[:2], n_fields=2, row_limit=np.int32([5, 3]))
    field.forward(5, x[1], params[1:], y[2], row_limit=np.int32([3]))
    assert y[1, :3].all() and not y[1, 3:].any() and (y[1] == y[2]).all()
    field.forward(5, x[:0], params[:0], y[:0], n_fields=0)

    good = {"n": 5, "x": x, "params": params, "y": y[:2], "n_fields": 2}
    for change, error, message in [
        ({"n_fields": -1}, ValueError, "n_fields is -1"),
        ({"n_fields": 2.0}, TypeError, "n_fields must be an integer"),
        ({"n": 2**40}, ValueError, f"must be from 0 to {2**39}"),
        ({"params": params[0]}, ValueError, rf"must have \(2, {field.n_params}\)"),
        ({"row_limit": np.int32([5])}, ValueError, r"row_limit has shape \(1,\)"),
        ({"row_limit": np.int64([5, 5])}, TypeError, "row_limit has dtype int64"),
        ({"row_limit": 5}, ValueError, "row_limit points to"),
        ({"y": x[1].ctypes.data}, ValueError, "y overlaps x"),
    ]:
        with pytest.raises(error, match=message):
            field.forward(**good | change)


def test_calls_without_work_zero_every_field(device):
    field = ngpnet.Field(*TINY.config, device=device)
    dparams = GuardedBuffer(device, (3, field.n_params), "float32")
    field.backward(0, None, None, None, dparams=dparams.ptr, n_fields=3)
    field.synchronize()
    assert not dparams.read("dparams").any()
