# cython: cdivision=True
"""Programs, and the GPU's kind: a plan's launches, run chunk by chunk with no Python or waiting."""

cimport cython
from libc.stdint cimport INT64_MAX, UINT32_MAX, uint32_t, uintptr_t
from libc.string cimport memcpy, memset

from ngpnet._runtime.context cimport Context, Visit, allocate_on, enter, free_on, leave
from ngpnet._runtime.device cimport get_device, stream_handle
from ngpnet._runtime.driver cimport *
from ngpnet._runtime.bindings cimport *

import os

cdef enum:
    MOST_ARGUMENTS = 512  # a kernel's parameters fill at most 4 KiB
    MOST_FIELDS_AT_ONCE = 65535  # the length of a grid's second axis
    SCRATCH_AT_ONCE = 1 << 28  # for the fields of one launch, unless one alone needs more


cdef struct Queue:  # where a call's launches go
    const DriverTable* driver
    Handle stream
    Replay* replay  # or null, for the stream itself


cdef class Program:
    """One variant of a pass, on one back end. Any number of threads may run it at once."""

    def __cinit__(self, *arguments):
        self.kernels = []

    cdef int load(self) except -1:
        """Makes it ready for `execute`."""
        return 0

    cdef int load_for(self, int64_t n, int64_t n_fields) except -1:
        """Likewise for one size of call. What other sizes need is compiled in the background."""
        return 0

    cdef int compile_ahead(self) except -1:
        """Starts on its kernels in the background, with those for large batches."""
        return 0

    cdef size_t scratch_bytes(self, int64_t n, int64_t n_fields) noexcept nogil:
        """The workspace for exactly `n_fields` times `n` rows, at any alignment."""
        return 0

    cdef size_t scratch_up_to(self, int64_t n, int64_t n_fields) noexcept nogil:
        return 0

    cdef Status execute(self, uint64_t* bindings, Address workspace, Handle stream) noexcept nogil:
        """Runs one call. `workspace` has `scratch_bytes`, or is 0 for scratch from the pool."""
        cdef uint64_t strides[BIND_COUNT]
        cdef uint64_t own[BIND_COUNT]
        find_strides(self.extents, bindings, strides)
        memcpy(own, bindings, sizeof(own))
        for _ in range(count_fields(bindings)):
            status = self.execute_field(own)
            if status:
                return status
            skip_fields(own, strides, 1)
        return STATUS_SUCCESS

    cdef Status execute_field(self, const uint64_t* bindings) noexcept nogil:
        """For a program that takes a call's fields one after another."""
        return STATUS_NOT_SUPPORTED

    cdef int launch(self, uint64_t* bindings, Address workspace, Handle stream) except -1:
        """`execute`, for a caller that holds the GIL and wants an exception."""
        self.load_for(bindings[BIND_N], count_fields(bindings))
        with nogil:
            status = self.execute(bindings, workspace, stream)
        return self.device.check(status, self.action)

    def run(self, dict values, stream=None, Address workspace=0):
        """`launch`, with the given value for each `Binding`, and 0 for the others."""
        cdef uint64_t bindings[BIND_COUNT]
        read_bindings(values, bindings)
        self.launch(bindings, workspace, stream_handle(self.device, stream))

    def workspace_bytes(self, int64_t n, int64_t n_fields=1):
        """The workspace that serves up to `n_fields` fields of up to `n` rows."""
        return self.scratch_up_to(n, n_fields)


cdef int read_bindings(dict values, uint64_t* bindings) except -1:
    cdef int binding
    memset(bindings, 0, BIND_COUNT * sizeof(uint64_t))
    for binding, value in values.items():
        if not BIND_N <= binding < BIND_COUNT:
            raise ValueError(f"binding {binding} is not the caller's to set")
        bindings[binding] = value
    return 0


cdef inline int64_t count_fields(const uint64_t* bindings) noexcept nogil:
    return max(<int64_t>bindings[BIND_N_FIELDS], 1)


