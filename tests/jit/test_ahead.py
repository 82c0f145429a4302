"""Compiling in the background."""

import queue
import threading

import numpy as np
import pytest

import ngpnet
from ngpnet._runtime.device import Device
from ngpnet.jit import parallel
from ngpnet.jit.parallel import compile_ahead, compile_all
from ngpnet.plan import plan_pass
from ngpnet.plan.program import Kernel
from tests.emulator import driver_table, emulated_card
from tests.emulator.compiler import build_kernel
from tests.faults.scenarios import run_in_child
from tests.field.cases import grid, mlp

A, B, C = (Kernel(name, "", 32) for name in "abc")
PATIENCE = 30  # seconds


@pytest.fixture(autouse=True)
def _idle_background(monkeypatch):
    monkeypatch.setattr(parallel, "_background", parallel._Background())


def held_compiler():
    """A compiler, the queue of the names that it begins, and the event that lets it end."""
    begun, may_end = queue.Queue(), threading.Event()

    def compile_one(kernel):
        begun.put(kernel.name)
        assert may_end.wait(PATIENCE)

    return compile_one, begun, may_end


def test_a_caller_neither_repeats_the_work_nor_queues_behind_it(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    compiled, has_begun, may_end = [], threading.Event(), threading.Event()

    def compile_one(kernel):
        compiled.append(kernel.name)
        if kernel is A:
            has_begun.set()
            assert may_end.wait(PATIENCE)
        return kernel.name.encode()

    compile_ahead(compile_one, [A, B, A, C])
    assert has_begun.wait(PATIENCE)
    assert compile_all(compile_one, [C]) == [b"c"]
    may_end.set()
    assert compile_all(compile_one, [A, B]) == [b"a", b"b"]
    assert compiled == ["a", "c", "b"]


def test_kernels_with_much_shared_memory_go_first(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    compiled = queue.Queue()
    compile_ahead(lambda kernel: compiled.put(kernel.name), [A, Kernel("big", "", 32, 4096), B])
    assert [compiled.get(timeout=PATIENCE) for _ in range(3)] == ["big", "a", "b"]


def test_spare_kernels_go_last_unless_they_become_likely(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    compile_one, compiled, may_end = held_compiler()
    compile_ahead(compile_one, [Kernel("first", "", 32)])
    assert compiled.get(timeout=PATIENCE) == "first"
    compile_ahead(compile_one, [Kernel("big", "", 32, 4096), A], spare=True)
    compile_ahead(compile_one, [A, B])
    compile_ahead(compile_one, [B], spare=True)
    may_end.set()
    assert [compiled.get(timeout=PATIENCE) for _ in range(3)] == ["a", "b", "big"]


def test_spare_kernels_wait_until_the_likely_ones_have_ended(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    compile_one, begun, may_end = held_compiler()
    try:
        compile_ahead(compile_one, [A])
        compile_ahead(compile_one, [B, C], spare=True)
        assert begun.get(timeout=PATIENCE) == "a"
        with pytest.raises(queue.Empty):
            begun.get(timeout=0.2)
    finally:
        may_end.set()
    assert {begun.get(timeout=PATIENCE) for _ in range(2)} == {"b", "c"}


def test_spare_kernels_leave_half_the_cores(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    compile_one, begun, may_end = held_compiler()
    try:
        compile_ahead(compile_one, [A, B, C], spare=True)
        assert {begun.get(timeout=PATIENCE) for _ in range(2)} == {"a", "b"}
        compile_ahead(compile_one, [Kernel("likely", "", 32)])
        assert begun.get(timeout=PATIENCE) == "likely"
        with pytest.raises(queue.Empty):
            begun.get(timeout=0.2)
    finally:
        may_end.set()
    assert begun.get(timeout=PATIENCE) == "c"


def test_each_core_gets_a_thread(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    all_four = threading.Barrier(4, timeout=PATIENCE)
    compile_ahead(lambda kernel: all_four.wait(), [A, B, C])
    assert all_four.wait() in range(4)


def test_an_error_reaches_the_first_who_needs_the_kernel():
    has_begun = threading.Event()

    def compile_one(kernel):
        if not has_begun.is_set():
            has_begun.set()
            raise ngpnet.CudaError("it did not compile")
        return b"image"

    compile_ahead(compile_one, [A])
    assert has_begun.wait(PATIENCE)
    with pytest.raises(ngpnet.CudaError, match="did not compile"):
        compile_all(compile_one, [A])
    assert compile_all(compile_one, [A]) == [b"image"]


def test_prepare_need_not_wait():
    compiled, has_begun, may_end = [], threading.Event(), threading.Event()

    def compile_one(kernel):
        has_begun.set()
        assert may_end.wait(PATIENCE)
        compiled.append(kernel)
        return bytes(build_kernel(kernel))

    device = Device(driver_table(), emulated_card().limits, compile_one)
    field = ngpnet.Field(1, encoding={"otype": "Identity"}, device=device)
    field.prepare("forward", wait=False)
    assert has_begun.wait(PATIENCE) and not compiled
    may_end.set()
    field.prepare("forward")
    assert len(compiled) == 1


@pytest.mark.parametrize("sizes", [(10, 1000), (1000, 10)])
def test_a_call_waits_for_its_own_kernels_and_those_of_other_sizes_follow(sizes):
    begun, may_end, limits = queue.Queue(), threading.Event(), emulated_card().limits

    def compile_one(kernel):
        if kernel not in needed:
            begun.put(kernel)
            assert may_end.wait(PATIENCE)
        return bytes(build_kernel(kernel))

    device = Device(driver_table(), limits, compile_one)
    field = ngpnet.Field(2, 1, grid(2, 2, 8, 4), mlp(16, 1), device=device)
    plan = plan_pass(field.spec, limits, ngpnet.Pass("forward"))
    needed, other = (
        {launch.kernel for launch in (plan.small if n <= plan.small_rows else plan.large).launches}
        for n in sizes
    )

    def first_rows(n):
        x = np.random.default_rng(0).random((n, 2), np.float32)
        params = np.random.default_rng(1).random(field.n_params, np.float32)
        x, params = (ngpnet.DeviceArray.from_numpy(each, device) for each in (x, params))
        y = ngpnet.DeviceArray((n, 1), "float32", device=device)
        field.forward(n, x, params, y)
        return y.numpy()[:10]

    try:
        before = first_rows(sizes[0])
        assert begun.get(timeout=PATIENCE) in other - needed
    finally:
        may_end.set()
    assert before.all() and np.array_equal(first_rows(sizes[1]), before)


def test_exit_does_not_wait_for_what_has_not_begun(monkeypatch, tmp_path):
    monkeypatch.setenv("NGPNET_CACHE_DIR", str(tmp_path))
    run_in_child("exit_while_compiling_ahead", 1000, status=7)
    assert 1 <= len(list(tmp_path.iterdir())) < 1000
