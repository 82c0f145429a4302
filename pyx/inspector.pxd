from libc.stdint cimport int64_t

from ngpnet._runtime.dlpack cimport DL_CUDA, DLTensor, ExportTensor


cdef class Inspector:
    cdef object tensor_type, parameter_type, is_negated
    cdef ExportTensor export_tensor

    cdef bint is_plain(self, tensor, DLTensor* view) except -1


cdef int type_code_named(str dtype) except -1


cdef inline int type_code_of(const DLTensor* view) noexcept:
    return view.code << 8 | view.bits


cdef inline bint has_shape(const DLTensor* view, const int64_t* sizes, int ndim) noexcept:
    if view.ndim != ndim:
        return False
    for axis in range(ndim):
        if view.shape[axis] != sizes[axis]:
            return False
    return True


cdef inline int gpu_of(const DLTensor* view) noexcept:
    """Its ordinal, or -1 for the CPU."""
    return view.ordinal if view.device_type == DL_CUDA else -1
