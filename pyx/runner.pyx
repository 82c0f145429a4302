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

    `first` has the first item's slots. From one item to the next, they grow by `strides`.
    """
    cdef uint64_t slots[SLOT_COUNT]
    cdef uint64_t steps[SLOT_COUNT]
    cdef int slot
    memset(slots, 0, sizeof(slots))
    memset(steps, 0, sizeof(steps))
    for slot, value in first.items():
        slots[slot], steps[slot] = value, strides.get(slot, 0)
    for _ in range(n_items):
        if isinstance(runner, Program):
            enqueue(call, runner, slots, workspace)
        else:
            compute(runner, name, slots)
        for slot in range(SLOT_COUNT):
            slots[slot] += steps[slot]


cdef int enqueue(Call call, Program program, uint64_t* slots, Address workspace) except -1:
    with nogil:
        status = execute(&program.device.context, &program.plan, slots, workspace, call.raw_stream)
    return program.device.check(status, "enqueuing kernels")


cdef int compute(CpuField cpu, str name, const uint64_t* slots) except -1:
    cdef PassKind kind = PASS_NAMES.index(name)
    with nogil:
        status = run_on_cpu(cpu, kind, slots)
    if status:
        raise MemoryError(f"no memory for the scratch of {name}")
    return 0
