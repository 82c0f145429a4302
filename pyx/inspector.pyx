"""Learns all about a tensor: in one C call where there is DLPack's exchange API, which needs no
linking, and otherwise from its attributes.

A *plain* tensor is just row-major memory, on the CPU or a GPU, with at least one element.
"""

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid

from ngpnet._runtime.dlpack cimport DL_CPU, DL_CUDA, DLPackExchangeAPI, DLTensor

from ngpnet.dtypes import DLPACK_TYPES

cdef const char* CAPSULE_NAME = "dlpack_exchange_api"


@cython.final
cdef class Inspector:
    def __init__(self, exchange_api, framework):
        """`framework` is as in ngpnet/torch/internals.py. No subclass of its types is plain.

        Its `is_negated(tensor)` tells of a sign that is not in memory, which DLPack leaves out.
        """
        cdef const DLPackExchangeAPI* api = NULL
        if PyCapsule_IsValid(exchange_api, CAPSULE_NAME):
            api = <const DLPackExchangeAPI*>PyCapsule_GetPointer(exchange_api, CAPSULE_NAME)
        self.export_tensor = api.export_tensor if api and api.major == 1 else NULL
        self.tensor_type, self.parameter_type = framework.tensor_type, framework.parameter_type
        self.is_negated = framework.is_negated
        self.type_codes = {dtype: type_code_named(name) for name, dtype in framework.dtypes.items()}

    cdef bint is_plain(self, tensor, Plain* found) except -1:
        if type(tensor) is not self.tensor_type and type(tensor) is not self.parameter_type:
            return False
        if self.is_negated(tensor):
            return False
        if self.export_tensor:
            is_row_major = self.read_export(tensor, found)
        else:
            is_row_major = self.read_attributes(tensor, found)
        if not (is_row_major and found.address and count_elements(&found.shape)):
            return False
        return found.address & ((found.type_code & 255) // 8 - 1) == 0

    cdef bint read_export(self, tensor, Plain* found) noexcept:
        cdef DLTensor view
        cdef int64_t count = 1
        if self.export_tensor(<void*>tensor, &view):
            PyErr_Clear()  # it has no memory of its own, or is sparse
            return False
        if view.data == NULL or view.device_type not in (DL_CPU, DL_CUDA) or view.ndim > MOST_AXES:
            return False
        found.address, found.shape.ndim = <size_t>view.data + view.byte_offset, view.ndim
        found.gpu = view.ordinal if view.device_type == DL_CUDA else -1
        found.type_code = type_code(view.code, view.bits)
        for axis in reversed(range(view.ndim)):
            if view.shape[axis] > 1 and view.strides[axis] != count:
                return False
            found.shape.sizes[axis] = view.shape[axis]
            count *= view.shape[axis]
        return True

    cdef bint read_attributes(self, tensor, Plain* found) except -1:
        try:
            found.address, sizes = tensor.data_ptr(), tensor.shape
        except RuntimeError:  # likewise
            return False
        found.gpu = tensor.get_device() if tensor.is_cuda else -1
        found.type_code, found.shape.ndim = self.type_codes.get(tensor.dtype, 0), len(sizes)
        if not (found.gpu >= 0 or tensor.is_cpu) or found.shape.ndim > MOST_AXES:
            return False
        for axis in range(found.shape.ndim):
            found.shape.sizes[axis] = sizes[axis]
        return found.type_code and tensor.is_contiguous()


cdef int type_code_named(str dtype) except -1:
    code, bits = DLPACK_TYPES[dtype]
    return type_code(code, bits)


cdef inline int type_code(int code, int bits) noexcept:
    return code << 8 | bits