cdef void find_strides(
    const Extent* extents, const uint64_t* bindings, uint64_t* strides
) noexcept nogil:
    """The bytes from one field to the next. An absent buffer has none, and so stays null."""
    for i in range(<int>BIND_COUNT):
        strides[i] = bytes_of(&extents[i], bindings[BIND_N]) if bindings[i] else 0


cdef void skip_fields(uint64_t* bindings, const uint64_t* strides, int64_t count) noexcept nogil:
    for i in range(<int>BIND_N, <int>BIND_COUNT):
        bindings[i] += count * strides[i]


@cython.final
@cython.no_gc_clear  # `__dealloc__` needs `device`
cdef class GpuProgram(Program):
    """A `Plan`, for a device."""

    def __cinit__(self, *arguments):
        self.schedules[:] = [&self.small, &self.large, &self.crowded]

    def __init__(self, plan, device):
        """Compiles nothing: its sizes are known without that."""
        self.device, self.action = get_device(device), "enqueuing kernels"
        self.small_rows = plan.small_rows if plan.small else -1
        self.crowd = plan.crowd if plan.crowded else INT64_MAX
        cdef int i
        self.kernels_of = [
            translate(self.schedules[i], schedule) if schedule else []
            for i, schedule in enumerate([plan.small, plan.large, plan.crowded])
        ]
        self.kernels = sum(self.kernels_of, [])

    def __dealloc__(self):
        """Ignores failure: at exit, or in a forked child, the driver is gone."""
        cdef Visit visit
        for i in range(<int>N_SCHEDULES):
            if self.schedules[i].replay.has_graph() and not enter(&self.device.context, &visit):
                self.schedules[i].replay.clear(self.device.context.driver)
                leave(&self.device.context, &visit, 0)

    cdef int load(self) except -1:
        for i in range(<int>N_SCHEDULES):
            self.load_schedule(i)
        return 0

    cdef int load_for(self, int64_t n, int64_t n_fields) except -1:
        cdef int index = self.schedule_for(n, n_fields)
        if not self.schedules[index].is_loaded:
            self.load_schedule(index)
            self.device.compile_ahead(self.kernels, spare=True)
        return 0

    cdef int compile_ahead(self) except -1:
        self.device.compile_ahead(self.kernels_of[LARGE], spare=False)
        others = self.kernels_of[SMALL] + self.kernels_of[CROWDED]
        return self.device.compile_ahead(others, spare=True)

    cdef int load_schedule(self, int index) except -1:
        """Threads that race here write the same values."""
        cdef Schedule* schedule = self.schedules[index]
        cdef Launch* launch
        cdef size_t i
        if schedule.is_loaded:
            return 0
        if not self.device.is_gpu:
            raise ValueError("plans run on a GPU, not on the CPU")
        kernels = self.kernels_of[index]
        self.device.load(kernels)
        cdef bint may_start_early = self.device.limits.may_start_early and is_on("EARLY_START")
        cdef bint may_replay = self.device.context.driver.graph_launch != NULL and is_on("REPLAY")
        schedule.may_replay = may_replay and len(kernels) > 1
        for i, kernel in enumerate(kernels):
            launch = &schedule.launches[i]
            launch.function = <Handle><uintptr_t>self.device.functions[kernel]
            launch.starts_early = launch.starts_early and may_start_early
        schedule.is_loaded = True
        return 0

    cdef int schedule_for(self, int64_t n, int64_t n_fields) noexcept nogil:
        if n > self.small_rows:
            return LARGE
        return SMALL if n_fields < self.crowd else CROWDED

    cdef size_t scratch_bytes(self, int64_t n, int64_t n_fields) noexcept nogil:
        cdef size_t size = scratch_of_one(self.schedules[self.schedule_for(n, n_fields)], n)
        cdef size_t at_once = min(n_fields, <int64_t>MOST_FIELDS_AT_ONCE)
        if at_once > 1:
            size = max(size, min(at_once * aligned(size), <size_t>SCRATCH_AT_ONCE))
        return with_room_to_align(size)

    cdef size_t scratch_up_to(self, int64_t n, int64_t n_fields) noexcept nogil:
        """The last call that one schedule takes may need more than a larger one."""
        cdef int64_t few_rows = min(n, max(self.small_rows, 0))
        return max(
            self.scratch_bytes(few_rows, min(n_fields, self.crowd - 1)),
            self.scratch_bytes(few_rows, n_fields),
            self.scratch_bytes(n, n_fields),
        )

    cdef Status execute(self, uint64_t* bindings, Address workspace, Handle stream) noexcept nogil:
        """Only enqueues. It fills in the bindings before `BIND_N`."""
        cdef const Context* context = &self.device.context
        cdef Visit visit
        cdef Address pooled = 0
        cdef int64_t n = bindings[BIND_N], n_fields = count_fields(bindings)
        cdef size_t size = self.scratch_bytes(n, n_fields)
        cdef Status status = enter(context, &visit)
        if status:
            return status
        if size and not workspace:
            status = allocate_on(context, stream, size, &pooled, True)
            if status:
                return leave(context, &visit, status)
        bindings[BIND_SCRATCH] = aligned(pooled or workspace)
        cdef Schedule* schedule = self.schedules[self.schedule_for(n, n_fields)]
        status = enqueue(&context.driver, schedule, self.extents, bindings, stream)
        if pooled:
            freed = free_on(context, stream, pooled)
            status = status or freed
        return leave(context, &visit, status)


