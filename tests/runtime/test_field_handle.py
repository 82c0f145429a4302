"""What `Field` does before any kernel runs: arguments, trivial calls, variants and sizes."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ngpnet.plan
from ngpnet import DeviceArray, Field, Pass, Stream
from ngpnet.plan.program import Argument, Binding, Blocks, Kernel, Launch, Plan, Schedule
from tests.runtime.recording import PYX

GRID = {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 6}
N = 5


@pytest.fixture
def field():
    return Field(3, encoding=GRID, device="cpu")


def host(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"n": -1}, ValueError, "n is -1"),
        ({"n": 2**41}, ValueError, "must be from 0 to"),
        ({"n": 5.0}, TypeError, "n must be an integer"),
        ({"x": None}, ValueError, "x is required"),
        ({"params": 0}, ValueError, "params is required"),
        ({"dy": None}, ValueError, "dy is required"),
        ({"x": -4}, ValueError, "no pointer"),
        ({"x": 4098}, ValueError, "not aligned"),
        ({"x": True}, TypeError, "x must be an array or a pointer"),
        ({"x": [[0.5] * 3] * N}, TypeError, "x must be an array or a pointer"),
        ({"x": host(N, 3, dtype=np.float64)}, TypeError, "x has dtype float64"),
        ({"x": host(N + 1, 3)}, ValueError, "x has shape"),
        ({"x": host(3, N).T}, ValueError, "x must be contiguous"),
        ({"x": host(2 * N, 3)[::2]}, ValueError, "x must be contiguous"),
        ({"dparams": host(7)}, ValueError, "dparams has shape"),
        ({"dx": read_only(host(N, 3))}, ValueError, "dx is read-only"),
        ({"x": 4096, "dx": 4096 + 4 * (3 * N - 1)}, ValueError, "dx overlaps x"),
        ({"active_levels": -1}, ValueError, "active_levels is -1"),
        ({"seed": 2**64}, ValueError, "seed is"),
        ({"stream": "main"}, TypeError, "stream must be"),
    ],
)
def test_bad_arguments(field, changes, error, message):
    good = {"n": N, "x": host(N, 3), "params": host(field.n_params), "dy": host(N, 4)}
    with pytest.raises(error, match=message):
        field.backward(**(good | {"dx": host(N, 3)} | changes))


@pytest.mark.parametrize(
    "option",
    [{"device": "tpu"}, {"device": "cuda:x"}, {"precision": "float64"}, {"param_dtype": None}],
)
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is"):
        Field(3, encoding=GRID, **option)


def test_pointers_and_arrays_agree(field):
    x, params = np.linspace(0, 1, 3 * N, dtype=np.float32).reshape(N, 3), field.initial_params()
    by_array, by_pointer = host(N, 4), host(N, 4)
    field.forward(N, read_only(x), params, by_array)
    field.forward(np.int64(N), x.ctypes.data, np.uint64(params.ctypes.data), by_pointer.ctypes.data)
    assert 0 < abs(by_array).max() <= 1e-4
    np.testing.assert_array_equal(by_pointer, by_array)


def test_config_rebuilds_the_field(device):
    field = Field(3, 2, GRID, {"n_neurons": 16}, output_dtype=np.float16, device=device)
    again = Field(**field.config, device=field.device)
    assert again.spec == field.spec
    assert again.output_dtype == "float16"
    assert again.stream is field.stream


def test_use_after_close(field):
    with field:
        field.stream.close()  # the shared stream, which others still use
        field.synchronize()
    field.close()
    for use in (field.prepare, field.synchronize, lambda: field.forward(0, 0, 4096, 0)):
        with pytest.raises(ValueError, match="the field is closed"):
            use()


@pytest.mark.parametrize("accumulate", [False, True])
def test_calls_without_work_give_zeros(device, accumulate):
    field = Field(3, encoding=GRID, output_dtype="float16", device=device)
    x, dx = (DeviceArray.from_numpy(host(N, 3), device) for _ in range(2))
    dy, ddy = (DeviceArray.from_numpy(host(N, 4, dtype=np.float16), device) for _ in range(2))
    params, first, second = (DeviceArray.from_numpy(host(field.n_params), device) for _ in range(3))
    field.backward(0, None, params, None, dparams=first, accumulate=accumulate)
    field.double_backward(N, x, params, dy, dx=dx, dparams=second, ddy=ddy, accumulate=accumulate)
    for result, expected in [(first, accumulate), (second, accumulate), (dx, 0), (ddy, 0)]:
        np.testing.assert_array_equal(result.numpy(), expected)


class TestWithAPlanThatEchoesItsBindings:
    ECHOED = (Binding.ACTIVE_LEVELS, Binding.SEED, Binding.SAVED, Binding.SCRATCH, Binding.Y)
    X, PARAMS, A, B, C = (i << 20 for i in range(1, 6))
    chunk_rows, tile_bytes = 128, 100

    @pytest.fixture
    def field(self, recorder, monkeypatch):
        def plan_pass(_spec, _limits, request):
            kernel = Kernel(request.name, repr(request), 32)
            launch = Launch(kernel, Blocks(1), tuple(map(Argument, self.ECHOED)))
            return Plan(
                Schedule((launch,), self.chunk_rows, 0, self.tile_bytes * len(request.name))
            )

        monkeypatch.setattr(ngpnet.plan, "plan_pass", plan_pass)
        monkeypatch.setattr(ngpnet.plan, "saved_bytes_per_tile", lambda _spec, _limits: 1000)
        recorder.n_words = len(self.ECHOED)
        return Field(3, encoding=GRID, device=recorder.device)

    def test_options_reach_the_kernel(self, field, recorder):
        options = {"saved": self.B + 1, "workspace": self.C + 1, "active_levels": 1, "seed": 9}
        field.forward(N, self.X, self.PARAMS, self.A, stream=0, **options)
        field.forward(N, self.X, self.PARAMS, self.A, workspace=self.C)
        assert [(each.stream, each.words) for each in recorder.launches] == [
            (0, [1, 9, self.B + 256, self.C + 256, self.A]),
            (field.stream.handle, [2**31 - 1, 0, 0, self.C, self.A]),
        ]

    def test_fields_share_a_launch_and_its_kernel(self, field, recorder):
        field.forward(65, self.X, self.PARAMS, self.A)
        field.forward(65, self.X, self.PARAMS, self.A, n_fields=3, saved=self.B)
        field.forward(65, self.X, self.PARAMS, self.A, n_fields=4, row_limit=self.C)
        assert len(recorder.compiled) == 2
        assert [(each.n_fields, each.strides) for each in recorder.launches[1:]] == [
            (3, [0, 0, 2000, 1536, 65 * 16]),
            (4, [0, 0, 0, 1536, 65 * 16]),
        ]

    @pytest.mark.parametrize(("n", "count", "groups"), [(1, 65537, [65535, 2]), (2**28, 2, [1, 1])])
    def test_fields_that_one_launch_cannot_hold(self, field, recorder, n, count, groups):
        self.chunk_rows, self.tile_bytes = 2**28, 1
        field.forward(n, 1 << 40, 2 << 40, 3 << 40, n_fields=count, workspace=4 << 40)
        first, second = recorder.launches
        assert [first.n_fields, second.n_fields] == groups
        assert second.words[3:] == [4 << 40, (3 << 40) + groups[0] * n * 16]

    def test_only_what_is_asked_is_compiled(self, field, recorder):
        field.forward(N, self.X, self.PARAMS, None)
        field.backward(N, self.X, self.PARAMS, self.A)
        field.workspace_bytes(N)
        field.double_backward(N, self.X, self.PARAMS, None, ddx=self.A, ddy=self.B)
        request = Pass("double_backward", ddx=True, ddy=True)
        assert [kernel.source for kernel in recorder.compiled] == [repr(request)]

    def test_saved_is_filled_without_y(self, field, recorder):
        field.forward(N, self.X, self.PARAMS, None, saved=self.A)
        (launched,) = recorder.launches
        assert launched.words[2] == self.A
        assert launched.words[4] != 0

    @pytest.mark.parametrize(
        ("passes", "count"),
        [(None, 50), ("forward", 2), (["forward", "backward"], 8), (Pass("backward", dx=True), 1)],
    )
    def test_prepare(self, field, recorder, passes, count):
        field.prepare(passes)
        assert len(recorder.compiled) == count

    def test_sizes(self, field):
        assert [field.saved_bytes(n) for n in (0, 64, 65)] == [0, 1255, 2255]
        assert [field.workspace_bytes(n) for n in (0, 64, 10**9)] == [0, 1755, 3255]
        assert field.workspace_bytes(64, "forward") == 955
        with pytest.raises(ValueError, match="passes names 'sideways'"):
            field.workspace_bytes(64, "sideways")

    @pytest.mark.parametrize(("name", "needed"), [("saved", 1255), ("workspace", 955)])
    def test_short_buffers_are_refused(self, field, name, needed):
        short = DeviceArray(needed - 1, "uint8", field.device)
        with pytest.raises(ValueError, match=f"{name} has {needed - 1} bytes, but needs {needed}"):
            field.forward(N, self.X, self.PARAMS, self.A, **{name: short})

    def test_a_stream_of_another_device_is_refused(self, field):
        with pytest.raises(ValueError, match="stream is on cpu"):
            field.forward(N, self.X, self.PARAMS, self.A, stream=Stream("cpu"))


def run_python(code, **environment):
    options = {"cwd": PYX.parent, "env": os.environ | environment, "text": True}
    return subprocess.check_output([sys.executable, "-c", code], **options)


def test_importing_loads_neither_cuda_nor_torch():
    loaded = run_python("import sys, ngpnet; print(*sys.modules)").split()
    assert not {"cuda.bindings", "torch"} & set(loaded)
