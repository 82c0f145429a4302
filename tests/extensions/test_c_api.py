"""The C table: its results, its errors and its lifetime."""

import ctypes
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import ngpnet
from ngpnet import Pass
from tests.extensions.table import (
    CUDA_ERROR,
    INVALID_ARGUMENT,
    NOT_PREPARED,
    OUT_OF_MEMORY,
    Table,
    TableError,
    caller,
)
from tests.field.buffers import GuardedBuffer
from tests.field.cases import DEEP_FIELD, IMAGE_FIELD, VOLUME_FIELD, Case, grid, mlp, over
from tests.field.graphs import RADIANCE_FIELD
from tests.field.subject import Subject, assert_same_bits
from tests.runtime.recording import Recorder

SMALL = Case("small", 3, grid(stochastic_interpolation=True), mlp(16, 1, "Tanh"), 2)
WIDE = Case("wide", 3, grid(), mlp(256, 2, bias=True), 4)
FULL_PASSES = (
    Pass("forward"),
    Pass("backward", dx=True, dparams=True),
    Pass("double_backward", False, True, True, True, True, True),
)


def through_table(case, device, backend, passes=None):
    """A subject that calls the table, and the field that the table belongs to."""
    subject = Subject(case, device, backend)
    field = subject.field
    field.prepare(passes)
    subject.field = Table(field)
    return subject, field


@pytest.fixture
def pair():
    return through_table(SMALL, "cpu", "cpu")


def test_the_table_describes_its_field():
    field = ngpnet.Field(
        *SMALL.config, output_dtype="float16", param_dtype="bfloat16", device="cpu"
    )
    facts = (ctypes.c_int64 * 8)()
    caller().describe(ctypes.c_void_p(field.c_api), facts)
    assert list(facts) == [True, 3, 2, field.n_params, 0, 1, -1, 2]


@pytest.mark.parametrize("n", [0, 1, 300])
@pytest.mark.parametrize("options", [{}, {"seed": 7}, {"active_levels": 0}, {"active_levels": 2}])
def test_it_gives_the_same_bits_as_python(pair, n, options):
    (ours, _field), python = pair, Subject(SMALL, "cpu", "cpu")
    batch, members = python.batch(n), options | {"limit_levels": "active_levels" in options}
    for method, more in [
        ("first_order", {}),
        ("backward", {"add_to": batch.ddparams}),
        ("double_backward", {}),
        ("double_backward", {"tangents": ("ddx",), "results": ("ddy",)}),
        ("double_backward", {"tangents": ()}),
    ]:
        expected = getattr(python, method)(batch, **more, **options)
        assert_same_bits(getattr(ours, method)(batch, **more, **members), expected)


@over(VOLUME_FIELD, *(replace(case, card=None) for case in (IMAGE_FIELD, DEEP_FIELD, WIDE)))
@pytest.mark.parametrize("size", ["small", "large"])
def test_rows_from_the_limit_on_take_no_part(case, device, backend, size):
    subject, _field = through_table(case, device, backend, FULL_PASSES)
    n, distinct = subject.rows(size), subject.batch(257)
    passes = [
        (subject.first_order, subject.expected_first_order),
        (subject.double_backward, subject.expected_second_order),
    ]
    # On the emulator, these fall in a large batch's first chunk, at its end, and in its second.
    for limit in (-3, 0, 70, *([512, n - 500] if size == "large" else []), n + 9):
        live, source = min(max(limit, 0), n), np.arange(n) % 257
        batch = distinct.rows(source)
        batch.x[live:] = batch.dy[live:] = batch.ddx[live:] = np.nan
        counts = np.bincount(source[:live], minlength=257)
        on_device = ngpnet.DeviceArray.from_numpy(np.array([limit], np.int32), device)
        for run, expect in passes:
            results = run(batch, row_limit=on_device.ptr)
            expected = expect(distinct.weighted(counts))
            expected["dx"] /= np.maximum(counts, 1)[:, None]
            for name in results.keys() - {"dparams"}:
                assert (results[name][live:].view(np.int32) == -1).all(), f"wrote to {name}"
                results[name], expected[name] = results[name][:live], expected[name][source[:live]]
            if live:
                subject.assert_close(results, expected)
            else:
                assert not results["dparams"].any()


