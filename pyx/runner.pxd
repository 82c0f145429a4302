from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from ngpnet._runtime.call cimport Call
from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport Handle, Status
from ngpnet._runtime.program cimport Extent, Program
from ngpnet._runtime.bindings cimport BIND_COUNT

cdef int FORWARD, BACKWARD, DOUBLE_BACKWARD, TRIPLE_BACKWARD  # kinds


cdef struct Buffer:  # as in ngpnet/variants.py
    int64_t width
    size_t item_bytes
    bint per_row, is_result
    void* dtype  # a str


cdef class Runner:
    cdef Device device
    cdef object make_plan, make_cpu_program
    cdef dict programs  # by variant
    cdef Buffer buffers[BIND_COUNT]  # all zero where none is declared
    cdef Extent extents[BIND_COUNT]
    cdef dict declared  # keeps what `buffers` points to
    cdef vector[int] results  # their bindings

    cdef Program program(self, variant)
    cdef int run(self, Call call, variant, uint64_t* bindings, workspace) except -1
    cdef int read(self, Call call, uint64_t* bindings, int binding, buffer) except -1
    cdef size_t buffer_bytes(self, int binding, const uint64_t* bindings) noexcept nogil
    cdef bint has_results(self, const uint64_t* bindings) noexcept nogil
    cdef Status fill_zeros(self, uint64_t* bindings, Handle stream) noexcept nogil
    cdef int write_zeros(self, uint64_t* bindings, Handle stream) except -1


cdef class FieldRunner(Runner):
    cdef size_t saved_per_tile

    cdef size_t saved_bytes(self, int64_t n, int64_t n_fields) noexcept nogil
    cdef int missing_binding(self, int kind, const uint64_t* bindings) noexcept nogil
    cdef bint has_work(self, int kind, const uint64_t* bindings) noexcept nogil
    cdef int run_pass(self, Call call, int kind, uint64_t* bindings, workspace) except -1


cdef int variant_of(int kind, const uint64_t* bindings) noexcept nogil
