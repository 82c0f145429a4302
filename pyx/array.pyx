"""Memory of our own, which other libraries can use in place."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uintptr_t

from ngpnet._runtime.call cimport Call, View, begin_call
from ngpnet._runtime.context cimport Context, Visit, allocate_on, enter, is_captured, leave
from ngpnet._runtime.device cimport LEGACY_STREAM, Device, get_device, stream_handle
from ngpnet._runtime.dlpack cimport *
from ngpnet._runtime.driver cimport Address, Handle, Status

import math
import operator

import numpy as np

from ngpnet import dtypes
from ngpnet._runtime.call import is_on_host
from ngpnet.signatures import ConstructorSignature


cdef enum:
    HOST_ALIGNMENT = 256  # as on a GPU


@cython.internal
@cython.no_gc_clear
cdef class Allocation:
    """Shared by an array, its slices and its exports, and freed with the last of them."""

    cdef Device device
    cdef Address address
    cdef object host_bytes  # on the CPU
    cdef bint pooled
    cdef Allocation fence  # see `escape`

    def __init__(self, Device device, size_t size, bint pooled):
        cdef Visit visit
        cdef Address address = 0
        cdef Context* context = &device.context
        # Inside a capture the pool would give the graph's memory, which exists only on replay.
        self.pooled = pooled and context.pool != NULL and not device.is_capturing(context.stream)
        self.device = device
        if not device.is_gpu:
            padded = np.empty(size + HOST_ALIGNMENT, np.uint8)
            start = -padded.ctypes.data % HOST_ALIGNMENT
            self.host_bytes, self.address = padded[start:], padded.ctypes.data + start
        elif size:
            device.enter(&visit)
            with nogil:
                status = allocate_on(context, context.stream, size, &address, self.pooled)
            device.leave(&visit, status, f"allocating {size} bytes")
            self.address = address

    def __dealloc__(self):
        self.fence = None
        if self.address and self.device.is_gpu:
            with nogil:
                release(&self.device.context, self.address, self.pooled)

    cdef int escape(self) except -1:
        """Prepares for use on a stream that the shared one does not wait for.

        That stream may be destroyed before this memory is freed, and synchronising the context
        would ruin any capture that is under way. Freeing plain memory is allowed then, and in it
        the driver waits for all streams. So a byte is freed before the pool gets its own back.
        """
        if self.pooled and self.address and self.fence is None:
            self.fence = Allocation(self.device, 1, False)
        return 0


cdef Status release(Context* context, Address address, bint pooled) noexcept nogil:
    cdef Visit visit
    cdef Status status = enter(context, &visit)
    if status:
        return status
    # A graph must not free on every replay what was allocated once.
    if pooled and not is_captured(context, context.stream):
        return leave(context, &visit, context.driver.pool_free(address, context.stream))
    return leave(context, &visit, context.driver.free(address))


cdef class DeviceArray(View):
    """An uninitialised, dense, row-major array on a GPU or the CPU.

    Its own stream is the device's shared one: a call that uses it on another stream waits for
    that one, which then waits for the call.

    Parameters
    ----------
    shape : int or sequence of int
    dtype : str or dtype
        A NumPy float or integer type, or "bfloat16".
    device : str, optional
        As for `Field`.
    pooled : bool
        Allocate and free in the shared stream's order, which waits only after a DLPack export to
        another stream. For short-lived arrays; one that a CUDA graph captures is never freed,
        since a replay may come at any time.
    """

    cdef object __weakref__
    __signature__ = ConstructorSignature()

    def __init__(self, shape, dtype="float32", device=None, *, bint pooled=False):
        """Allocates the memory, and leaves it as it is."""
        self.shape = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        self.dtype_name = dtypes.dtype_name(dtype)
        nbytes = math.prod(self.shape) * dtypes.ITEM_BYTES[self.dtype_name]
        if self.ndim > MOST_AXES or not all([0 <= size < 2**62 for size in (*self.shape, nbytes)]):
            raise ValueError(f"no array can have the shape {self.shape}")
        self.place, self.nbytes, self.is_ours = get_device(device), nbytes, True
        self.stream, self.is_temporary = self.place.context.stream, pooled
        self.owner = Allocation(self.place, self.nbytes, pooled)
        self.address = (<Allocation>self.owner).address

    @staticmethod
    def from_numpy(array, device=None, *, dtype=None):
        """A copy of `array` on `device`, converted to `dtype` if one is given."""
        array = np.asarray(array)
        copy = DeviceArray(array.shape, array.dtype if dtype is None else dtype, device)
        copy.copy_from(array)
        return copy

    @staticmethod
    def zeros(shape, dtype="float32", device=None):
        """An array of zeros, ready for use on any stream."""
        cdef DeviceArray array = DeviceArray(shape, dtype, device)
        with nogil:
            status = array.place.fill_zeros(array.address, array.nbytes, array.stream)
        array.place.check(status, "zeroing")
        array.place.synchronize_stream(array.stream)
        return array

    @property
    def dtype(self):
        """A NumPy dtype, or the string "bfloat16". Either equals its name."""
        return self.dtype_name if self.dtype_name == "bfloat16" else np.dtype(self.dtype_name)

    @property
    def ndim(self):
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self):
        """The number of elements."""
        return math.prod(self.shape)

    def __len__(self):
        if not self.shape:
            raise TypeError("an array without axes has no rows")
        return self.shape[0]

    def __getitem__(self, rows):
        """A run of rows, in the same memory."""
        if not isinstance(rows, slice):
            raise TypeError(f"a DeviceArray takes only a slice of rows, not {rows!r}")
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise ValueError(f"a slice of rows must have step 1, not {step}")
        row_bytes = self.nbytes // max(len(self), 1)
        cdef DeviceArray part = DeviceArray.__new__(DeviceArray)
        part.address = self.ptr + start * row_bytes
        part.shape = (max(stop - start, 0), *self.shape[1:])
        part.nbytes, part.dtype_name = part.shape[0] * row_bytes, self.dtype_name
        part.place, part.owner, part.stream = self.place, self.owner, self.stream
        part.is_ours, part.is_temporary = True, self.is_temporary
        return part

    def _reshaped(self, *shape):
        """The same memory, in a shape of the same size."""
        cdef DeviceArray whole = self[:]
        whole.shape = shape
        return whole

    def copy_from(self, source, *, stream=None):
        """Overwrites this array with one of its shape.

        A source on the host is converted to this array's type, and the copy is waited for. One on
        the GPU must have that type, and the copy is only enqueued.
        """
        cdef Call call = begin_call(self.place, stream)
        cdef Address to = call.write("the array", self, self.shape, self.dtype_name)
        cdef bint from_host = is_on_host(source)
        if from_host:
            source = dtypes.to_storage(np.asarray(source), self.dtype_name)
            if source.shape != self.shape:
                raise ValueError(f"source has shape {source.shape}, but must have {self.shape}")
            address = source.ctypes.data
        else:
            address = call.read("source", source, self.shape, self.dtype_name)
        self.place.copy(to, address, self.nbytes, call.raw_stream)
        call.finish()
        if from_host:
            self.place.synchronize_stream(call.raw_stream)

    def numpy(self):
        """A copy on the host, once the work on this array has ended. bfloat16 gives float32."""
        stored = np.empty(self.nbytes, np.uint8)
        allocation = self.owner  # another thread may close the array during the wait
        self.place.download(stored.ctypes.data, self.ptr, self.nbytes)
        del allocation
        return dtypes.from_storage(stored, self.dtype_name).reshape(self.shape)

    def close(self):
        """Lets go of the memory, which is freed once no slice or export uses it."""
        self.owner = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def __repr__(self):
        return f"<ngpnet.DeviceArray {self.dtype_name}{list(self.shape)} on {self.device}>"

    # ---- Protocols

    def __array__(self, dtype=None, copy=None):
        """A view on the CPU, and otherwise a copy."""
        if self.place.is_gpu or self.dtype_name == "bfloat16":
            if copy is False:
                raise ValueError(f"NumPy cannot use {self!r} without a copy")
            return np.asarray(self.numpy(), dtype)
        start = self.ptr - (<Allocation>self.owner).address
        stored = (<Allocation>self.owner).host_bytes[start : start + self.nbytes]
        view = stored.view(self.dtype_name).reshape(self.shape)
        return np.array(view, dtype) if copy else np.asarray(view, dtype)

    @property
    def __cuda_array_interface__(self):
        if not self.place.is_gpu:
            raise AttributeError("an array on the CPU has no __cuda_array_interface__")
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": dtypes.TYPE_STRINGS[self.dtype_name],
            "data": (self.ptr if self.nbytes else 0, False),
            "strides": None,
            "stream": <uintptr_t>self.stream,
        }

    def __dlpack_device__(self):
        return <int>(DL_CUDA if self.place.is_gpu else DL_CPU), self.place.ordinal

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        cdef Handle consumer
        self.check_open("the array")
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported in place, never as a copy")
        capsule = to_capsule(self, max_version is not None and max_version[0] >= 1)
        if stream is not None and stream not in (0, LEGACY_STREAM, <uintptr_t>self.stream):
            (<Allocation?>self.owner).escape()
        if stream != -1:
            consumer = stream_handle(self.place, LEGACY_STREAM if stream is None else stream)
            if not self.place.is_capturing(consumer):
                self.place.order(self.stream, consumer)
        return capsule


@cython.internal
cdef class Export:
    """What a DLPack capsule points to. The consumer holds a reference until it calls a deleter."""

    cdef DLManagedTensor plain
    cdef DLManagedTensorVersioned versioned
    cdef int64_t shape[MOST_AXES]
    cdef int64_t strides[MOST_AXES]
    cdef object owner  # of the memory

    def __init__(self, View array):
        cdef DLTensor* tensor = &self.plain.tensor
        self.owner = array.owner
        for axis, size in enumerate(array.shape):
            self.shape[axis], self.strides[axis] = size, math.prod(array.shape[axis + 1 :])
        tensor.data = <void*>array.address if array.nbytes else NULL
        tensor.device_type, tensor.ordinal = array.__dlpack_device__()
        tensor.code, tensor.bits = dtypes.DLPACK_TYPES[array.dtype_name]
        tensor.ndim, tensor.lanes = len(array.shape), 1
        tensor.shape, tensor.strides = self.shape, self.strides
        self.plain.owner, self.plain.deleter = <void*>self, delete_plain
        self.versioned = DLManagedTensorVersioned(1, 0, <void*>self, delete_versioned, 0, tensor[0])


cdef object to_capsule(View array, bint versioned):
    """A capsule that keeps the memory of `array`, a `DeviceArray`, even once that is closed."""
    cdef Export export = Export(array)
    Py_INCREF(export)
    if versioned:
        return PyCapsule_New(&export.versioned, "dltensor_versioned", delete_unconsumed)
    return PyCapsule_New(&export.plain, "dltensor", delete_unconsumed)


cdef extern from "Python.h":
    int is_running "Py_IsInitialized" () nogil


cdef void drop(void* export) noexcept nogil:
    if is_running():  # a consumer's static destructors may run after Python has ended
        with gil:
            Py_DECREF(<object>export)


cdef void delete_plain(DLManagedTensor* managed) noexcept nogil:
    drop(managed.owner)


cdef void delete_versioned(DLManagedTensorVersioned* managed) noexcept nogil:
    drop(managed.owner)


cdef void delete_unconsumed(object capsule) noexcept:
    """A consumer renames the capsule when it takes the tensor over."""
    if PyCapsule_IsValid(capsule, "dltensor"):
        delete_plain(<DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor"))
    elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
        managed = PyCapsule_GetPointer(capsule, "dltensor_versioned")
        delete_versioned(<DLManagedTensorVersioned*>managed)