@over(VOLUME_FIELD)
def test_saved_and_workspace_change_nothing(case, device, backend):
    passes = [Pass("forward", saved=True), Pass("backward", saved=True, dparams=True)]
    subject, field = through_table(case, device, backend, [*passes, Pass("backward", dparams=True)])
    n = subject.rows("large")
    batch = subject.batch(257).rows(np.arange(n) % 257)
    limit = ngpnet.DeviceArray.from_numpy(np.array([n - 500], np.int32), device)
    members = {"row_limit": limit.ptr}
    expected = subject.backward(batch, ("dparams",), **members)
    for name in ("saved", "workspace"):
        members[f"{name}_bytes"] = subject.field.size(f"{name}_bytes", n)
        members[name] = subject.scratch(members[f"{name}_bytes"])
    assert members["saved_bytes"] == field.saved_bytes(n)
    assert members["workspace_bytes"] >= field.workspace_bytes(n, passes)
    subject.forward(batch, **members)
    assert_same_bits(subject.backward(batch, ("dparams",), **members), expected)


@over(replace(RADIANCE_FIELD, card=None))
def test_a_graph_matches_the_reference(case, device, backend):
    subject, _field = through_table(case, device, backend, FULL_PASSES)
    subject.check_first_order("small")
    subject.check_second_order("small")


def test_a_call_before_prepare_says_so():
    subject = Subject(SMALL, "cpu", "cpu")
    field, batch = subject.field, subject.batch(5)
    subject.field = Table(field)
    for call in (lambda: subject.forward(batch), lambda: subject.field.size("workspace_bytes", 5)):
        with pytest.raises(TableError, match=r"is not prepared: call field\.prepare") as caught:
            call()
        assert caught.value.code == NOT_PREPARED
    field.prepare(Pass("backward", dx=True))
    assert subject.backward(batch, ("dx",))["dx"].any()
    with pytest.raises(TableError, match="backward with dx, dparams is not prepared"):
        subject.backward(batch)


@over(replace(SMALL, card=None))
def test_the_third_order_is_prepared_by_name_and_takes_a_row_limit(case, device, backend):
    subject, field = through_table(case, device, backend, "forward")
    batch = subject.batch(300)
    with pytest.raises(TableError, match=r'call field\.prepare\("triple_backward"\)'):
        subject.triple_backward(batch)
    field.prepare(Pass("triple_backward", dx=True, dparams=True, ddy=True))
    expected = subject.expected_third_order(batch.rows(slice(70)))
    batch.x[70:] = batch.v[70:] = np.nan
    limit = ngpnet.DeviceArray.from_numpy(np.array([70], np.int32), device)
    results = subject.triple_backward(batch, row_limit=limit.ptr)
    subject.assert_close(results | {k: results[k][:70] for k in ("dx", "ddy")}, expected)


POINTERS = {"n": 100, "x": 1 << 20, "params": 2 << 20, "y": 3 << 20, "dy": 4 << 20, "dx": 5 << 20}


def recorded(**overrides):
    """A field whose kernels never run, so that any address serves."""
    recorder = Recorder(**overrides)
    field = ngpnet.Field(*SMALL.config, device=recorder.device)
    field.prepare(["forward", "backward"])
    return recorder, field, Table(field)


@pytest.mark.parametrize(
    ("function", "members", "message"),
    [
        ("forward", {"size": 0}, "size must be"),
        ("forward", {"size": 1 << 30}, "size must be"),
        ("forward", {"n": -1}, "n is -1"),
        ("forward", {"n": 1 << 41}, "n is 2199023255552"),
        ("forward", {"n_fields": -1}, "n_fields is -1"),
        ("forward", {"n": 1 << 40, "n_fields": 2}, "must be from 0 to 549755813888"),
        ("forward", {"n_fields": 1000}, "params overlaps x|y overlaps"),
        ("forward", {"x": 0}, "x is required"),
        ("forward", {"params": 0}, "params is required"),
        ("backward", {"dy": 0}, "dy is required"),
        ("forward", {"y": POINTERS["y"] + 2}, "y is not aligned"),
        ("backward", {"dx": POINTERS["x"] + 4}, "dx overlaps x"),
        ("forward", {"limit_levels": 1, "active_levels": -1}, "active_levels must not"),
        ("forward", {"saved": 6 << 20, "saved_bytes": 9}, "saved_bytes is 9"),
        ("forward", {"saved": 6 << 20, "y": 0}, "y is null"),
        ("backward", {"workspace": 6 << 20, "workspace_bytes": 9}, "workspace_bytes is 9"),
    ],
)
def test_a_bad_argument_is_named(function, members, message):
    recorder, _field, table = recorded()
    with pytest.raises(TableError, match=message) as caught:
        table.call(function, **POINTERS | members)
    assert caught.value.code == INVALID_ARGUMENT and not recorder.launches


