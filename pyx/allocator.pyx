"""Results and scratch from a framework's memory on one device."""

from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM

from ngpnet._runtime.dlpack cimport MOST_AXES


cpdef enum:
    MOST_SMALL_BYTES = 1 << 25  # so much scratch or less is taken like any tensor


cdef class Allocator:
    """A GPU's has `take_large` and `give_back_large`; see ngpnet/torch/allocators.py."""

    def __init__(self, int gpu, empty_strided, allocate, deallocate, enter_device, leave_device):
        """The first two functions serve the current GPU."""
        self.gpu, self.empty_strided = gpu, empty_strided
        self.allocate, self.deallocate = allocate, deallocate
        self.enter_device, self.leave_device = enter_device, leave_device

    cdef object new_tensor(self, const Shape* shape, dtype):
        cdef int64_t steps[MOST_AXES]
        cdef int64_t count = 1
        for axis in reversed(range(shape.ndim)):
            steps[axis] = count
            count *= max(shape.sizes[axis], 1)
        sizes, strides = as_tuple(shape.sizes, shape.ndim), as_tuple(steps, shape.ndim)
        cdef int earlier_gpu = self.enter()
        try:
            return self.empty_strided(sizes, strides, dtype)
        finally:
            self.leave(earlier_gpu)

    cdef object take_scratch(self, size_t size, stream):
        """An address for work on `stream`, which must be the current one, until `give_back`."""
        cdef size_t power_of_two = 1
        cdef int earlier_gpu = self.enter()
        try:
            if size > MOST_SMALL_BYTES:
                return self.take_large(size, stream)
            while power_of_two < size:
                power_of_two *= 2
            return self.allocate(power_of_two, stream)
        finally:
            self.leave(earlier_gpu)

    cdef int give_back(self, address, size_t size, stream) except -1:
        """Once the work is enqueued."""
        try:
            if size > MOST_SMALL_BYTES:
                self.give_back_large(address, stream)
        finally:
            self.deallocate(address)
        return 0

    cdef int enter(self) except? -2:
        """Makes its GPU the current one, and returns the one that was."""
        return self.gpu if self.gpu < 0 else self.enter_device(self.gpu)

    cdef int leave(self, int earlier_gpu) except -1:
        if earlier_gpu != self.gpu:
            self.leave_device(earlier_gpu)
        return 0


cdef tuple as_tuple(const int64_t* numbers, int count):
    cdef tuple result = PyTuple_New(count)
    for i in range(count):
        number = <object>numbers[i]
        Py_INCREF(number)
        PyTuple_SET_ITEM(result, i, number)
    return result
