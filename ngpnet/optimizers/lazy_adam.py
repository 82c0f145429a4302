"""The programs of lazy Adam's step, for pyx/lazy_adam.pyx."""

from functools import cache

from ngpnet._runtime.cpu import CpuLazyUpdate
from ngpnet._runtime.program import Program
from ngpnet._runtime.runner import Runner
from ngpnet.jit.declarations import struct_type
from ngpnet.plan.program import Argument, Binding, Blocks, Plan, Schedule
from ngpnet.plan.source import make_launch, struct

THREADS = 256
BLOCKS_PER_MULTIPROCESSOR = 4
CHUNK = 4096  # elements for a block; a row is one of these
# Powers of two. The longer list fills a kernel's parameters, and takes twice as long to launch.
FEW_TENSORS, TENSORS_PER_LAUNCH = 4, 32

STATE_NAMES = ("exp_avg", "exp_avg_sq", "step")  # AdamW's, so that its checkpoints load

# Where a call puts its buffers.
BUFFERS = _TENSORS, _SCALE, _FOUND_INF = Binding.OPTIMIZER, Binding.LOSS, Binding.STATE


def plan_lazy_update(n_tensors: int) -> Plan:
    """Sizes and settings are arguments, so models share their kernel."""
    launch = make_launch(
        "optimizer/lazy_update",
        "LazyUpdate",
        struct("Config", threads=THREADS, chunk=CHUNK, n_tensors=n_tensors),
        {"scaling.scale": Argument(_SCALE), "scaling.found_inf": Argument(_FOUND_INF)},
        host_array=("tensors", _TENSORS, n_tensors * struct_type("LazyAdamTensor").itemsize),
        threads=THREADS,
        blocks=Blocks(per_group=1, group_rows=1),
        blocks_per_multiprocessor=BLOCKS_PER_MULTIPROCESSOR,
    )
    return Plan(Schedule((launch,), chunk_rows=2**31))


@cache
def program_for(device: str, n_tensors: int) -> Program:
    runner = Runner(
        device,
        lambda limits, _: plan_lazy_update(n_tensors),
        lambda _: CpuLazyUpdate(n_tensors, BUFFERS),
        {},
    )
    return runner.prepare([None])[0]
