from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from ngpnet._runtime.call cimport Call
from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport Address


cdef class Batch:
    cdef Call call
    cdef uint64_t* bindings
    cdef int64_t n_input_dims, n_output_dims
    cdef bint capturing, has_n
    cdef int terms  # a `Terms`
    cdef dict drawn_widths  # with `batch_size`, the floats in a row of each array, by binding

    cdef int read(self, x, target, pdf, tuple options, n, batch_size) except -1
    cdef object placed(self, str name, buffer)
    cdef int read_rows(self, int binding, str name, buffer, int64_t width) except -1
    cdef int read_shaped(self, int binding, str name, buffer, tuple row_shape) except -1
    cdef int read_weight(self, int term, weights, str target_name, bint has_target) except -1
    cdef int check_is_pointer(self, int term, value) except -1


cdef Batch begin_batch(
    Call call, uint64_t* bindings, int64_t n_input_dims, int64_t n_output_dims, bint capturing
)


cdef enum:
    MOST_TERMS = 3


cdef class LossCells:
    cdef Device device
    cdef list pages
    cdef size_t n_cells
    cdef vector[Address] unused

    cdef Loss take(self)


cdef class Loss:
    cdef LossCells cells  # None once `values` are known
    cdef Address address
    cdef int n_terms  # that the step writes; the others are 0
    cdef float values[MOST_TERMS]
    cdef bint is_unordered  # the shared stream does not wait for the step
    cdef bint is_captured

    cdef int read(self) except -1
    cdef void release(self) noexcept
