# Waits that, unlike the driver's own, let Ctrl-C through. Each enters the context by itself.

from cpython.exc cimport PyErr_CheckSignals

from ngpnet._runtime.context cimport Context, Visit, enter, leave, mark
from ngpnet._runtime.driver cimport *


cdef extern from "<thread>" nogil:
    void yield_thread "std::this_thread::yield" ()


cdef enum:
    QUERIES_BETWEEN_SIGNALS = 256  # few, since on a busy machine each may yield for milliseconds


ctypedef Status (*Query)(Handle) noexcept nogil


cdef inline Status watch(const Context* context, Handle stream) except -1:
    """Returns when the work now on `stream` has ended, or raises what a signal's handler does."""
    cdef Visit visit
    cdef Handle event = NULL
    cdef Status status = spin(context, context.driver.stream_query, stream)
    if status != STATUS_NOT_READY:
        return status
    # Other threads may keep the stream busy for ever, so a long wait is for an event.
    with nogil:
        status = enter(context, &visit) or leave(context, &visit, mark(context, stream, &event))
    if status:
        return status
    try:
        status = STATUS_NOT_READY
        while status == STATUS_NOT_READY:
            PyErr_CheckSignals()
            status = spin(context, context.driver.event_query, event)
        return status
    finally:
        if not enter(context, &visit):
            leave(context, &visit, context.driver.event_destroy(event))


cdef inline Status spin(const Context* context, Query query, Handle work) noexcept:
    """Asks for a while, without the GIL, whether `work` has ended."""
    cdef Visit visit
    cdef Status status = enter(context, &visit)
    if status:
        return status
    with nogil:
        for _ in range(<int>QUERIES_BETWEEN_SIGNALS):
            status = query(work)
            if status != STATUS_NOT_READY:
                break
            yield_thread()
    return leave(context, &visit, status)
