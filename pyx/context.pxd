# A GPU as plain C data, and the steps on it that need neither Python nor the GIL.

from ngpnet._runtime.driver cimport *


cdef struct Context:
    DriverTable driver
    Handle primary
    Handle pool  # null if the driver gives none
    Handle stream  # the blocking stream that our objects share
    bint is_inherited  # through `fork`, after which the driver may hang on any call


cdef struct Visit:
    bint pushed
    int capture_mode


cdef inline Status enter(const Context* context, Visit* visit) noexcept nogil:
    """Makes `context` current on this thread until `leave`, which follows only a success.

    The relaxed mode keeps our allocations and event queries from breaking a graph capture that
    is under way on another stream.
    """
    if context.is_inherited:
        return STATUS_NOT_INITIALIZED  # which is what the driver tells a forked child
    cdef Handle current = NULL
    cdef Status status = context.driver.context_current(&current)
    visit.pushed = current != context.primary
    if not status and visit.pushed:
        status = context.driver.context_push(context.primary)
    if not status:
        visit.capture_mode = CAPTURE_MODE_RELAXED
        context.driver.exchange_capture_mode(&visit.capture_mode)
    return status


cdef inline Status leave(const Context* context, Visit* visit, Status status) noexcept nogil:
    """Undoes `enter`, and passes `status` on."""
    cdef Handle popped
    context.driver.exchange_capture_mode(&visit.capture_mode)
    if visit.pushed:
        context.driver.context_pop(&popped)
    return status


# The rest run between `enter` and `leave`.

cdef inline Status allocate_on(
    const Context* context, Handle stream, size_t size, Address* address, bint pooled
) noexcept nogil:
    cdef Status status
    for _ in range(2):
        if pooled and context.pool:
            status = context.driver.pool_allocate(address, size, context.pool, stream)
        else:
            status = context.driver.allocate(address, size)
        if not made_room(context, status, stream):
            break
    return status


cdef inline bint made_room(const Context* context, Status status, Handle stream) noexcept nogil:
    """Empties the pool if `status` says that memory ran out. A second try may then succeed."""
    if status != STATUS_OUT_OF_MEMORY or not context.pool:
        return False
    wait_unless_capturing(context, stream)
    empty_pool(context)
    return True


cdef inline Status empty_pool(const Context* context) noexcept nogil:
    """The pool gives back only what the host has seen to be free."""
    wait_unless_capturing(context, context.stream)
    return context.driver.pool_trim(context.pool, 0)


cdef inline bint is_captured(const Context* context, Handle stream) noexcept nogil:
    cdef int capturing = 0
    return not context.driver.stream_is_capturing(stream, &capturing) and capturing


cdef inline void wait_unless_capturing(const Context* context, Handle stream) noexcept nogil:
    cdef int capturing = 0
    if not context.driver.stream_is_capturing(stream, &capturing) and not capturing:
        context.driver.stream_synchronize(stream)


cdef inline Status free_on(const Context* context, Handle stream, Address address) noexcept nogil:
    if context.pool:
        return context.driver.pool_free(address, stream)
    if is_captured(context, stream):  # plain memory is not the graph's own, yet each replay uses it
        return STATUS_SUCCESS
    return context.driver.free(address)


cdef inline Status mark(const Context* context, Handle stream, Handle* event) noexcept nogil:
    """Makes an event that completes with the work now on `stream`."""
    cdef Status status = context.driver.event_create(event, EVENT_DISABLE_TIMING)
    if not status:
        status = context.driver.event_record(event[0], stream)
        if status:
            context.driver.event_destroy(event[0])
    return status


cdef inline Status wait_for(const Context* context, Handle waiter, Handle stream) noexcept nogil:
    cdef Handle event = NULL
    cdef Status status = mark(context, stream, &event)
    if not status:
        status = context.driver.stream_wait(waiter, event, 0)
        context.driver.event_destroy(event)
    return status
