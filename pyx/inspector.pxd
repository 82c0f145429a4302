from libc.stdint cimport int64_t, uint64_t

from ngpnet._runtime.dlpack cimport MOST_AXES, ExportTensor


cdef struct Shape:
    int ndim
    int64_t sizes[MOST_AXES]


cdef struct Plain:  # a plain tensor
    uint64_t address
    int gpu  # its ordinal, or -1 for the CPU
    int type_code
    Shape shape


cdef class Inspector:
    cdef object tensor_type, parameter_type, is_negated
    cdef dict type_codes  # by the framework's type
    cdef ExportTensor export_tensor

    cdef bint is_plain(self, tensor, Plain* found) except -1
    cdef bint read_export(self, tensor, Plain* found) noexcept
    cdef bint read_attributes(self, tensor, Plain* found) except -1


cdef int type_code_named(str dtype) except -1


cdef inline bint are_equal(const Shape* first, const Shape* second) noexcept:
    if first.ndim != second.ndim:
        return False
    for axis in range(first.ndim):
        if first.sizes[axis] != second.sizes[axis]:
            return False
    return True


cdef inline int64_t count_elements(const Shape* shape) noexcept:
    cdef int64_t count = 1
    for axis in range(shape.ndim):
        count *= shape.sizes[axis]
    return count
