from libc.stdint cimport int64_t

from ngpnet._runtime.inspector cimport Shape


cdef class Allocator:
    cdef readonly int gpu  # its ordinal, or -1 for the CPU
    cdef object empty_strided, allocate, deallocate, enter_device, leave_device

    cdef object new_tensor(self, const Shape* shape, dtype)
    cdef object take_scratch(self, size_t size, stream)
    cdef int give_back(self, address, size_t size, stream) except -1
    cdef int enter(self) except? -2
    cdef int leave(self, int earlier_gpu) except -1


cdef tuple as_tuple(const int64_t* numbers, int count)
