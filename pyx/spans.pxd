# The memory that one call uses, as plain C data, so that Python's calls and the C table share it.

from ngpnet._runtime.driver cimport Address


cdef enum:
    MOST_SPANS = 24


cdef struct Span:
    Address start, end
    bint written
    const void* name  # in whichever form the caller's messages need


cdef struct Spans:
    Span at[MOST_SPANS]
    int count


cdef inline const void* add_span(Spans* spans, Span span) noexcept nogil:
    """Null, or else the name of an earlier span that overlaps it, where one of the two is written.

    There must be room for one more.
    """
    cdef const Span* other
    for i in range(spans.count):
        other = &spans.at[i]
        if (span.written or other.written) and span.start < other.end and other.start < span.end:
            return other.name
    spans.at[spans.count] = span
    spans.count += 1
    return NULL
