"""The steps of an operator's call that need a device's C interface."""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from ngpnet._runtime.c_api cimport PassKind, run_on_cpu
from ngpnet._runtime.call cimport Call
from ngpnet._runtime.cpu cimport CpuField
from ngpnet._runtime.driver cimport *
from ngpnet._runtime.program cimport Program, execute

from ngpnet.passes import PASS_NAMES


def claim_bytes(Call call, str name, buffer, size_t size):
    """The address of scratch of any type and shape, or 0 if there is none."""
    return call.bytes(name, buffer, size, True)


def write_zeros(Call call, Address address, size_t size):
    call.device.zero(address, size, call.raw_stream)


def run_items(
    Call call, runner, str name, int64_t n_items, dict first, dict strides, Address workspace
):
    """Runs a field's pass once for each item. `runner` is its `Program`, or a `CpuField`.

    `first` has the first item's bindings. From one item to the next, they grow by `strides`.
    """
    cdef uint64_t bindings[BIND_COUNT]
    cdef uint64_t steps[BIND_COUNT]
    cdef int binding
    memset(bindings, 0, sizeof(bindings))
    memset(steps, 0, sizeof(steps))
    for binding, value in first.items():
        bindings[binding], steps[binding] = value, strides.get(binding, 0)
    for _ in range(n_items):
        if isinstance(runner, Program):
            enqueue(call, runner, bindings, workspace)
        else:
            compute(runner, name, bindings)
        for binding in range(BIND_COUNT):
            bindings[binding] += steps[binding]


cdef int enqueue(Call call, Program program, uint64_t* bindings, Address workspace) except -1:
    with nogil:
        status = execute(&program.device.context, &program.plan, bindings, workspace,
                         call.raw_stream)
    return program.device.check(status, "enqueuing kernels")


cdef int compute(CpuField cpu, str name, const uint64_t* bindings) except -1:
    cdef PassKind kind = PASS_NAMES.index(name)
    with nogil:
        status = run_on_cpu(cpu, kind, bindings)
    if status:
        raise MemoryError(f"no memory for the scratch of {name}")
    return 0
