"""Learns all about a tensor in one C call, by DLPack's exchange API, which needs no linking.

A *plain* tensor is just row-major memory, on the CPU or a GPU, with at least one element.
"""

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t

from ngpnet._runtime.dlpack cimport DL_CPU, DLPackExchangeAPI

from ngpnet.dtypes import DLPACK_TYPES

cdef const char* CAPSULE_NAME = "dlpack_exchange_api"


@cython.final
cdef class Inspector:
    def __init__(self, exchange_api, tensor_type, parameter_type, is_negated):
        """Without the API's capsule, no tensor counts as plain. Nor does one of another type.

        `is_negated(tensor)` tells of a sign that is not in memory, which DLPack leaves out.
        """
        cdef const DLPackExchangeAPI* api
        self.tensor_type, self.parameter_type = tensor_type, parameter_type
        self.is_negated = is_negated
        if PyCapsule_IsValid(exchange_api, CAPSULE_NAME):
            api = <const DLPackExchangeAPI*>PyCapsule_GetPointer(exchange_api, CAPSULE_NAME)
            self.export_tensor = api.export_tensor if api.major == 1 else NULL

    cdef bint is_plain(self, tensor, DLTensor* view) except -1:
        """If it is, `view` describes it until the tensor changes, and has no `byte_offset`."""
        if type(tensor) is not self.tensor_type and type(tensor) is not self.parameter_type:
            return False
        if self.export_tensor == NULL or self.is_negated(tensor):
            return False
        if self.export_tensor(<void*>tensor, view):
            PyErr_Clear()  # it has no memory of its own, or is sparse
            return False
        if view.data == NULL or view.device_type not in (DL_CPU, DL_CUDA):
            return False
        view.data, view.byte_offset = <char*>view.data + view.byte_offset, 0
        return is_row_major(view) and <size_t>view.data & (view.bits // 8 - 1) == 0


cdef int type_code_named(str dtype) except -1:
    cdef DLTensor view
    view.code, view.bits = DLPACK_TYPES[dtype]
    return type_code_of(&view)


cdef bint is_row_major(const DLTensor* view) noexcept:
    cdef int64_t count = 1
    for axis in reversed(range(view.ndim)):
        if view.shape[axis] > 1 and view.strides[axis] != count:
            return False
        count *= view.shape[axis]
    return count > 0
