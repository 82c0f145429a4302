"""The buffers of one call: read by DLPack or an array interface, checked, waited for and kept."""

cimport cython
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport INT64_MAX, uintptr_t

from ngpnet._runtime.context cimport Visit, leave
from ngpnet._runtime.device cimport LEGACY_STREAM, get_device, stream_handle
from ngpnet._runtime.dlpack cimport *

import math
import os
import sys

import numpy as np

from ngpnet.dtypes import DLPACK_TYPES, ITEM_BYTES, TYPE_STRINGS

cdef dict DLPACK_NAMES = {codes: name for name, codes in DLPACK_TYPES.items()}
DLPACK_NAMES.update({(5, 64): "complex64", (5, 128): "complex128", (6, 8): "bool"})  # for errors
cdef dict INTERFACE_NAMES = {string: name for name, string in TYPE_STRINGS.items()}
cdef dict item_bytes = ITEM_BYTES
cdef list captured = []  # temporaries that a graph may use again
cdef bint checks_pointers = os.environ.get("NGPNET_CHECK_POINTERS", "0") != "0"


cdef class View:
    """A dense row-major array on one of our devices."""

    cdef int check_open(self, str name) except -1:
        if self.owner is None:
            raise ValueError(f"{name} is closed")
        return 0

    @property
    def ptr(self):
        """The address of the first element."""
        self.check_open("the array")
        return self.address

    @property
    def device(self):
        """Its name: "cpu" or "cuda:N"."""
        return self.place.name


cpdef bint is_array(object value) except -1:
    return (
        isinstance(value, (View, np.ndarray))
        or hasattr(value, "__dlpack__")
        or hasattr(value, "__cuda_array_interface__")
    )


def is_on_host(array):
    """Whether `array`, which may be anything that NumPy can convert, is in the CPU's memory."""
    if isinstance(array, View):
        return not (<View>array).place.is_gpu
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (DL_CPU, DL_CUDA_HOST)
    return not hasattr(array, "__cuda_array_interface__")


cdef View view_of(
    str name, object array, Device device, Handle stream, bint capturing, set checked
):
    """Describes `array`, which must be dense and on `device`, and makes `stream` wait for it.

    A capture cannot wait for work outside it, so there the order is left to the caller.
    `checked` has the handles of streams that are known not to be captured.
    """
    cdef View view
    if isinstance(array, View):
        view = array
        view.check_open(name)
        if view.place is not device:
            raise misplaced(name, view.place.name, device)
    else:
        view = View.__new__(View)
        view.place, view.owner = device, array
        if isinstance(array, np.ndarray):
            if device.is_gpu:
                raise misplaced(name, "cpu", device)
            read_interface(view, name, array.__array_interface__)
        elif hasattr(array, "__dlpack__"):
            read_dlpack(view, name, array, stream, capturing, checked)
            return view  # its producer has made `stream` wait
        elif hasattr(array, "__cuda_array_interface__"):
            read_interface(view, name, array.__cuda_array_interface__)
            if not device.is_gpu or (view.nbytes and not device.holds(view.address, view.nbytes)):
                raise misplaced(name, "another device", device)
        else:
            raise TypeError(f"{name} must be an array or a pointer, not {type(array).__name__}")
    if not capturing:
        refuse_captured(view, name, stream, checked)
        device.order(view.stream, stream)
    return view


cdef int refuse_captured(View view, str name, Handle stream, set checked) except -1:
    """Waiting for a captured stream would draw `stream` into its graph, unknown to the call."""
    cdef uintptr_t theirs = <uintptr_t>view.stream
    if view.stream == stream or theirs <= LEGACY_STREAM or theirs in checked:
        return 0
    if view.place.is_capturing(view.stream):
        raise ValueError(
            f"the stream of {name}, {theirs:#x}, is being captured in a CUDA graph, but this call "
            "is on another: pass that stream as stream=, or make the call outside the capture"
        )
    return 0


cdef object misplaced(str name, str where, Device device):
    return ValueError(f"{name} is on {where}, but must be on {device.name}")


cdef int describe(View view, str name, dtype, tuple shape, strides, int unit) except -1:
    """Sets the type and shape, and checks `strides`, which count `unit` bytes or are None."""
    if dtype not in ITEM_BYTES:
        raise TypeError(f"{name} has the element type {dtype}, which is not supported")
    size = ITEM_BYTES[dtype]
    for axis in reversed(range(len(shape))):
        if strides and shape[axis] > 1 and strides[axis] * unit != size and 0 not in shape:
            raise ValueError(f"{name} must be contiguous and row-major, but has strides {strides}")
        size *= shape[axis]
    view.dtype_name, view.shape, view.nbytes = dtype, shape, size
    return 0


cdef int read_interface(View view, str name, interface) except -1:
    if interface.get("mask") is not None:
        raise ValueError(f"{name} has a mask, which is not supported")
    view.address, view.read_only = interface["data"]
    view.stream = <Handle><uintptr_t>(interface.get("stream") or LEGACY_STREAM)
    dtype = INTERFACE_NAMES.get(interface["typestr"], interface["typestr"])
    return describe(view, name, dtype, tuple(interface["shape"]), interface.get("strides"), 1)


