"""Calls that keep the GPU waiting are replayed from a graph, which no result shows."""

import contextlib
import ctypes
import functools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ngpnet
from ngpnet._runtime.program import GpuProgram
from ngpnet.plan.program import Argument, Binding, Blocks, Kernel, Launch, Plan, Schedule
from tests.emulator import stalled
from tests.runtime.graphs import captured_stream, capturing, checked
from tests.runtime.recording import device_with, members_of
from tests.training.setups import FIELD, on_device, small_trainer, smooth_data

pytestmark = pytest.mark.backends("emulator", "cuda")

PERIOD, CHUNK, MOST_ROWS, PER_THREAD_STREAM, OUT_OF_MEMORY = 16, 256, 600, 2, 2
STIR = """
#include "kernels/entry.cuh"
using namespace ngpnet;
NGPNET_KERNEL(stir, 64, 1)(const Words<3> words) {
  wait_for_previous_kernel();
  const u64 row = block_index() * 64 + thread_index();
  u32* const y = static_cast<u32*>(words.at[0]);
  if (row < u64(words.at[1])) y[row] = 3 * y[row] + u32(u64(words.at[2]));
}
"""
# Only the middle launch reads the seed, and each order of the three gives another result.
TERMS = Argument(Binding.ZERO, 1), Argument(Binding.SEED), Argument(Binding.ZERO, 5)
LAUNCHES = tuple(
    Launch(
        Kernel("stir", STIR, 64),
        Blocks(per_group=1),
        (Argument(Binding.Y, per_row=4), Argument(Binding.ROWS), term),
        starts_early=term.offset != 5,
    )
    for term in TERMS
)


class Spy:
    """A device that counts some of its driver calls, and fails those in `failing`."""

    def __init__(self, backend):
        self.counts, self.failing, self._lock = Counter(), set(), threading.Lock()
        members = members_of(backend)
        wrapped = {"launch", *(name for name in members if name.startswith("graph"))}
        for name in wrapped - {"graph_add_kernel", "graph_add_edges"}:
            members[name] = functools.partial(self._call, name, members[name])
        self.device = device_with(backend, members)

    def _call(self, name, function, *arguments):
        if name in self.failing:
            return OUT_OF_MEMORY
        with self._lock:
            self.counts[name] += 1
        return function(*arguments)


spy_of = functools.cache(Spy)


@pytest.fixture
def spy(backend):
    spy = spy_of(backend)
    spy.counts, spy.failing = Counter(), set()
    return spy


class Rows:
    """An array that a program stirs, and what it should hold."""

    def __init__(self, device):
        self.array = ngpnet.DeviceArray.zeros(MOST_ROWS, "uint32", device)
        self.expected = self.array.numpy()

    def stir(self, program, stream, n=100, seed=7):
        program.run({Binding.N: n, Binding.Y: self.array.ptr, Binding.SEED: seed}, stream)
        for term in (1, seed, 5):
            self.expected[:n] = 3 * self.expected[:n] + term

    def stir_slowly(self, program, stream, calls, **values):
        for _ in range(calls):
            self.stir(program, stream, **values)
            stream.synchronize()

    def check(self):
        np.testing.assert_array_equal(self.array.numpy(), self.expected)


def program_rows_and_stream(spy):
    program = GpuProgram(Plan(Schedule(LAUNCHES, CHUNK)), spy.device)
    return program, Rows(spy.device), ngpnet.Stream(spy.device, blocking=False)


def replaying(spy):
    program, rows, stream = made = program_rows_and_stream(spy)
    rows.stir_slowly(program, stream, PERIOD)
    assert (spy.counts["launch"], spy.counts["graph_launch"]) == (3 * (PERIOD - 1), 1)
    spy.counts.clear()
    return made


