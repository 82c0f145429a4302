"""Large scratch from PyTorch's allocator, taken so that varying batches reserve little more.

The allocator keeps every block that it has made, and never joins two. So each record size would
leave a block behind; and once another tensor has a piece of the largest, that is made again.
"""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch.cuda import is_current_stream_capturing

from ngpnet._runtime.device import Stream
from ngpnet._runtime.scratch import Scratch
from ngpnet.rounding import floor_power_of_two, round_up
from ngpnet.torch.internals import allocate, deallocate, enter_device, leave_device


@dataclass
class _Block:
    """The large scratch of one stream's calls, which is free between them.

    The allocator gives memory only to the stream that it was made for. So this is made for a stream
    that runs nothing, where no tensor can cut into it; and it has one size, the most so far.
    """

    owner: Stream
    size: int = 0


_blocks: dict[tuple[int, int], _Block] = {}  # by the GPU and the stream that use it


class TorchScratch(Scratch):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device.index, allocate, deallocate, enter_device, leave_device)
        self._device = device
        self._is_cached = torch.cuda.get_allocator_backend() == "native"
        self._lent: dict[int, _Block] = {}  # by address

    def take_large(self, size: int, stream: int) -> int:
        # A captured graph has a pool of its own, which serves only the captured stream.
        if not self._is_cached or is_current_stream_capturing():
            return allocate(size, stream)
        block = self._block_for(size, stream)
        address = allocate(block.size, block.owner.handle)
        self._lent[address] = block
        return address

    def give_back_large(self, address: int, stream: int) -> None:
        if block := self._lent.pop(address, None):
            block.owner.wait(stream)  # the allocator may wait only for that before it unmaps

    def _block_for(self, size: int, stream: int) -> _Block:
        key = self._device.index, stream
        if key not in _blocks:
            _blocks.setdefault(key, _Block(Stream(str(self._device), blocking=False)))
        block = _blocks[key]
        if size > block.size:
            if block.size:
                # The one way to be rid of the outgrown block. Some versions refuse while any
                # thread fills a private pool.
                with suppress(RuntimeError):
                    torch.cuda.empty_cache()
            block.size = round_up(size, floor_power_of_two(size) // 4)  # at most 20 times in all
        return block


def forget_sizes() -> None:
    """Lets the blocks start small again, once the allocator's cache has been emptied."""
    for block in list(_blocks.values()):
        block.size = 0
