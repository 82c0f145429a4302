cdef class Scratch:
    cdef object gpu, allocate, deallocate, enter_device, leave_device

    cdef object take(self, size_t size, stream)
    cdef int give_back(self, address, size_t size, stream) except -1
