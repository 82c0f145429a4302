"""PyTorch's memory. Large scratch is taken so that batches of varying sizes reserve little more.

Its allocator keeps every block that it has made, and never joins two. So each record size would
leave a block behind; and once another tensor has a piece of the largest, that is made again.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.cuda import is_current_stream_capturing

from ngpnet._runtime.allocator import Allocator
from ngpnet._runtime.device import Stream
from ngpnet.rounding import floor_power_of_two, round_up
from ngpnet.torch.internals import (
    allocate,
    deallocate,
    empty_strided_on,
    enter_device,
    leave_device,
)


@dataclass
class _Block:
    """The large scratch of one stream's calls, which is free between them.

    The allocator gives memory only to the stream that it was made for. So this is made for a stream
    that runs nothing, where no tensor can cut into it; and it has one size, the most so far.
    """

    owner: Stream
    size: int = 0


_blocks: dict[tuple[int, int], _Block] = {}  # by the GPU and the stream that use it


def allocator_for(device: torch.device) -> Allocator:
    functions = empty_strided_on(device), allocate, deallocate, enter_device, leave_device
    return _GpuAllocator(device, *functions) if device.type == "cuda" else Allocator(-1, *functions)


class _GpuAllocator(Allocator):
    def __init__(self, device: torch.device, *functions: Any) -> None:
        super().__init__(device.index, *functions)
        self._is_cached = torch.cuda.get_allocator_backend() == "native"
        self._lent: dict[int, _Block] = {}  # by address

    def take_large(self, size: int, stream: int) -> int:
        # A captured graph has a pool of its own, which serves only the captured stream.
        if not self._is_cached or is_current_stream_capturing():
            return allocate(size, stream)
        block = _blocks.get(key := (self.gpu, stream))
        if block is None or size > block.size:
            block = _grown_block(key, size)
        address = allocate(max(block.size, size), block.owner.handle)  # as other threads resize it
        self._lent[address] = block
        return address

    def give_back_large(self, address: int, stream: int) -> None:
        if block := self._lent.pop(address, None):
            block.owner.wait(stream)  # the allocator may wait only for that before it unmaps


def _grown_block(key: tuple[int, int], size: int) -> _Block:
    if key not in _blocks:
        _blocks.setdefault(key, _Block(Stream(f"cuda:{key[0]}", blocking=False)))
    block = _blocks[key]
    if block.size:
        # The one way to be rid of the outgrown block. Some versions refuse while any thread fills a
        # private pool.
        with suppress(RuntimeError):
            torch.cuda.empty_cache()
    block.size = round_up(size, floor_power_of_two(size) // 4)  # at most 20 times in all
    return block


def forget_sizes() -> None:
    """Lets the blocks start small again, once the allocator's cache has been emptied."""
    for block in list(_blocks.values()):
        block.size = 0
