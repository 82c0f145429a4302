from libc.stdint cimport int64_t, uint64_t

from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport Address, Handle


cdef enum:
    ROW_BITS = 40  # a call has at most 2^40 rows, so that no size in bytes overflows
    FIELD_BITS = 28  # and at most 2^28 fields, whose rows count together
    NULL_PAGE_BYTES = 4096  # a lower address is some other number, in a pointer's place
    FLAT = -1  # in place of a number of rows or columns: the buffer lacks that axis
    MOST_RANGES = 24


# The memory that one call uses, as plain C data, so that Python's calls and the C table share it.
cdef struct ByteRange:
    Address start, end
    bint written
    const void* name  # in whichever form the caller's messages need


cdef struct ByteRanges:
    ByteRange at[MOST_RANGES]
    int count


cdef class View:
    cdef Device place
    cdef Address address
    cdef readonly tuple shape
    cdef readonly str dtype_name
    cdef readonly size_t nbytes
    cdef bint read_only
    cdef object owner  # keeps the memory valid; None once closed
    cdef Handle stream  # where the owner's next work on it will go
    cdef bint is_ours  # a DeviceArray, which is freed in the order of `stream`
    cdef bint is_temporary  # a pooled one

    cdef int check_open(self, str name) except -1


cdef class Call:
    cdef Device device
    cdef Handle raw_stream
    cdef object stream_owner
    cdef ByteRanges ranges  # each named by a str, which outlives the call
    cdef bint capturing, knows_capturing
    cdef list views
    cdef list owners  # of our own arrays' memory, which another thread may close meanwhile
    cdef set waiters  # handles of the streams of `views`, which must wait for this call
    cdef list names  # holds those that came from Python

    cdef bint is_captured(self) except -1
    cpdef View view(self, str name, object array)
    cdef Address matrices(
        self, str name, buffer, int64_t count, int64_t rows, int64_t columns, str dtype,
        size_t item, bint written,
    ) except? 1
    cdef Address bytes(self, str name, object buffer, size_t size, bint written) except? 1
    cdef Address claim(
        self, str name, Address start, size_t size, size_t alignment, bint written
    ) except? 1
    cpdef finish(self)


cpdef bint is_array(object value) except -1
cdef Call begin_call(Device device, object stream)
cpdef uint64_t integer_in(str name, object value, uint64_t least, uint64_t most) except? 1
cdef int require(str name, Address address, bint needed) except -1
cdef bint may_use(Device device, Address start, size_t size) noexcept nogil
cdef const void* add_range(ByteRanges* ranges, ByteRange added) noexcept nogil
