from ngpnet._runtime.context cimport Context, Visit
from ngpnet._runtime.driver cimport Address, Handle, Status


cdef enum:
    LEGACY_STREAM = 1  # CUDA's default stream, as the array protocols write it; 0 means the same


cdef class Device:
    cdef Context context
    cdef readonly str name
    cdef readonly bint is_gpu
    cdef readonly int ordinal
    cdef readonly object limits
    cdef object compile
    cdef dict functions  # Kernel -> handle
    cdef object in_flight  # (event, what it keeps alive), oldest first
    cdef object shared_stream  # the Stream for context.stream, once one was asked for

    cdef int check(self, Status status, str doing) except -1
    cdef int enter(self, Visit* visit) except -1
    cdef int leave(self, Visit* visit, Status status, str doing) except -1

    cdef int load(self, list kernels) except -1
    cdef int compile_ahead(self, list kernels, bint spare) except -1
    cdef int copy(self, Address to, Address source, size_t size, Handle stream) except -1
    cdef int download(self, Address to, Address source, size_t size) except -1
    cdef Status fill_zeros(self, Address address, size_t size, Handle stream) noexcept nogil
    cdef bint holds(self, Address start, size_t size) noexcept nogil

    cdef bint is_capturing(self, Handle stream) except -1
    cdef int order(self, Handle first, Handle then) except -1
    cdef int synchronize_stream(self, Handle stream) except -1
    cdef int follow(self, Handle stream, set waiters, list objects) except -1
    cdef int release_finished(self, bint thorough) except -1


cpdef Device get_device(object device=*)


cdef class Stream:
    cdef Device place
    cdef Handle raw
    cdef bint owned
    cdef bint closed
    cdef object owner  # of a borrowed handle

    cdef Handle get(self) except? NULL


cdef Handle stream_handle(Device device, object stream) except? NULL
cpdef Stream as_stream(Device device, object stream)
