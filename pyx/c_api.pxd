from libc.stdint cimport int64_t, uint64_t
from libcpp.atomic cimport atomic
from ngpnet_api cimport NgpnetApi

from ngpnet._runtime.runner cimport FieldRunner


cdef class CApi:
    cdef NgpnetApi table
    cdef FieldRunner runner
    cdef atomic[uint64_t] prepared_kinds  # a bit for each
    cdef atomic[size_t]* prepared  # by variant, the address of its `Program` or 0
    cdef list programs  # keeps those, even once the field is closed
    cdef atomic[int64_t] holders  # outstanding calls of `retain`

    cdef int publish(self, list variants, list programs) except -1
    cdef size_t lend(self) except 0
    cdef void abandon(self) noexcept
