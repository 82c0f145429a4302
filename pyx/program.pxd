from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport Address, DriverTable, Handle, LaunchConfig, Status
from ngpnet._runtime.bindings cimport BIND_COUNT


cdef extern from "replay.h" namespace "ngpnet" nogil:
    cppclass Replay:
        bint begin(const DriverTable& driver, Handle stream)
        void add(const DriverTable&, const LaunchConfig&, Handle function, void* words, size_t size)
        bint finish(const DriverTable& driver)
        void clear(const DriverTable& driver)
        bint has_graph()


cdef enum:
    TILE_ROWS = 64
    ALIGNMENT = 256  # of SCRATCH and SAVED


# The classes of ngpnet/plan/program.py, as the executor reads them.
cdef struct Argument:
    int binding
    int64_t offset, per_tile, per_row
    bint is_on_host


cdef cppclass Launch:
    Handle function
    unsigned threads, shared_bytes
    int64_t fixed_blocks, blocks_per_group, group_rows, most_blocks, doubles_from
    vector[Argument] arguments
    bint last_chunk_only, starts_early


cdef cppclass Schedule:
    vector[Launch] launches
    int64_t chunk_rows, scratch_fixed, scratch_per_tile
    bint is_loaded, may_replay
    Replay replay


cdef struct Extent:  # the bytes of one field's part of a buffer
    int64_t fixed, per_row, per_tile


cdef class Program:
    cdef Device device
    cdef str action  # for errors
    cdef list kernels
    cdef Extent extents[BIND_COUNT]  # all zero where the fields share a binding

    cdef int load(self) except -1
    cdef int load_for(self, int64_t n, int64_t n_fields) except -1
    cdef int compile_ahead(self) except -1
    cdef size_t scratch_bytes(self, int64_t n, int64_t n_fields) noexcept nogil
    cdef size_t scratch_up_to(self, int64_t n, int64_t n_fields) noexcept nogil
    cdef Status execute(self, uint64_t* bindings, Address workspace, Handle stream) noexcept nogil
    cdef Status execute_field(self, const uint64_t* bindings) noexcept nogil
    cdef int launch(self, uint64_t* bindings, Address workspace, Handle stream) except -1


cdef enum:
    SMALL, LARGE, CROWDED, N_SCHEDULES


cdef class GpuProgram(Program):
    cdef Schedule small, large, crowded  # Cython would not destroy an array of them
    cdef Schedule* schedules[N_SCHEDULES]
    cdef int64_t small_rows  # -1 without a small schedule
    cdef int64_t crowd  # more than any call has, without a crowded one
    cdef list kernels_of  # each of `schedules`

    cdef int load_schedule(self, int index) except -1
    cdef int schedule_for(self, int64_t n, int64_t n_fields) noexcept nogil


cdef int read_bindings(dict values, uint64_t* bindings) except -1


cdef inline int64_t tiles_in(int64_t rows) noexcept nogil:
    return (rows + TILE_ROWS - 1) // <int64_t>TILE_ROWS


cdef inline size_t bytes_of(const Extent* extent, int64_t n) noexcept nogil:
    return extent.fixed + extent.per_row * n + extent.per_tile * tiles_in(n)


cdef inline size_t with_room_to_align(size_t size) noexcept nogil:
    return size + ALIGNMENT - 1 if size else 0


cdef inline Address aligned(Address address) noexcept nogil:
    return (address + ALIGNMENT - 1) & ~<Address>(ALIGNMENT - 1)
