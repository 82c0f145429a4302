# cython: cdivision=True
"""The executor: runs a plan's launches, chunk by chunk, with no Python and no waiting."""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from ngpnet._runtime.context cimport Visit, allocate_on, enter, free_on, leave
from ngpnet._runtime.device cimport get_device
from ngpnet._runtime.driver cimport *
from ngpnet._runtime.device cimport stream_handle

import os

cdef enum:
    MOST_ARGUMENTS = 512  # a kernel's parameters fill at most 4 KiB


cdef Status execute(
    const Context* context, const Plan* plan, uint64_t* bindings, Address workspace, Handle stream
) noexcept nogil:
    """Enqueues one call, filling in the executor's `bindings`.

    `workspace` has `with_room_to_align(scratch_bytes)` bytes, or is 0 for scratch from the pool.
    """
    cdef Visit visit
    cdef Address pooled = 0
    cdef int64_t n = bindings[BIND_N]
    cdef size_t size = scratch_bytes(plan, n)
    cdef Status status = enter(context, &visit)
    if status:
        return status
    if size and not workspace:
        status = allocate_on(context, stream, with_room_to_align(size), &pooled, True)
        if status:
            return leave(context, &visit, status)
    bindings[BIND_SCRATCH] = aligned(pooled or workspace)
    status = run_chunks(&context.driver, schedule_for(plan, n), bindings, stream)
    if pooled:
        freed = free_on(context, stream, pooled)
        status = status or freed
    return leave(context, &visit, status)


cdef size_t scratch_bytes(const Plan* plan, int64_t n) noexcept nogil:
    cdef const Schedule* schedule = schedule_for(plan, n)
    cdef int64_t tiles = tiles_in(min(n, schedule.chunk_rows))
    return schedule.scratch_fixed + schedule.scratch_per_tile * tiles


cdef size_t workspace_up_to(const Plan* plan, int64_t n) noexcept nogil:
    """Serves every batch of up to `n` rows. The last small one may need more than a large one."""
    cdef size_t most = max(scratch_bytes(plan, min(n, plan.small_rows)), scratch_bytes(plan, n))
    return with_room_to_align(most)


cdef inline const Schedule* schedule_for(const Plan* plan, int64_t n) noexcept nogil:
    return &plan.small if n <= plan.small_rows else &plan.large


cdef Status run_chunks(
    const DriverTable* driver, const Schedule* schedule, uint64_t* bindings, Handle stream
) noexcept nogil:
    cdef int64_t n = bindings[BIND_N], first_row = 0
    cdef bint is_last = False
    while not is_last:
        is_last = n - first_row <= schedule.chunk_rows
        bindings[BIND_FIRST_ROW] = first_row
        bindings[BIND_ROWS] = min(n - first_row, schedule.chunk_rows)
        for i in range(schedule.n_launches):
            if is_last or not schedule.launches[i].last_chunk_only:
                status = run_launch(driver, &schedule.launches[i], bindings, stream)
                if status:
                    return status
        first_row += schedule.chunk_rows
    return STATUS_SUCCESS


cdef Status run_launch(
    const DriverTable* driver, const Launch* launch, const uint64_t* bindings, Handle stream
) noexcept nogil:
    cdef int64_t rows = bindings[BIND_ROWS], first_row = bindings[BIND_FIRST_ROW], tiles = tiles_in(rows)
    cdef int64_t groups = (rows + launch.group_rows - 1) // launch.group_rows
    cdef int64_t blocks = launch.fixed_blocks + launch.blocks_per_group * groups
    blocks = min(blocks, launch.most_blocks)
    if blocks <= 0:
        return STATUS_SUCCESS

    cdef uint64_t words[MOST_ARGUMENTS]
    cdef void* parameter = words
    cdef const Argument* argument
    for i in range(launch.n_arguments):
        argument = &launch.arguments[i]
        words[i] = bindings[argument.binding]
        if words[i] or argument.binding < BIND_N:
            words[i] += argument.offset + argument.per_tile * tiles + argument.per_row * first_row

    cdef LaunchAttribute early
    memset(&early, 0, sizeof(early))
    early.id, early.flag = LAUNCH_PROGRAMMATIC_SERIALIZATION, 1
    cdef LaunchConfig config
    config.blocks[:] = [<unsigned>blocks, 1, 1]
    config.threads[:] = [launch.threads, 1, 1]
    config.shared_bytes, config.stream = launch.shared_bytes, stream
    config.attributes, config.n_attributes = &early, launch.starts_early
    return driver.launch(&config, launch.function, &parameter, NULL)


