from libc.stdint cimport int64_t, uint64_t

from ngpnet._runtime.call cimport Call
from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport Address, Handle, Status
from ngpnet._runtime.program cimport Program
from ngpnet._runtime.runner cimport Runner


cdef class Updater:
    cdef readonly object root, memory
    cdef Device device
    cdef Runner runner
    cdef Address state, arrays
    cdef Address rate_address
    cdef readonly int64_t n_params, n_fields
    cdef bint averages
    cdef double rate
    cdef bint rate_is_stale  # on the device
    cdef bint runs_unseen  # in a graph or from C, so that no update here can write a stale rate

    cdef int update(self, Call call, Address params, Address dparams, Address inference) except -1
    cdef void fill_bindings(
        self, uint64_t* bindings, Address params, Address dparams, Address inference
    ) noexcept nogil
    cdef int begin_update(self, Call call) except -1
    cdef int end_update(self, Call call, const uint64_t* bindings) except -1
    cdef Program lend_program(self)
    cdef Status write_rate(self, float rate, Handle stream) noexcept nogil
    cdef int refresh_rate(self, Handle stream) except -1
    cdef int refresh_rate_now(self) except -1