def test_a_later_versions_struct_is_accepted_while_its_new_members_are_zero():
    recorder, _field, table = recorded()
    size = caller().arguments_size()
    table.call("forward", **POINTERS, size=size + 8)
    assert recorder.launches
    newer = (ctypes.c_size_t * (size // 8 + 1))(size + 8)
    newer[-1] = 1
    with pytest.raises(TableError, match="needs a later ngpnet"):
        table.checked("forward", newer)


def test_calls_compile_nothing_and_use_the_given_stream():
    recorder, _field, table = recorded()
    recorder.compiled.clear()
    stream = ngpnet.Stream(recorder.device)
    table.call("backward", **POINTERS, stream=stream.__cuda_stream__()[1])
    assert {launch.stream for launch in recorder.launches} == {stream.__cuda_stream__()[1]}
    assert not recorder.compiled


@pytest.mark.parametrize(("status", "code"), [(2, OUT_OF_MEMORY), (719, CUDA_ERROR)])
def test_a_driver_failure_is_a_return_code(status, code):
    _, _field, table = recorded(launch=lambda *_: status)
    with pytest.raises(TableError, match=f"error {status}") as caught:
        table.call("forward", **POINTERS)
    assert caught.value.code == code


def test_each_thread_has_its_own_error_text(pair):
    table = pair[0].field
    with pytest.raises(TableError):
        table.call("forward", n=-1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(table.last_error).result() == ""
    assert "n is -1" in table.last_error()


def test_a_holder_outlives_the_python_object():
    subject, field = through_table(SMALL, "cpu", "cpu")
    batch, runner, python_object = subject.batch(50), field._runner, weakref.ref(field)
    expected = subject.forward(batch)
    caller().retain(subject.field.address)
    field.close()
    del field
    gc.collect()
    assert python_object() is None
    through_table(SMALL, "cpu", "cpu")  # lending another table frees those without a holder
    assert_same_bits(subject.forward(batch), expected)

    references = sys.getrefcount(runner)
    caller().release(subject.field.address)
    through_table(SMALL, "cpu", "cpu")
    assert sys.getrefcount(runner) == references - 1


def test_no_function_needs_the_gil(pair):
    """Another thread makes the calls, while this one waits for it with the GIL held."""
    subject, _field = pair
    batch = subject.batch(50)
    y = GuardedBuffer("cpu", (50, 2), "float32")
    params = batch.params.astype(np.float32)
    arguments = ctypes.c_void_p(caller().new_arguments())
    members = {"n": 50, "x": batch.x.ctypes.data, "params": params.ctypes.data, "y": y.ptr}
    for name, value in members.items():
        caller().set(arguments, name.encode(), ctypes.c_ssize_t(value))
    keeps_the_gil = ctypes.PyDLL(caller()._name, handle=caller()._handle)
    assert keeps_the_gil.forward_on_another_thread(subject.field.address, arguments) == 0
    assert_same_bits({"y": y.read("y")}, subject.forward(batch))


def test_cython_finds_the_declarations(tmp_path):
    pytest.importorskip("Cython")
    (tmp_path / "user.pyx").write_text(
        "from ngpnet_api cimport NGPNET_OK, NgpnetApi, NgpnetArguments, ngpnet_arguments\n"
        "cdef bint evaluate(const NgpnetApi* api, float* x) noexcept nogil:\n"
        "    cdef NgpnetArguments call = ngpnet_arguments()\n"
        "    call.x = x\n"
        "    return api.forward(api.field, &call) == NGPNET_OK\n"
    )
    command = [sys.executable, "-m", "cython", "-3", "-I", ngpnet.get_include(), "user.pyx"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert '#include "ngpnet.h"' in (tmp_path / "user.c").read_text()
