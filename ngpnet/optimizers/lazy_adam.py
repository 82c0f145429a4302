"""Lazy Adam on pointers, many tensors a launch. It owns no memory; see math/lazy_adam.cuh.

Nothing here checks an address.
"""

from collections.abc import Callable, Sequence
from functools import cache
from struct import Struct
from typing import Final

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

# Where a call puts its buffers.
_TENSORS, _SCALE, _FOUND_INF = Binding.OPTIMIZER, Binding.LOSS, Binding.STATE

# Addresses of the weights, gradients, both moments and the counts; their size; how many of them are
# a network's; and the result of `pack_settings`.
Tensor = tuple[int, int, int, int, int, int, int, bytes]
_SIZE: Final = 5


def _packer(name: str, members: str) -> Callable[..., bytes]:
    """Takes the members by position, which is many times quicker than `pack`."""
    declared = struct_type(name)
    if declared.names != tuple(members.split()):
        raise AssertionError(f"{name} has the members {declared.names}")
    types = [declared[member] for member in members.split()]
    codes = [{"u": "Q", "f": "f"}.get(each.kind, f"{each.itemsize}s") for each in types]
    return Struct("".join(codes)).pack


_pack_settings = _packer(
    "LazyAdamSettings",
    "rate_at beta1_at rate beta1 beta2_share epsilon weight_decay network_rate_factor "
    "network_weight_decay unused",
)
_pack_tensor = _packer(
    "LazyAdamTensor",
    "weights gradients first_moments second_moments counts size n_network settings first_chunk",
)
_SPARE = _pack_tensor(0, 0, 0, 0, 0, 0, 0, b"", 2**64 - 1)


def pack_settings(
    rate: float,
    betas: Sequence[float],
    epsilon: float,
    weight_decay: float,
    network_rate_factor: float,
    network_weight_decay: float,
    rate_at: int = 0,
    beta1_at: int = 0,
) -> bytes:
    """The last two are addresses of float32 on the device that replace those numbers, or 0."""
    network = network_rate_factor, network_weight_decay
    return _pack_settings(
        rate_at, beta1_at, rate, betas[0], 1 - betas[1], epsilon, weight_decay, *network, 0
    )


def update(
    device: str, stream: int | None, tensors: Sequence[Tensor], scale: int = 0, found_inf: int = 0
) -> None:
    """Enqueues a step. Gradients are first divided by the float32 at `scale`, in place.

    Nothing changes if that at `found_inf` is not zero.
    """
    per_launch = FEW_TENSORS if len(tensors) <= FEW_TENSORS else TENSORS_PER_LAUNCH
    for first in range(0, len(tensors), per_launch):
        listed, n_chunks = b"", 0
        for tensor in tensors[first : first + per_launch]:
            listed += _pack_tensor(*tensor, n_chunks)
            n_chunks += (tensor[_SIZE] + CHUNK - 1) // CHUNK
        listed += _SPARE * (per_launch - len(listed) // len(_SPARE))
        bindings: dict[Binding, int | bytes]
        bindings = {Binding.N: n_chunks, _TENSORS: listed, _SCALE: scale, _FOUND_INF: found_inf}
        _program(device, per_launch).run(bindings, stream)


def plan_lazy_update(n_tensors: int) -> Plan:
    """Sizes and settings are arguments, so models share their kernel."""
    launch = make_launch(
        "optimizer/lazy_update",
        "LazyUpdate",
        struct("Config", threads=THREADS, chunk=CHUNK, n_tensors=n_tensors),
        {"scaling.scale": Argument(_SCALE), "scaling.found_inf": Argument(_FOUND_INF)},
        host_array=("tensors", _TENSORS, n_tensors * len(_SPARE)),
        threads=THREADS,
        blocks=Blocks(per_group=1, group_rows=1),
        blocks_per_multiprocessor=BLOCKS_PER_MULTIPROCESSOR,
    )
    return Plan(Schedule((launch,), chunk_rows=2**31))


@cache
def _program(device: str, n_tensors: int) -> Program:
    runner = Runner(
        device,
        lambda limits, _: plan_lazy_update(n_tensors),
        lambda _: CpuLazyUpdate(n_tensors, (_TENSORS, _SCALE, _FOUND_INF)),
        {},
    )
    return runner.prepare([None])[0]
