from libc.stdint cimport int64_t, uint64_t
from libcpp.atomic cimport atomic
from ngpnet_api cimport NgpnetApi, NgpnetArguments

from ngpnet._runtime.context cimport Context
from ngpnet._runtime.cpu cimport CpuField
from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport Address, Status
from ngpnet._runtime.program cimport Plan
from ngpnet._runtime.spans cimport Spans


cdef enum PassKind:  # positions in PASS_NAMES
    FORWARD, BACKWARD, DOUBLE_BACKWARD


cdef enum:
    VARIANTS = 64  # of each kind: there is a bit for each optional buffer of `Pass`, in its order


cdef class CApi:
    cdef NgpnetApi table
    cdef Device place
    cdef CpuField cpu  # None on a GPU
    cdef size_t saved_per_tile
    cdef atomic[uint64_t] prepared[3]  # a bit for each variant, set once its plan is in `plans`
    cdef const Plan* plans[3][VARIANTS]
    cdef list programs  # which own those plans
    cdef atomic[long] holders  # outstanding calls of `retain`

    cdef int publish(self, PassKind kind, int variant, program) except -1
    cdef size_t lend(self) except 0
    cdef void abandon(self) noexcept


cdef int variant_of(const uint64_t* bindings) noexcept nogil
cdef int run_on_cpu(CpuField cpu, PassKind kind, const uint64_t* bindings) noexcept nogil


cdef struct Claims:
    Spans spans
    void* device  # a Device
    int status  # of the first buffer that was refused


cdef const char* last_error() noexcept nogil

cdef Address claim(
    Claims* claims, const char* name, const void* start, size_t count, size_t item, bint written
) noexcept nogil
cdef int check_struct(const NgpnetArguments* given) noexcept nogil
cdef int check_rows(int64_t n) noexcept nogil
cdef int check_size(const char* name, size_t size, size_t needed) noexcept nogil

cdef int not_prepared(const char* what, int variant) noexcept nogil
cdef int from_driver(const Context* context, Status status) noexcept nogil
cdef int null(const char* name) noexcept nogil
cdef int invalid(const char* pattern, const char* name) noexcept nogil
cdef int fail(int code, const char* pattern, const char* name) noexcept nogil
