# The structs of DLPack 1.0, and of the unversioned protocol before it.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_CUDA_HOST = 3
    DL_CUDA_MANAGED = 13
    DL_READ_ONLY = 1
    MOST_AXES = 8  # of our own arrays


cdef struct DLTensor:
    void* data
    int32_t device_type
    int32_t ordinal
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in elements; null for row-major
    uint64_t byte_offset


cdef struct DLManagedTensor:
    DLTensor tensor
    void* owner
    void (*deleter)(DLManagedTensor*) noexcept nogil


cdef struct DLManagedTensorVersioned:
    uint32_t major
    uint32_t minor
    void* owner
    void (*deleter)(DLManagedTensorVersioned*) noexcept nogil
    uint64_t flags
    DLTensor tensor


ctypedef int (*ExportTensor)(void* py_object, DLTensor* view) noexcept  # -1 sets a Python error


cdef struct DLPackExchangeAPI:  # a framework's table of C functions
    uint32_t major
    uint32_t minor
    void* older
    void* allocate
    void* export_managed
    void* import_managed
    ExportTensor export_tensor  # may be null
    void* current_stream