@contextlib.contextmanager
def busy(backend, stream):
    """Holds up `stream`, and fails if the block waited for it."""
    if backend == "cuda":
        from cuda.bindings import driver

        checked(driver.cuCtxSetCurrent(checked(driver.cuStreamGetCtx(stream.handle))))
        host = checked(driver.cuMemHostAlloc(4, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        flag = ctypes.c_int.from_address(host)
        flag.value = 1
        is_equal = driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
        checked(driver.cuStreamWaitValue32(stream.handle, host, 0, is_equal))
    else:
        flag = stalled()
        flag.value = 1
    rescue = threading.Timer(20, setattr, (flag, "value", 0))
    rescue.start()
    try:
        yield
        assert flag.value
    finally:
        rescue.cancel()
        flag.value = 0
        stream.synchronize()


def test_only_the_launches_that_changed_are_set_anew(spy):
    program, rows, stream = replaying(spy)
    other = Rows(spy.device)
    calls = [(rows, {}, 0), (rows, {"seed": 8}, 1), (rows, {"n": 200}, 3), (other, {"n": 200}, 3)]
    for target, values, n_changed in calls:
        spy.counts.clear()
        target.stir_slowly(program, stream, 1, **values)
        assert spy.counts == Counter(graph_launch=1, graph_set_kernel=n_changed)
    rows.check(), other.check()


@pytest.mark.parametrize(
    "shapes",
    [[(600, 2), (610, 2)], [(100, 2), (100, 3)]],
    ids=["strides of the first chunk", "number of fields"],
)
def test_a_replay_follows_the_fields(spy, monkeypatch, shapes):
    field = ngpnet.Field(**FIELD, output_dtype="float32", device=spy.device)
    x, dy, _ = smooth_data(3 * 610)
    params = np.stack([field.initial_params(seed) for seed in range(3)])
    *inputs, dparams = on_device(spy.device, x, params, dy, 0 * params)
    workspace = ngpnet.DeviceArray(field.workspace_bytes(610, n_fields=3), "uint8", spy.device)
    buffers = {"dparams": dparams.ptr, "workspace": workspace.ptr}

    def gradients(field):
        for n, n_fields in [shapes[0]] * PERIOD + [shapes[1]]:
            pointers = [each.ptr for each in inputs]
            field.backward(n, *pointers, **buffers, n_fields=n_fields)
            field.synchronize()
        return dparams.numpy()

    replayed = gradients(field)
    assert spy.counts["graph_launch"] == 2
    monkeypatch.setenv("NGPNET_REPLAY", "0")
    np.testing.assert_array_equal(
        replayed, gradients(ngpnet.Field(**field.config, device=spy.device))
    )


@pytest.mark.parametrize("sizes", [(100, MOST_ROWS), (MOST_ROWS, 100), (100, 0), (0, 100)])
def test_another_number_of_launches_gets_another_graph(spy, sizes):
    program, rows, stream = program_rows_and_stream(spy)
    for n in sizes:
        rows.stir_slowly(program, stream, 2 * PERIOD + 1, n=n)
        spy.counts.clear()
        rows.stir_slowly(program, stream, 1, n=n)
        assert spy.counts["graph_launch"] == (n > 0) and not spy.counts["launch"]
    rows.check()


def test_replays_wait_for_nothing_and_end_on_a_busy_stream(spy, backend):
    program, rows, stream = replaying(spy)
    with busy(backend, stream):
        for seed in range(2 * PERIOD):
            rows.stir(program, stream, n=50 + 5 * seed, seed=seed)
        del program  # and its graph, whose launches have yet to run
    assert (spy.counts["graph_launch"], spy.counts["launch"]) == (PERIOD - 1, 3 * (PERIOD + 1))
    assert spy.counts["graph_destroy"] == spy.counts["graph_executable_destroy"] == 1
    rows.check()


@pytest.mark.backends("cuda")
def test_making_a_graph_waits_for_no_other_stream(spy, backend):
    program, rows, stream = program_rows_and_stream(spy)
    rows.stir_slowly(program, stream, 1)  # loads the kernel
    with busy(backend, ngpnet.Stream(spy.device, blocking=False)):
        rows.stir_slowly(program, stream, PERIOD)
    assert spy.counts["graph_launch"] == 2
    rows.check()


def test_another_stream_does_not_wait_for_a_replay(spy):
    program, rows, _ = replaying(spy)
    rows.stir_slowly(program, ngpnet.Stream(spy.device), 1)
    assert spy.counts == Counter(launch=3, graph_destroy=1, graph_executable_destroy=1)
    rows.check()


def test_per_thread_streams_and_the_switch_get_plain_launches(spy, monkeypatch):
    program, rows, stream = program_rows_and_stream(spy)
    for _ in range(2 * PERIOD):
        rows.stir(program, PER_THREAD_STREAM)
        stream.wait(PER_THREAD_STREAM)
        stream.synchronize()
    monkeypatch.setenv("NGPNET_REPLAY", "0")
    rows.stir_slowly(program_rows_and_stream(spy)[0], stream, 2 * PERIOD)
    assert spy.counts == Counter(launch=3 * 4 * PERIOD)
    rows.check()


@pytest.mark.parametrize("step", ["create", "instantiate", "set_kernel", "launch"])
def test_if_a_graph_fails_the_work_is_launched_plainly(spy, step):
    program, rows, stream = program_rows_and_stream(spy)
    spy.failing = {f"graph_{step}"}
    for seed in range(3 * PERIOD):
        rows.stir_slowly(program, stream, 1, seed=seed)
    del program
    rows.check()
    assert spy.counts["graph_create"] == spy.counts["graph_destroy"] <= 3
    assert spy.counts["graph_instantiate"] == spy.counts["graph_executable_destroy"]


def test_a_graph_is_made_used_and_dropped_beside_a_capture(spy, device):
    program, rows, stream = program_rows_and_stream(spy)
    with captured_stream(device):
        rows.stir_slowly(program, stream, PERIOD + 1)
        del program
    assert (spy.counts["graph_launch"], spy.counts["graph_destroy"]) == (2, 1)
    rows.check()


def test_a_captured_call_launches_plainly(spy, device):
    program, rows, stream = replaying(spy)
    with capturing(device, stream):
        rows.stir(program, stream)
    stream.synchronize()
    assert spy.counts == Counter(launch=3)
    rows.check()


def test_threads_share_a_program_and_a_stream(spy):
    program, _, stream = replaying(spy)
    arrays = [Rows(spy.device) for _ in range(4)]
    with ThreadPoolExecutor(len(arrays)) as threads:
        list(threads.map(lambda rows: rows.stir_slowly(program, stream, 50), arrays))
    for rows in arrays:
        rows.check()
    assert spy.counts["graph_launch"]


@pytest.mark.parametrize(
    "n", [100, pytest.param(2**17, marks=pytest.mark.backends("cuda"))], ids=["small", "large"]
)
def test_replayed_steps_have_the_bits_of_launched_ones(spy, monkeypatch, n):
    x, target = on_device(spy.device, *smooth_data(n)[:2])

    def trained_params():
        trainer = small_trainer(spy.device)
        for step in range(PERIOD + 4):
            float(trainer.step(x[step:], target[step:]))
        return trainer.model.get_params()

    replayed = trained_params()
    assert spy.counts["graph_launch"] == 5
    monkeypatch.setenv("NGPNET_REPLAY", "0")
    np.testing.assert_array_equal(replayed, trained_params())