cdef int read_dlpack(
    View view, str name, array, Handle stream, bint capturing, set checked
) except -1:
    cdef Device device = view.place
    cdef DLManagedTensorVersioned* versioned
    cdef DLTensor* tensor
    cdef Visit visit
    kind, ordinal = array.__dlpack_device__()
    on_host, on_gpu = kind in (DL_CPU, DL_CUDA_HOST), kind in (DL_CUDA, DL_CUDA_MANAGED)
    if not (on_gpu and ordinal == device.ordinal if device.is_gpu else on_host):
        where = "cpu" if on_host else f"cuda:{ordinal}" if on_gpu else "another device"
        raise misplaced(name, where, device)

    # JAX's arrays are immutable, which its capsules do not say, and it cannot skip the wait.
    view.read_only = is_jax = type(array).__module__.startswith("jax")
    if not device.is_gpu or (capturing and is_jax):
        consumer = None
    else:
        consumer = -1 if capturing else <uintptr_t>stream or LEGACY_STREAM
    view.stream = stream  # for JAX: none has to wait, as nothing will write the array
    if device.is_gpu:
        device.enter(&visit)  # producers look for their stream on the current device
    try:
        if device.is_gpu and not (capturing or is_jax):
            view.stream = <Handle><uintptr_t>current_stream(array)
            refuse_captured(view, name, stream, checked)
        capsule = export(name, array, consumer)
    finally:
        if device.is_gpu:
            leave(&device.context, &visit, 0)
    # A capsule that nobody consumed frees its tensor, so holding it holds the memory.
    view.owner = array, capsule

    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.major != 1:
            raise ValueError(f"{name} speaks DLPack {versioned.major}, but we asked for 1")
        view.read_only |= versioned.flags & DL_READ_ONLY != 0
        tensor = &versioned.tensor
    else:
        tensor = &(<DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor")).tensor
    view.address = <uintptr_t>tensor.data + tensor.byte_offset
    dtype = DLPACK_NAMES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    shape = tuple([tensor.shape[i] for i in range(tensor.ndim)])
    strides = tuple([tensor.strides[i] for i in range(tensor.ndim)]) if tensor.strides else None
    return describe(view, name, dtype or f"of code {tensor.code}", shape, strides, tensor.bits // 8)


cdef object export(str name, array, consumer):
    try:
        try:
            return array.__dlpack__(stream=consumer, max_version=(1, 0))
        except TypeError:
            return array.__dlpack__(stream=consumer)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be shared: {error}") from error


cdef object current_stream(array):
    """The stream on which the library of `array` now works. DLPack has no way to ask."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return torch.cuda.current_stream(array.device).cuda_stream
    return getattr(array, "__cuda_array_interface__", {}).get("stream") or LEGACY_STREAM


@cython.final
@cython.freelist(4)
cdef class Call:
    """Turns buffers into addresses for work on `stream`. Enqueue that work inside `with`.

    A buffer is an array, an integer pointer or None. One that is absent or empty has address 0.
    """

    def __init__(self, device, stream=None):
        """None is the device's shared stream."""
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

    cdef bint is_captured(self) except -1:
        """Asks the driver only once."""
        if not self.knows_capturing:
            self.capturing, self.knows_capturing = self.device.is_capturing(self.raw_stream), True
        return self.capturing

    cpdef View view(self, str name, object array):
        """Waits for `array` and tells its shape and type. The result can stand in for it."""
        if self.views is None:
            self.views, self.owners, self.waiters = [], [], set()
        if type(array) is View and array in self.views:
            return array
        if isinstance(array, View):
            self.owners.append((<View>array).owner)
        cdef View view = view_of(
            name, array, self.device, self.raw_stream, self.is_captured(), self.waiters
        )
        self.views.append(view)
        self.waiters.add(<uintptr_t>view.stream)  # even an input's, or it may be overwritten early
        return view

    cdef Address matrices(
        self, str name, buffer, int64_t count, int64_t rows, int64_t columns, str dtype,
        size_t item, bint written,
    ) except? 1:
        """`read` or `write` of `[count, rows, columns]`, with a fast path for pointers.

        An array may lack the first axis if `count` is 1. `item` is the bytes of one `dtype`.
        """
        cdef size_t size = item * count * abs(rows) * abs(columns)
        if buffer is None:
            return 0
        if type(buffer) is int:
            return claim_pointer(self, name, buffer, size, item, written)
        cdef tuple shape = (count,)
        if columns != FLAT:
            shape = (count, columns)
        if rows != FLAT:
            shape = (count, rows, columns)
        return shaped(self, name, buffer, shape, dtype, written, count == 1)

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
        if self.ranges.count == MOST_RANGES:
            raise ValueError(f"a call takes at most {MOST_RANGES} buffers")
        other = add_range(&self.ranges, ByteRange(start, start + size, written, <void*>name))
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


cdef Address shaped(
    Call call, str name, buffer, tuple shape, str dtype, bint written, bint may_lack_axis=False
) except? 1:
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
    if may_lack_axis and len(view.shape) != len(shape):
        shape = shape[1:]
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


cdef const void* add_range(ByteRanges* ranges, ByteRange added) noexcept nogil:
    """Null, or the name of an earlier range that overlaps it, where one of the two is written.

    There must be room for one more.
    """
    cdef const ByteRange* other
    for i in range(ranges.count):
        other = &ranges.at[i]
        if (added.written or other.written) and added.start < other.end and other.start < added.end:
            return other.name
    ranges.at[ranges.count] = added
    ranges.count += 1
    return NULL


def check_pointers(bint wanted):
    """Overrides NGPNET_CHECK_POINTERS, and returns the setting that it replaces."""
    global checks_pointers
    earlier, checks_pointers = checks_pointers, wanted
    return earlier
