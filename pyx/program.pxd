# The C twins of the classes in ngpnet/plan/program.py, with the kernels loaded.

from libc.stdint cimport int64_t, uint64_t

from ngpnet._runtime.context cimport Context
from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport Address, Handle, Status


cdef enum:
    TILE_ROWS = 64
    ALIGNMENT = 256  # of SCRATCH and SAVED


cdef struct Argument:
    int binding
    int64_t offset, per_tile, per_row


cdef struct Launch:
    Handle function
    unsigned threads, shared_bytes
    int64_t fixed_blocks, blocks_per_group, group_rows, most_blocks
    Argument* arguments
    int n_arguments
    bint last_chunk_only, starts_early


cdef struct Schedule:
    Launch* launches
    int n_launches
    int64_t chunk_rows, scratch_fixed, scratch_per_tile


cdef struct Plan:
    Schedule small, large
    int64_t small_rows  # -1 without a small schedule


cdef class Program:
    cdef Device device
    cdef Plan plan


cdef inline int64_t tiles_in(int64_t rows) noexcept nogil:
    return (rows + TILE_ROWS - 1) // <int64_t>TILE_ROWS


cdef inline size_t with_room_to_align(size_t size) noexcept nogil:
    return size + ALIGNMENT - 1 if size else 0


cdef inline Address aligned(Address address) noexcept nogil:
    return (address + ALIGNMENT - 1) & ~<Address>(ALIGNMENT - 1)


cdef size_t scratch_bytes(const Plan* plan, int64_t n) noexcept nogil
cdef size_t workspace_up_to(const Plan* plan, int64_t n) noexcept nogil
cdef Status execute(
    const Context* context, const Plan* plan, uint64_t* bindings, Address workspace, Handle stream
) noexcept nogil
