"""The arguments of one call. Buffers are checked, waited for, and kept until its work ends."""

cimport cython
from cpython.number cimport PyIndex_Check, PyNumber_Index
from libc.stdint cimport INT64_MAX, uintptr_t

from ngpnet._device cimport get_device
from ngpnet._spans cimport MOST_SPANS, Span, add_span
from ngpnet._stream cimport stream_handle
from ngpnet._view cimport is_array, view_of

import math
import os

from ngpnet.dtypes import ITEM_BYTES

cdef dict item_bytes = ITEM_BYTES
cdef list captured = []  # temporaries that a graph may use again
cdef bint checks_pointers = os.environ.get("NGPNET_CHECK_POINTERS", "0") != "0"


@cython.final
@cython.freelist(4)
cdef class Call:
    """Turns buffers into addresses for work on `stream`. Enqueue that work inside `with`.

    A buffer is an array, an integer pointer or None. One that is absent or empty has address 0.
    """

    def __init__(self, device, stream=None):
        self.device = get_device(device)
        self.raw_stream, self.stream_owner = stream_handle(self.device, stream), stream

    @property
    def stream(self):
        return <uintptr_t>self.raw_stream

    def read(self, str name, buffer, shape, str dtype):
        """The address of an input, which must be there unless it is empty."""
        address = shaped(self, name, buffer, tuple(shape), dtype, False)
        require(name, address, 0 not in shape)
        return address

    def write(self, str name, buffer, shape, str dtype):
        """The address of a result, which may overlap no other buffer."""
        return shaped(self, name, buffer, tuple(shape), dtype, True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.finish()

    cpdef View view(self, str name, object array):
        """Waits for `array` and tells its shape and type. The result can stand in for it."""
        if self.views is None:
            self.views, self.owners, self.waiters = [], [], set()
            self.capturing = self.device.is_capturing(self.raw_stream)
        if type(array) is View and array in self.views:
            return array
        if isinstance(array, View):
            self.owners.append((<View>array).owner)
        cdef View view = view_of(
            name, array, self.device, self.raw_stream, self.capturing, self.waiters
        )
        self.views.append(view)
        self.waiters.add(<uintptr_t>view.stream)  # even an input's, or it may be overwritten early
        return view

    cdef Address matrix(
        self, str name, object buffer, int64_t rows, int64_t columns, str dtype, bint written
    ) except? 1:
        """`read` or `write`, with a path for pointers that makes no Python object."""
        cdef size_t item, count = columns if rows == FLAT else rows * columns
        if buffer is None:
            return 0
        if type(buffer) is int:
            item = item_bytes[dtype]
            return claim_pointer(self, name, buffer, count * item, item, written)
        if rows == FLAT:
            return shaped(self, name, buffer, (columns,), dtype, written)
        return shaped(self, name, buffer, (rows, columns), dtype, written)

    cdef Address bytes(self, str name, object buffer, size_t size, bint written) except? 1:
        """The address of a buffer of any type and shape that has at least `size` bytes."""
        cdef View view
        if buffer is None:
            return 0
        if type(buffer) is int or not is_array(buffer):
            return claim_pointer(self, name, buffer, size, 1, written)
        if size == 0:
            return 0
        view = borrow(self, name, buffer, written)
        if view.nbytes < size:
            raise ValueError(f"{name} has {view.nbytes} bytes, but needs {size}")
        return self.claim(name, view.address, size, 1, written)

    cdef Address claim(
        self, str name, Address start, size_t size, size_t alignment, bint written
    ) except? 1:
        """For memory that is known to be on the device: checks only alignment and overlap."""
        if start == 0 or size == 0:
            return 0
        if start & (alignment - 1):
            raise ValueError(f"{name} at {start:#x} is not aligned to {alignment} bytes")
        if self.spans.count == MOST_SPANS:
            raise ValueError(f"a call takes at most {MOST_SPANS} buffers")
        other = add_span(&self.spans, Span(start, start + size, written, <void*>name))
        if other:
            raise ValueError(f"{name} overlaps {<str>other}, and one of them is written")
        return start

    cpdef finish(self):
        """Follows the last launch."""
        cdef View view
        if self.views is None or not self.device.is_gpu:
            return
        if self.capturing:
            captured.extend([view.owner for view in self.views if view.is_temporary])
            return
        borrowed = [view.owner for view in self.views if not view.is_ours]
        self.device.follow(self.raw_stream, self.waiters, borrowed)


cdef Call begin_call(Device device, object stream):
    cdef Call call = Call.__new__(Call)
    call.device = device
    call.raw_stream, call.stream_owner = stream_handle(device, stream), stream
    return call


cpdef uint64_t integer_in(str name, object value, uint64_t least, uint64_t most) except? 1:
    cdef uint64_t number
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    try:
        number = PyNumber_Index(value)
        if least <= number <= most:
            return number
    except OverflowError:
        pass
    raise ValueError(f"{name} is {value}, but must be from {least} to {most}")


cdef int require(str name, Address address, bint needed) except -1:
    if needed and not address:
        raise ValueError(f"{name} is required, but is None or a null pointer")
    return 0


cdef inline bint is_integer(value) noexcept:
    return type(value) is int or (PyIndex_Check(value) and not isinstance(value, bool))


cdef Address shaped(Call call, str name, buffer, tuple shape, str dtype, bint written) except? 1:
    cdef View view
    cdef size_t item = item_bytes[dtype]
    if buffer is None:
        return 0
    if call.names is None:
        call.names = []
    call.names.append(name)
    if type(buffer) is int or not is_array(buffer):
        return claim_pointer(call, name, buffer, math.prod(shape) * item, item, written)
    view = borrow(call, name, buffer, written)
    if view.dtype_name != dtype:
        raise TypeError(f"{name} has dtype {view.dtype_name}, but must have {dtype}")
    if view.shape != shape:
        raise ValueError(f"{name} has shape {view.shape}, but must have {shape}")
    return call.claim(name, view.address, view.nbytes, item, written)


cdef View borrow(Call call, str name, array, bint written):
    cdef View view = call.view(name, array)
    if written and view.read_only:
        raise ValueError(f"{name} is read-only, but receives a result")
    return view


cdef Address claim_pointer(
    Call call, str name, value, size_t size, size_t alignment, bint written
) except? 1:
    cdef Address start
    if not is_integer(value):
        raise TypeError(f"{name} must be an array or a pointer, not {type(value).__name__}")
    try:
        start = value
    except OverflowError:
        raise ValueError(f"{name} is {value}, which is no pointer") from None
    if start and size and not may_use(call.device, start, size):
        raise ValueError(
            f"{name} points to {size} bytes at {start:#x}, which are not on {call.device.name}"
        )
    return call.claim(name, start, size, alignment, written)


cdef bint may_use(Device device, Address start, size_t size) noexcept nogil:
    """Whether a raw pointer passes for one. The check that costs time is made only on request."""
    if not NULL_PAGE_BYTES <= start <= <Address>INT64_MAX:
        return False
    return not checks_pointers or device.holds(start, size)


def check_pointers(bint wanted):
    """Overrides NGPNET_CHECK_POINTERS, and returns the setting that it replaces."""
    global checks_pointers
    earlier, checks_pointers = checks_pointers, wanted
    return earlier
