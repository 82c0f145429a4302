"""The executor turns a plan into exactly the launches that ngpnet/plan/program.py describes."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ngpnet
from ngpnet._runtime.program import GpuProgram
from ngpnet.jit.gpu import DRIVER_FUNCTIONS
from ngpnet.plan.program import Argument, Binding, Blocks, Kernel, Launch, Plan, Schedule
from tests.runtime.recording import PYX, Recorder

KERNEL = Kernel("kernel", "source", threads=96, shared_bytes=60000)
ONE_BLOCK = Blocks(fixed=1)
OUT_OF_MEMORY, NOT_SUPPORTED = 2, 801


def launch(*arguments, blocks=ONE_BLOCK, **options):
    return Launch(KERNEL, blocks, arguments or (Argument(Binding.ZERO),), **options)


def run(recorder, launches, bindings, *, workspace=0, **sizes):
    recorder.n_words = len(launches[0].arguments)
    program = GpuProgram(Plan(Schedule(tuple(launches), 128, **sizes)), recorder.device)
    program.run(bindings, workspace=workspace)
    return [each.words for each in recorder.launches]


def test_c_bindings_match_python(recorder):
    values = {binding: 100 + binding for binding in Binding if binding >= Binding.N}
    assert run(recorder, [launch(*map(Argument, values))], values) == [list(values.values())]
    for binding in (Binding.N - 1, len(Binding)):
        with pytest.raises(ValueError, match="not the caller's to set"):
            run(recorder, [launch()], {binding: 1})


def test_table_is_filled_in_the_order_of_its_members():
    in_c = re.findall(r"/\* (cu\w+) \*/", (PYX / "driver_table.h").read_text())
    assert in_c == DRIVER_FUNCTIONS.split()


def test_an_argument_on_the_host_is_the_word_at_its_address(recorder):
    words = np.array([7, 2**63 + 1, 9], np.uint64)
    arguments = [Argument(Binding.X, offset, is_on_host=True) for offset in (16, 8)]
    assert run(recorder, [launch(*arguments)], {Binding.X: words.ctypes.data}) == [[9, 2**63 + 1]]


def test_arguments_follow_the_chunk(recorder):
    arguments = (
        Argument(Binding.ROWS),
        Argument(Binding.FIRST_ROW),
        Argument(Binding.ZERO, offset=5, per_tile=10),
        Argument(Binding.X, offset=4, per_row=12),
        Argument(Binding.DX, offset=4, per_row=12),
        Argument(Binding.SEED),
    )
    bindings = {Binding.N: 257, Binding.X: 2**40, Binding.SEED: 2**64 - 1}
    assert run(recorder, [launch(*arguments)], bindings) == [
        [128, 0, 25, 2**40 + 4, 0, 2**64 - 1],
        [128, 128, 25, 2**40 + 4 + 12 * 128, 0, 2**64 - 1],
        [1, 256, 15, 2**40 + 4 + 12 * 256, 0, 2**64 - 1],
    ]


@pytest.mark.parametrize(("n", "expected"), [(0, [1, 2]), (128, [1, 2]), (256, [1, 1, 2])])
def test_last_chunk_only(recorder, n, expected):
    every, last = Argument(Binding.ZERO, 1), Argument(Binding.ZERO, 2)
    words = run(recorder, [launch(every), launch(last, last_chunk_only=True)], {Binding.N: n})
    assert words == [[word] for word in expected]


@pytest.mark.parametrize(
    ("blocks", "n", "expected"),
    [
        (Blocks(fixed=2, per_group=3, group_rows=32), 65, [11]),
        (Blocks(per_group=3, group_rows=32, most=7), 65, [7]),
        (Blocks(per_group=1), 0, []),
        (Blocks(per_group=3, group_rows=16, doubles_from=2), 0, [6]),
        (Blocks(per_group=3, group_rows=16, doubles_from=2), 64, [12]),
        (Blocks(per_group=3, group_rows=16, doubles_from=2), 65, [24]),
    ],
)
def test_block_counts(recorder, blocks, n, expected):
    run(recorder, [launch(blocks=blocks)], {Binding.N: n})
    sizes = [(each.blocks, each.threads, each.shared_bytes) for each in recorder.launches]
    assert sizes == [(count, 96, 60000) for count in expected]


def test_regimes_and_their_workspace(recorder):
    small = Schedule((launch(Argument(Binding.ZERO, 1)),), 128, scratch_fixed=5000)
    large = Schedule((launch(Argument(Binding.ZERO, 2)),), 640, 100, scratch_per_tile=1000)
    plan = Plan(large, small, small_rows=100)
    program = GpuProgram(plan, recorder.device)
    for n in (100, 101):
        program.run({Binding.N: n})
    assert [each.words for each in recorder.launches] == [[1], [2]]
    sizes = [GpuProgram(plan, "cpu").workspace_bytes(n) - 255 for n in (0, 101, 257, 640, 10**9)]
    assert sizes == [5000, 5000, 5100, 10100, 10100]


def test_a_crowd_has_its_own_schedule_and_a_workspace_serves_smaller_calls(recorder):
    small, large, crowded = (
        Schedule((launch(Argument(Binding.ZERO, i)),), 128, scratch_fixed=size)
        for i, size in enumerate((5120, 256, 512))
    )
    program = GpuProgram(Plan(large, small, 100, crowded, crowd=4), recorder.device)
    for n, n_fields in [(100, 3), (101, 4), (100, 4)]:
        program.run({Binding.N: n, Binding.N_FIELDS: n_fields})
    assert [(*each.words, each.n_fields) for each in recorder.launches] == [(0, 3), (1, 4), (2, 4)]
    sizes = [program.workspace_bytes(101, count) - 255 for count in (1, 4, 100, 2**28)]
    assert sizes == [5120, 3 * 5120, 100 * 512, 65535 * 512]


@pytest.mark.parametrize(("workspace", "scratch"), [(4096, 4096), (4097, 4352), (4351, 4352)])
def test_workspace_is_aligned_and_replaces_the_pool(recorder, workspace, scratch):
    launches = [launch(Argument(Binding.SCRATCH))]
    assert run(recorder, launches, {}, workspace=workspace, scratch_fixed=64) == [[scratch]]
    assert not recorder.arguments_of("pool_allocate")


def test_a_warm_run_only_enqueues(recorder):
    plan = Plan(Schedule((launch(),), 128, scratch_fixed=64))
    program, stream = GpuProgram(plan, recorder.device), ngpnet.Stream(recorder.device)
    program.run({Binding.N: 1}, stream)
    recorder.calls.clear()
    program.run({Binding.N: 200}, stream)
    work = [name for name, _ in recorder.calls if not name.startswith(("context", "exchange"))]
    assert work == ["pool_allocate", "launch", "launch", "pool_free"]
    assert not recorder.arguments_of("context_synchronize")
    assert {each.stream for each in recorder.launches} == {stream.handle}


def test_a_failed_launch_frees_scratch_and_restores_the_context():
    recorder = Recorder(launch=lambda *_: 1)
    with pytest.raises(ngpnet.CudaError, match="CUDA_ERROR_INVALID_VALUE") as caught:
        run(recorder, [launch()], {Binding.N: 1000}, scratch_fixed=64)
    assert caught.value.code == 1
    assert len(recorder.arguments_of("launch")) == len(recorder.arguments_of("pool_free")) == 1
    assert len(recorder.arguments_of("context_push")) == len(recorder.arguments_of("context_pop"))


@pytest.mark.parametrize("status", [NOT_SUPPORTED, OUT_OF_MEMORY])
def test_without_a_pool_memory_is_allocated_plainly(status):
    recorder = Recorder(pool_create=lambda *_: status)
    run(recorder, [launch()], {}, scratch_fixed=64)
    ngpnet.DeviceArray(4, device=recorder.device, pooled=True).__dlpack__(stream=0x7000)
    ngpnet.free_temporary_memory(recorder.device)
    assert len(recorder.arguments_of("allocate")) == len(recorder.arguments_of("free")) == 2
    assert [name for name, _ in recorder.calls if name.startswith("pool")] == ["pool_create"]


def test_without_a_pool_a_graph_keeps_its_scratch():
    recorder = Recorder(pool_create=lambda *_: OUT_OF_MEMORY)
    recorder.pretend_to_capture()
    run(recorder, [launch()], {}, scratch_fixed=64)
    assert len(recorder.arguments_of("allocate")) == 1
    assert not recorder.arguments_of("free")


def test_any_other_failure_to_make_a_pool_is_reported():
    with pytest.raises(ngpnet.CudaError, match=r"creating a pool .*INVALID_VALUE"):
        Recorder(pool_create=lambda *_: 1)


@pytest.mark.parametrize(
    ("architecture", "setting", "expected"), [(90, "1", True), (90, "0", False), (89, "1", False)]
)
def test_early_start(monkeypatch, architecture, setting, expected):
    monkeypatch.setenv("NGPNET_EARLY_START", setting)
    recorder = Recorder(architecture)
    run(recorder, [launch(starts_early=True), launch()], {})
    assert [each.starts_early for each in recorder.launches] == [expected, False]


@pytest.mark.parametrize(("n", "expected"), [(1, [True] * 3), (0, [False, True])])
def test_a_launch_does_not_start_early_after_a_skipped_one(n, expected):
    recorder = Recorder(90)
    by_rows = launch(blocks=Blocks(per_group=1), starts_early=True)
    run(recorder, [by_rows, launch(starts_early=True), launch(starts_early=True)], {Binding.N: n})
    assert [each.starts_early for each in recorder.launches] == expected


def test_programs_share_kernels(recorder):
    for _ in range(2):
        run(recorder, [launch(), launch()], {})
    assert recorder.compiled == [KERNEL]
    ((_, attribute, value, _),) = recorder.arguments_of("function_set_attribute")
    assert (attribute % 2**32, value % 2**32) == (8, 60000)


NUMBER_ROWS = """
#include "kernels/entry.cuh"
using namespace ngpnet;
NGPNET_KERNEL(number_rows, 64, 1)(const Words<4> words) {
  wait_for_previous_kernel();
  const u64 row = block_index() * 64 + thread_index();
  u32* const staged = reinterpret_cast<u32*>(shared_memory() + 59000);
  staged[thread_index()] = u64(words.at[2]) + row + u64(words.at[3]);
  if (row < u64(words.at[1])) reinterpret_cast<u32*>(words.at[0])[row] = staged[thread_index()];
}
"""


@pytest.mark.backends("emulator", "cuda")
def test_a_real_kernel_from_several_threads_and_streams(device):
    arguments = (
        Argument(Binding.Y, per_row=4),
        *map(Argument, (Binding.ROWS, Binding.FIRST_ROW, Binding.SEED)),
    )
    kernel = Kernel("number_rows", NUMBER_ROWS, 64, shared_bytes=60000)
    launches = (Launch(kernel, Blocks(per_group=1), arguments, starts_early=True),)
    program = GpuProgram(Plan(Schedule(launches, 128, scratch_fixed=1024)), device)

    def work(seed):
        y = ngpnet.DeviceArray(300, "uint32", device)
        with ngpnet.Stream(device, blocking=False) as stream:
            program.run({Binding.N: 300, Binding.Y: y.ptr, Binding.SEED: seed}, stream)
            stream.synchronize()
        return y.numpy()

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, range(8)))
    np.testing.assert_array_equal(results, np.arange(8)[:, None] + np.arange(300))
