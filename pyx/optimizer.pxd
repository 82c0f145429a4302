from libc.stdint cimport uint64_t

from ngpnet._runtime.call cimport Call
from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport Address, Handle
from ngpnet._runtime.runner cimport Runner


cdef class Optimizer:
    cdef readonly object root, memory
    cdef Device device
    cdef Runner runner
    cdef Address state, arrays
    cdef size_t params_bytes
    cdef bint averages
    cdef double rate
    cdef bint rate_is_stale  # on the device
    cdef bint was_captured

    cpdef step(self, Call call, Address params, Address dparams, Address inference)
    cdef void fill_bindings(
        self, uint64_t* bindings, Address params, Address dparams, Address inference
    ) noexcept
    cdef int begin_update(self, Call call) except -1
    cdef int end_update(self, Call call, const uint64_t* bindings) except -1
    cdef int write_rate(self, Handle stream) except -1
    cdef int write_rate_now(self) except -1
