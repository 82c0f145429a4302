from libc.stdint cimport uint64_t


cdef extern from "driver_table.h" nogil:
    ctypedef int Status
    ctypedef void* Handle
    ctypedef uint64_t Address

    enum:
        STATUS_SUCCESS, STATUS_OUT_OF_MEMORY, STATUS_NOT_INITIALIZED
        STATUS_NOT_READY, STATUS_NOT_SUPPORTED
        FUNCTION_MAX_DYNAMIC_SHARED_BYTES, LAUNCH_PROGRAMMATIC_SERIALIZATION
        POOL_RELEASE_THRESHOLD, POINTER_DEVICE_ORDINAL
        EVENT_DISABLE_TIMING, STREAM_NON_BLOCKING, CAPTURE_MODE_RELAXED

    ctypedef struct LaunchAttribute:
        int id
        int flag "value.flag"

    ctypedef struct LaunchConfig:
        unsigned blocks[3]
        unsigned threads[3]
        unsigned shared_bytes
        Handle stream
        LaunchAttribute* attributes
        unsigned n_attributes

    ctypedef struct PoolProperties:
        int allocation_type
        int location_type
        int ordinal

    ctypedef struct DriverTable:
        Status (*error_name)(Status error, const char** text) nogil
        Status (*error_string)(Status error, const char** text) nogil

        Status (*context_retain)(Handle* context, int ordinal) nogil
        Status (*context_current)(Handle* context) nogil
        Status (*context_push)(Handle context) nogil
        Status (*context_pop)(Handle* context) nogil
        Status (*context_synchronize)() nogil

        Status (*module_load)(Handle* module, const void* image) nogil
        Status (*module_function)(Handle* function, Handle module, const char* name) nogil
        Status (*function_set_attribute)(Handle function, int attribute, int value) nogil
        Status (*launch)(const LaunchConfig*, Handle function, void** arguments, void** extra) nogil

        Status (*allocate)(Address* address, size_t bytes) nogil
        Status (*free)(Address address) nogil
        Status (*copy)(Address to, Address source, size_t bytes, Handle stream) nogil
        Status (*fill)(Address to, unsigned char value, size_t bytes, Handle stream) nogil
        Status (*pointer_attribute)(void* value, int attribute, Address address) nogil

        Status (*pool_create)(Handle* pool, const PoolProperties* properties) nogil
        Status (*pool_set_attribute)(Handle pool, int attribute, void* value) nogil
        Status (*pool_allocate)(Address* address, size_t bytes, Handle pool, Handle stream) nogil
        Status (*pool_free)(Address address, Handle stream) nogil
        Status (*pool_trim)(Handle pool, size_t bytes_to_keep) nogil

        Status (*stream_create)(Handle* stream, unsigned flags) nogil
        Status (*stream_destroy)(Handle stream) nogil
        Status (*stream_synchronize)(Handle stream) nogil
        Status (*stream_query)(Handle stream) nogil
        Status (*stream_wait)(Handle stream, Handle event, unsigned flags) nogil
        Status (*stream_is_capturing)(Handle stream, int* capturing) nogil
        Status (*exchange_capture_mode)(int* mode) nogil

        Status (*event_create)(Handle* event, unsigned flags) nogil
        Status (*event_destroy)(Handle event) nogil
        Status (*event_record)(Handle event, Handle stream) nogil
        Status (*event_query)(Handle event) nogil

        Status (*graph_launch)(Handle executable, Handle stream) nogil  # the rest is for replay.h
