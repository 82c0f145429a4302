"""Scratch from a framework's allocator. ngpnet/torch/scratch.py has the rules for large sizes."""

cdef size_t MOST_SMALL_BYTES = 2**25  # so much or less is taken like any tensor
SMALL_BYTES = MOST_SMALL_BYTES


cdef class Scratch:
    """Of one GPU. A subclass has `take_large` and `give_back_large`."""

    def __init__(self, gpu, allocate, deallocate, enter_device, leave_device):
        self.gpu, self.allocate, self.deallocate = gpu, allocate, deallocate
        self.enter_device, self.leave_device = enter_device, leave_device

    cdef object take(self, size_t size, stream):
        """An address for work on `stream`, which must be the current one, until `give_back`."""
        cdef size_t power_of_two = 1
        earlier_device = self.enter_device(self.gpu)
        try:
            if size > MOST_SMALL_BYTES:
                return self.take_large(size, stream)
            while power_of_two < size:
                power_of_two *= 2
            return self.allocate(power_of_two, stream)
        finally:
            self.leave_device(earlier_device)

    cdef int give_back(self, address, size_t size, stream) except -1:
        """Once the work is enqueued."""
        try:
            if size > MOST_SMALL_BYTES:
                self.give_back_large(address, stream)
        finally:
            self.deallocate(address)
        return 0
