"""A GPU, real or emulated, that keeps account of what it holds and can pretend to be full.

The account is of one device object, so other processes on the same card do not show in it.
"""

import ctypes
import functools
import math

from tests.runtime.recording import device_with, members_of

OUT_OF_MEMORY = 2
KINDS = ("memory", "event", "stream", "module")


class Ledger:
    """`held[kind]` maps each live address or handle to its size, which for a handle is 0."""

    def __init__(self, backend):
        self.held = {kind: {} for kind in KINDS}
        self.idle_bytes = 0  # freed into the pool, which keeps them until it is trimmed
        self.reset()
        self._driver = members_of(backend)
        members = self._driver | {
            "allocate": functools.partial(self._allocate, "allocate"),
            "pool_allocate": functools.partial(self._allocate, "pool_allocate"),
            "free": functools.partial(self._destroy, "memory", "free"),
            "pool_free": self._pool_free,
            "pool_trim": self._pool_trim,
            "pool_create": self._pool_create,
            "event_create": functools.partial(self._create, "event", "event_create"),
            "event_destroy": functools.partial(self._destroy, "event", "event_destroy"),
            "stream_create": functools.partial(self._create, "stream", "stream_create"),
            "stream_destroy": functools.partial(self._destroy, "stream", "stream_destroy"),
            "module_load": self._module_load,
        }
        if backend == "emulator":
            for member in ("launch", "graph_launch"):
                members[member] = functools.partial(self._launch, member)
        self.device = device_with(backend, members)

    def reset(self):
        self.capacity = math.inf  # in bytes
        self.allocations_left = math.inf
        self.emulates_kernels = True

    def counts(self):
        return {kind: len(held) for kind, held in self.held.items()}

    def bytes_in_use(self):
        return sum(self.held["memory"].values())

    def reserved_by_a_real_pool(self):
        from cuda.bindings import driver

        reserved = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        status, size = driver.cuMemPoolGetAttribute(driver.CUmemoryPool(self._pool), reserved)
        assert not status, status
        return int(size)

    def _create(self, kind, member, result, *arguments, size=0):
        status = self._driver[member](result, *arguments)
        if not status:
            self.held[kind][ctypes.c_uint64.from_address(result).value] = size
        return status

    def _destroy(self, kind, member, handle, *arguments):
        del self.held[kind][handle]
        return self._driver[member](handle, *arguments)

    def _allocate(self, member, result, size, *arguments):
        reused = min(size, self.idle_bytes) if member == "pool_allocate" else 0
        needed = self.bytes_in_use() + self.idle_bytes + size - reused
        if needed > self.capacity or not self.allocations_left:
            return OUT_OF_MEMORY
        status = self._create("memory", member, result, size, *arguments, size=size)
        if not status:
            self.allocations_left -= 1
            self.idle_bytes -= reused
        return status

    def _pool_free(self, address, *arguments):
        self.idle_bytes += self.held["memory"][address]
        return self._destroy("memory", "pool_free", address, *arguments)

    def _pool_trim(self, *arguments):
        self.idle_bytes = 0
        return self._driver["pool_trim"](*arguments)

    def _pool_create(self, result, *arguments):
        status = self._driver["pool_create"](result, *arguments)
        self._pool = ctypes.c_uint64.from_address(result).value
        return status

    def _module_load(self, *arguments):
        self.held["module"][len(self.held["module"])] = 0  # the emulator's handles can repeat
        return self._driver["module_load"](*arguments)

    def _launch(self, member, *arguments):
        return self._driver[member](*arguments) if self.emulates_kernels else 0


ledger_of = functools.cache(Ledger)  # a device lasts as long as the process, and calls back
