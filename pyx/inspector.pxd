from ngpnet._runtime.dlpack cimport DL_CUDA, DLTensor, ExportTensor


cdef class Inspector:
    cdef object tensor_type, parameter_type, is_negated
    cdef ExportTensor export_tensor

    cdef bint is_plain(self, tensor, DLTensor* view) except -1


cdef inline int type_code(int code, int bits) noexcept:
    return code << 8 | bits


cdef inline int gpu_of(const DLTensor* view) noexcept:
    """Its ordinal, or -1 for the CPU."""
    return view.ordinal if view.device_type == DL_CUDA else -1
