from libc.stdint cimport int64_t, uint64_t

from ngpnet._device cimport Device
from ngpnet._driver cimport Address, Handle
from ngpnet._spans cimport Spans
from ngpnet._view cimport View


cdef enum:
    ROW_BITS = 40  # a call has at most 2^40 rows, so that no size in bytes overflows
    NULL_PAGE_BYTES = 4096  # a lower address is some other number, in a pointer's place
    FLAT = -1  # in place of a number of rows: the buffer has one axis


cdef class Call:
    cdef Device device
    cdef Handle raw_stream
    cdef object stream_owner
    cdef Spans spans  # each named by a str, which outlives the call
    cdef bint capturing  # known once there are `views`
    cdef list views
    cdef list owners  # of our own arrays' memory, which another thread may close meanwhile
    cdef set waiters  # handles of the streams of `views`, which must wait for this call
    cdef list names  # holds those that came from Python

    cpdef View view(self, str name, object array)
    cdef Address matrix(
        self, str name, object buffer, int64_t rows, int64_t columns, str dtype, bint written
    ) except? 1
    cdef Address bytes(self, str name, object buffer, size_t size, bint written) except? 1
    cdef Address claim(
        self, str name, Address start, size_t size, size_t alignment, bint written
    ) except? 1
    cpdef finish(self)


cdef Call begin_call(Device device, object stream)
cpdef uint64_t integer_in(str name, object value, uint64_t least, uint64_t most) except? 1
cdef int require(str name, Address address, bint needed) except -1
cdef bint may_use(Device device, Address start, size_t size) noexcept nogil
