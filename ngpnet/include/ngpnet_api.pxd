# ngpnet.h for Cython, where each member is described. With `ngpnet.get_include()` on the include
# paths of both Cython and the C compiler:
#
#     from ngpnet_api cimport NGPNET_OK, NgpnetApi, NgpnetArguments, ngpnet_arguments

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t


cdef extern from "ngpnet.h" nogil:
    enum:
        NGPNET_API_VERSION
        NGPNET_OK, NGPNET_INVALID_ARGUMENT, NGPNET_NOT_PREPARED
        NGPNET_OUT_OF_MEMORY, NGPNET_CUDA_ERROR
        NGPNET_FLOAT16, NGPNET_BFLOAT16, NGPNET_FLOAT32

    ctypedef struct NgpnetField

    ctypedef struct NgpnetArguments:
        size_t size
        int64_t n
        const int32_t* row_limit
        void* stream

        const float* x
        const void* params
        const void* dy
        const float* ddx
        const float* ddparams

        void* y
        float* dx
        float* dparams
        void* ddy

        void* saved
        size_t saved_bytes
        void* workspace
        size_t workspace_bytes

        uint64_t seed
        int32_t accumulate
        int32_t limit_levels
        int64_t active_levels

        int64_t n_fields
        const float* u
        const float* v

    ctypedef struct NgpnetApi:
        uint32_t version
        uint32_t size
        NgpnetField* field

        int64_t n_input_dims, n_output_dims, n_params
        int32_t output_dtype, param_dtype
        int32_t device

        int (*forward)(NgpnetField* field, const NgpnetArguments* arguments) noexcept nogil
        int (*backward)(NgpnetField* field, const NgpnetArguments* arguments) noexcept nogil
        int (*double_backward)(NgpnetField* field, const NgpnetArguments* arguments) noexcept nogil

        int (*saved_bytes)(NgpnetField* field, int64_t n, size_t* bytes) noexcept nogil
        int (*workspace_bytes)(NgpnetField* field, int64_t n, size_t* bytes) noexcept nogil
        const char* (*last_error)() noexcept nogil
        void (*retain)(NgpnetField* field) noexcept nogil
        void (*release)(NgpnetField* field) noexcept nogil

        int32_t input_dtype
        int (*triple_backward)(NgpnetField* field, const NgpnetArguments* arguments) noexcept nogil

        int (*saved_bytes_of_fields)(
            NgpnetField* field, int64_t n, int64_t n_fields, size_t* bytes
        ) noexcept nogil
        int (*workspace_bytes_of_fields)(
            NgpnetField* field, int64_t n, int64_t n_fields, size_t* bytes
        ) noexcept nogil

    ctypedef struct NgpnetOptimizer

    ctypedef struct NgpnetOptimizerApi:
        uint32_t version
        uint32_t size
        NgpnetOptimizer* optimizer

        int64_t n_params
        int32_t device
        const float* inference_params

        int (*step)(
            NgpnetOptimizer* optimizer, float* params, const float* dparams, void* stream
        ) noexcept nogil
        int (*set_learning_rate)(
            NgpnetOptimizer* optimizer, float rate, void* stream
        ) noexcept nogil
        const char* (*last_error)() noexcept nogil
        void (*retain)(NgpnetOptimizer* optimizer) noexcept nogil
        void (*release)(NgpnetOptimizer* optimizer) noexcept nogil

        int64_t n_fields

    NgpnetArguments ngpnet_arguments()