cdef class Program:
    """A `Plan` whose kernels are compiled and loaded on a GPU. Any thread may run it."""

    def __cinit__(self, plan, device):
        self.device = get_device(device)
        load_kernels([plan], self.device)
        translate(&self.plan.large, plan.large, self.device)
        self.plan.small_rows = -1
        if plan.small is not None:
            translate(&self.plan.small, plan.small, self.device)
            self.plan.small_rows = plan.small_rows

    def __dealloc__(self):
        discard(&self.plan.small)
        discard(&self.plan.large)

    def run(self, dict bindings, stream=None, Address workspace=0):
        """Enqueues the plan with the given value for each `Binding`, and 0 for the others.

        `workspace` is the address of `workspace_bytes(plan, n)` bytes, or 0 to use the pool.
        """
        cdef uint64_t values[BIND_COUNT]
        cdef Handle handle = stream_handle(self.device, stream)
        cdef int binding
        memset(values, 0, sizeof(values))
        for binding, value in bindings.items():
            if not BIND_N <= binding < BIND_COUNT:
                raise ValueError(f"binding {binding} is not the caller's to set")
            values[binding] = value
        with nogil:
            status = execute(&self.device.context, &self.plan, values, workspace, handle)
        self.device.check(status, "enqueuing kernels")


def load_kernels(plans, Device device):
    """Compiles all that `plans` need in one parallel batch."""
    if not device.is_gpu:
        raise ValueError("plans run on a GPU, not on the CPU")
    schedules = [each for plan in plans for each in (plan.small, plan.large) if each is not None]
    device.load([launch.kernel for schedule in schedules for launch in schedule.launches])


def workspace_bytes(plan, int64_t n):
    """The workspace that serves `plan` for every batch of up to `n` rows."""
    cdef Plan sizes
    translate_sizes(&sizes.small, plan.small or plan.large)
    translate_sizes(&sizes.large, plan.large)
    sizes.small_rows = plan.small_rows
    return workspace_up_to(&sizes, n)


cdef int translate_sizes(Schedule* to, schedule) except -1:
    if schedule.chunk_rows <= 0 or schedule.chunk_rows % TILE_ROWS:
        raise ValueError(f"a chunk of {schedule.chunk_rows} rows is no whole number of tiles")
    to.chunk_rows = schedule.chunk_rows
    to.scratch_fixed, to.scratch_per_tile = schedule.scratch_fixed, schedule.scratch_per_tile
    return 0


cdef int translate(Schedule* to, schedule, Device device) except -1:
    cdef Launch* made
    translate_sizes(to, schedule)
    may_start_early = device.limits.architecture >= 90 and os.getenv("NGPNET_EARLY_START") != "0"
    to.launches = <Launch*>zeroed(len(schedule.launches), sizeof(Launch))
    for launch in schedule.launches:
        if len(launch.arguments) > MOST_ARGUMENTS:
            raise ValueError(f"{launch.kernel.name} has more than {MOST_ARGUMENTS} arguments")
        made = &to.launches[to.n_launches]
        to.n_launches += 1
        made.function = <Handle><uintptr_t>device.functions[launch.kernel]
        made.threads, made.shared_bytes = launch.kernel.threads, launch.kernel.shared_bytes
        made.fixed_blocks, made.blocks_per_group = launch.blocks.fixed, launch.blocks.per_group
        made.group_rows, made.most_blocks = launch.blocks.group_rows, launch.blocks.most
        made.last_chunk_only = launch.last_chunk_only
        made.starts_early = launch.starts_early and may_start_early
        made.n_arguments = len(launch.arguments)
        made.arguments = <Argument*>zeroed(made.n_arguments, sizeof(Argument))
        for i, each in enumerate(launch.arguments):
            made.arguments[i] = Argument(each.binding, each.offset, each.per_tile, each.per_row)
    return 0


cdef void* zeroed(size_t count, size_t size) except NULL:
    cdef void* memory = calloc(count or 1, size)
    if not memory:
        raise MemoryError
    return memory


cdef void discard(Schedule* schedule) noexcept:
    for i in range(schedule.n_launches):
        free(schedule.launches[i].arguments)
    free(schedule.launches)