cdef bint is_on(str switch) except -1:
    return os.getenv(f"NGPNET_{switch}") != "0"


cdef size_t scratch_of_one(const Schedule* schedule, int64_t n) noexcept nogil:
    cdef int64_t tiles = tiles_in(min(n, schedule.chunk_rows))
    return schedule.scratch_fixed + schedule.scratch_per_tile * tiles


cdef Status enqueue(
    const DriverTable* driver, Schedule* schedule, const Extent* extents, const uint64_t* bindings,
    Handle stream,
) noexcept nogil:
    if schedule.may_replay and schedule.replay.begin(driver[0], stream):
        run_fields(Queue(driver, stream, &schedule.replay), schedule, extents, bindings)
        if schedule.replay.finish(driver[0]):
            return STATUS_SUCCESS
    return run_fields(Queue(driver, stream, NULL), schedule, extents, bindings)


cdef Status run_fields(
    Queue queue, const Schedule* schedule, const Extent* extents, const uint64_t* bindings
) noexcept nogil:
    """As many at once as the grid and the scratch have room for."""
    cdef uint64_t strides[BIND_COUNT]
    cdef uint64_t own[BIND_COUNT]
    cdef int64_t left = count_fields(bindings), at_once = MOST_FIELDS_AT_ONCE
    find_strides(extents, bindings, strides)
    strides[BIND_SCRATCH] = aligned(scratch_of_one(schedule, bindings[BIND_N]))
    if strides[BIND_SCRATCH]:
        at_once = min(at_once, max(<int64_t>(SCRATCH_AT_ONCE // strides[BIND_SCRATCH]), 1))
    for i in range(<int>BIND_COUNT):
        if strides[i] > UINT32_MAX:  # too long for a kernel, and it fills the card alone
            at_once = 1
    memcpy(own, bindings, sizeof(own))
    while left > 0:
        own[BIND_N_FIELDS] = min(left, at_once)
        status = run_chunks(queue, schedule, own, strides)
        if status:
            return status
        skip_fields(own, strides, at_once)
        left -= at_once
    return STATUS_SUCCESS


cdef Status run_chunks(
    Queue queue, const Schedule* schedule, uint64_t* bindings, const uint64_t* strides
) noexcept nogil:
    cdef int64_t n = bindings[BIND_N], first_row = 0
    cdef bint is_last = False, follows_gap = False
    cdef const Launch* launch
    cdef int64_t blocks
    while not is_last:
        is_last = n - first_row <= schedule.chunk_rows
        bindings[BIND_FIRST_ROW] = first_row
        bindings[BIND_ROWS] = min(n - first_row, schedule.chunk_rows)
        for i in range(schedule.launches.size()):
            launch = &schedule.launches[i]
            if launch.last_chunk_only and not is_last:
                blocks = 0
            else:
                blocks = count_blocks(launch, bindings[BIND_ROWS])
            if blocks > 0:
                status = run_launch(queue, launch, blocks, follows_gap, bindings, strides)
                if status:
                    return status
            follows_gap = blocks <= 0
        first_row += schedule.chunk_rows
    return STATUS_SUCCESS


cdef int64_t count_blocks(const Launch* launch, int64_t rows) noexcept nogil:
    cdef int64_t needed = (rows + launch.group_rows - 1) // launch.group_rows
    cdef int64_t groups = launch.doubles_from or needed
    while groups < needed:
        groups *= 2
    return min(launch.fixed_blocks + launch.blocks_per_group * groups, launch.most_blocks)


cdef Status run_launch(
    Queue queue, const Launch* launch, int64_t blocks, bint follows_gap, const uint64_t* bindings,
    const uint64_t* strides,
) noexcept nogil:
    cdef int64_t tiles = tiles_in(bindings[BIND_ROWS]), first_row = bindings[BIND_FIRST_ROW]
    # As in kernels/entry.cuh. The driver copies only as many strides as the kernel declares.
    cdef uint64_t words[2 * MOST_ARGUMENTS]
    cdef char* word_strides = <char*>&words[launch.arguments.size()]
    cdef uint32_t stride
    cdef size_t i
    cdef void* parameter = words
    cdef const Argument* argument
    for i in range(launch.arguments.size()):
        argument = &launch.arguments[i]
        words[i] = bindings[argument.binding]
        if words[i] or argument.binding < BIND_N:
            words[i] += argument.offset + argument.per_tile * tiles + argument.per_row * first_row
        if argument.is_on_host:
            words[i] = (<const uint64_t*>words[i])[0]
        stride = <uint32_t>strides[argument.binding]
        memcpy(word_strides + i * sizeof(stride), &stride, sizeof(stride))

    cdef LaunchAttribute early
    memset(&early, 0, sizeof(early))
    early.id, early.flag = LAUNCH_PROGRAMMATIC_SERIALIZATION, 1
    cdef LaunchConfig config
    config.blocks[:] = [<unsigned>blocks, <unsigned>bindings[BIND_N_FIELDS], 1]
    config.threads[:] = [launch.threads, 1, 1]
    config.shared_bytes, config.stream = launch.shared_bytes, queue.stream
    config.attributes, config.n_attributes = &early, launch.starts_early and not follows_gap
    if not queue.replay:
        return queue.driver.launch(&config, launch.function, &parameter, NULL)
    cdef size_t size = launch.arguments.size() * (sizeof(words[0]) + sizeof(stride))
    queue.replay.add(queue.driver[0], config, launch.function, words, size)
    return STATUS_SUCCESS


cdef list translate(Schedule* to, schedule):
    """Fills in all but the functions, and returns the kernel of each launch."""
    cdef Launch* made
    cdef size_t i
    if schedule.chunk_rows <= 0 or schedule.chunk_rows % TILE_ROWS:
        raise ValueError(f"a chunk of {schedule.chunk_rows} rows is no whole number of tiles")
    to.chunk_rows = schedule.chunk_rows
    to.scratch_fixed, to.scratch_per_tile = schedule.scratch_fixed, schedule.scratch_per_tile
    to.launches.resize(len(schedule.launches))
    for i, launch in enumerate(schedule.launches):
        if len(launch.arguments) > MOST_ARGUMENTS:
            raise ValueError(f"{launch.kernel.name} has more than {MOST_ARGUMENTS} arguments")
        made = &to.launches[i]
        made.threads, made.shared_bytes = launch.kernel.threads, launch.kernel.shared_bytes
        made.fixed_blocks, made.blocks_per_group = launch.blocks.fixed, launch.blocks.per_group
        made.group_rows, made.most_blocks = launch.blocks.group_rows, launch.blocks.most
        made.doubles_from = launch.blocks.doubles_from
        made.last_chunk_only, made.starts_early = launch.last_chunk_only, launch.starts_early
        made.arguments = map(vars, launch.arguments)
    return [launch.kernel for launch in schedule.launches]
