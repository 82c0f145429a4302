from libc.stdint cimport int64_t, uint64_t


cdef enum CpuStatus:
    CPU_OK = 0
    CPU_UNFINISHED = 1  # out of memory, or stopped by a `Poll`


ctypedef int (*Poll)() noexcept nogil  # see cpu/interruption.h; may be null


cdef class CpuField:
    cdef void* description  # an ngpnet::cpu::Description, constant once built

    # `bindings` is indexed by `Binding`, holds host addresses, and has 0 for what is absent. Each pass
    # returns a CpuStatus when its work is done, and any number of threads may call at once.
    # All read N, ROW_LIMIT, ACTIVE_LEVELS, X and PARAMS.

    # Writes Y.
    cdef int forward(self, const uint64_t* bindings) noexcept nogil
    # Reads DY, SEED and ACCUMULATE; writes DX and DPARAMS.
    cdef int backward(self, const uint64_t* bindings) noexcept nogil
    # Reads DY, DDX, DDPARAMS and ACCUMULATE; writes DX, DPARAMS and DDY.
    cdef int double_backward(self, const uint64_t* bindings) noexcept nogil
    # Reads TARGET, PDF (both float32), the value weights, SEED and STATE; overwrites DPARAMS and
    # the float32 at LOSS.
    # `loss` is a position in this module's LOSSES, the enumerators of math/losses.cuh.
    cdef int gradient(self, const uint64_t* bindings, int loss, Poll poll) noexcept nogil
    # Also reads TARGET_GRADIENT and the other two weights, and writes three terms at LOSS.
    cdef int objective_gradient(self, const uint64_t* bindings, int loss, Poll poll) noexcept nogil


cdef class CpuTrainer:
    cdef CpuField field
    cdef int loss
    cdef int64_t n_params, n_network_params, capacity
    cdef bytes stages  # an array of ngpnet::cpu::Stage

    # Both take the bindings that the GPU's plans take, and return when their work is done.
    cdef int gradient(self, uint64_t* bindings, bint all_terms, dict drawn_widths) except -1
    cdef void apply(self, const uint64_t* bindings) noexcept
