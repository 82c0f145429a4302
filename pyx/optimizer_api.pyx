"""An optimizer's table in ngpnet.h. What it points to runs without Python and without the GIL."""

cimport cython
from libc.float cimport FLT_MAX
from libc.stdint cimport uint64_t
from ngpnet_api cimport *

from ngpnet._runtime.c_api cimport (
    Claims, Table, claim, from_status, invalid, last_error, null, release, retain,
)
from ngpnet._runtime.call cimport View
from ngpnet._runtime.context cimport Visit, enter, leave
from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport Address, Handle, Status
from ngpnet._runtime.program cimport Program
from ngpnet._runtime.updater cimport Updater
from ngpnet._runtime.bindings cimport BIND_COUNT


@cython.final
cdef class OptimizerApi:
    """Holds a table for as long as it lives."""

    cdef OptimizerTable table

    def __init__(self, Updater updater, View average):
        """`average` receives the inference weights, or is None."""
        self.table = OptimizerTable(updater, average)

    def __dealloc__(self):
        if self.table is not None:
            self.table.abandon()

    @property
    def address(self):
        return self.table.lend(&self.table.functions)


@cython.final
@cython.internal
@cython.no_gc
cdef class OptimizerTable(Table):
    cdef NgpnetOptimizerApi functions
    cdef Updater updater
    cdef Program program
    cdef View average

    def __init__(self, Updater updater, View average):
        self.updater, self.average, self.program = updater, average, updater.lend_program()
        cdef NgpnetOptimizerApi* table = &self.functions
        table.version, table.size = NGPNET_API_VERSION, sizeof(NgpnetOptimizerApi)
        table.optimizer, table.n_params = <NgpnetOptimizer*><void*>self, updater.n_params
        table.n_fields = updater.n_fields
        table.device = updater.device.ordinal if updater.device.is_gpu else -1
        table.inference_params = <const float*><Address>(0 if average is None else average.address)
        table.step, table.set_learning_rate, table.last_error = step, set_learning_rate, last_error
        table.retain, table.release = retain_optimizer, release_optimizer


cdef int step(
    NgpnetOptimizer* optimizer, float* params, const float* dparams, void* stream
) noexcept nogil:
    if not optimizer:
        return null(b"optimizer")
    if not (params and dparams):
        return null(b"dparams") if params else null(b"params")
    return run(<OptimizerTable><void*>optimizer, params, dparams, stream)


cdef int set_learning_rate(NgpnetOptimizer* optimizer, float rate, void* stream) noexcept nogil:
    if not optimizer:
        return null(b"optimizer")
    if not 0 <= rate <= FLT_MAX:
        return invalid(b"%s must be finite and at least 0", b"rate")
    return write_rate((<OptimizerTable><void*>optimizer).updater, rate, stream)


cdef void retain_optimizer(NgpnetOptimizer* optimizer) noexcept nogil:
    retain(optimizer)


cdef void release_optimizer(NgpnetOptimizer* optimizer) noexcept nogil:
    release(optimizer)


cdef int run(
    OptimizerTable table, float* params, const float* dparams, Handle stream
) noexcept nogil:
    cdef uint64_t bindings[BIND_COUNT]
    cdef Claims claims
    cdef size_t size = 4 * table.functions.n_fields * table.functions.n_params
    claims.ranges.count, claims.status = 0, NGPNET_OK
    cdef const float* average = table.functions.inference_params
    cdef Address inference = claim(
        table.updater.device, &claims, b"inference_params", average, size, 4, True
    )
    cdef Address weights = claim(table.updater.device, &claims, b"params", params, size, 4, True)
    claim(table.updater.device, &claims, b"dparams", dparams, size, 4, False)
    if claims.status:
        return claims.status
    table.updater.fill_bindings(bindings, weights, <Address>dparams, inference or weights)
    return from_status(table.updater.device, b"step", table.program.execute(bindings, 0, stream))


cdef int write_rate(Updater updater, float rate, Handle stream) noexcept nogil:
    cdef int is_captured = 0
    cdef Status status = query_capture(updater.device, stream, &is_captured)
    if is_captured:
        return invalid(b"%s is being captured, and a replay would set the rate back", b"stream")
    status = status or updater.write_rate(rate, stream)
    if not status:
        updater.rate = rate
    return from_status(updater.device, b"set_learning_rate", status)


cdef Status query_capture(Device device, Handle stream, int* is_captured) noexcept nogil:
    cdef Visit visit
    if not device.is_gpu:
        return 0
    return enter(&device.context, &visit) or leave(
        &device.context, &visit, device.context.driver.stream_is_capturing(stream, is_captured)
    )
