"""Devices and their streams. A GPU is a primary context, with kernels, a pool and a stream."""

cimport cython
from cpython.number cimport PyIndex_Check
from libc.stdint cimport UINT64_MAX, uint64_t, uintptr_t
from libc.string cimport memmove, memset

from ngpnet._runtime.context cimport Visit, empty_pool, enter, leave, made_room, mark, wait_for
from ngpnet._runtime.driver cimport *
from ngpnet._runtime.waiting cimport watch

import re
from collections import deque
from threading import RLock

from ngpnet.errors import CudaError
from ngpnet.jit import gpu
from ngpnet.jit.parallel import compile_ahead, compile_all
from ngpnet.operating_system import call_in_forked_children
from ngpnet.signatures import ConstructorSignature


cdef extern from "operating_system.h" namespace "ngpnet" nogil:
    bint is_mapped(Address address)


cdef dict devices = {}  # by name; like its context, a device lasts as long as the process
cdef object once = RLock()  # so that racing threads open a device, or load a kernel, only once


cdef class Device:
    """A GPU behind the `DriverTable` at the address `table`, which is copied; without one, the CPU.

    `compile` turns a `Kernel` into the bytes that the table's `module_load` takes, on any thread.
    """

    def __init__(self, uintptr_t table, limits, compile, *, int ordinal=0, name=None):
        """Opens the device for the rest of the process."""
        self.name = name or f"emulated:{id(self):x}"
        self.is_gpu = table != 0
        self.ordinal = ordinal
        self.limits = limits
        self.compile = compile
        self.functions = {}
        self.in_flight = deque()
        if self.is_gpu:
            self.context.driver = (<DriverTable*>table)[0]
            open_context(self)
        devices[self.name] = self

    def __repr__(self):
        return f"<ngpnet device {self.name}>"

    def trim(self):
        """Gives the pool's idle memory back to the driver, after the shared stream's work."""
        cdef Visit visit
        if self.context.pool:
            self.enter(&visit)
            with nogil:
                status = empty_pool(&self.context)
            self.leave(&visit, status, "emptying the pool")

    cdef int check(self, Status status, str doing) except -1:
        cdef const char* name = NULL
        cdef const char* text = NULL
        if status == STATUS_SUCCESS:
            return 0
        if not self.is_gpu:
            raise MemoryError(f"no memory for the scratch of {doing}")
        if self.context.is_inherited:
            raise CudaError(f"{self.name} cannot be used: {gpu.FORK_ADVICE}", status)
        self.context.driver.error_name(status, &name)
        self.context.driver.error_string(status, &text)
        cause = f"{name.decode()} ({text.decode()})" if name and text else f"error {status}"
        raise CudaError(f"{doing} on {self.name} failed: {cause}", status)

    cdef int enter(self, Visit* visit) except -1:
        return self.check(enter(&self.context, visit), "entering the context")

    cdef int leave(self, Visit* visit, Status status, str doing) except -1:
        return self.check(leave(&self.context, visit, status), doing)

    # ---- Kernels and memory

    cdef int load(self, list kernels) except -1:
        """Puts `kernels` in `functions`. Those not yet there are compiled in parallel."""
        if self.context.is_inherited:
            self.check(STATUS_NOT_INITIALIZED, "loading kernels")
        missing = not_loaded(self, kernels)
        for kernel, image in zip(missing, compile_all(self.compile, missing)):
            with once:
                if kernel not in self.functions:
                    self.functions[kernel] = <uintptr_t>load_function(self, kernel, image)
        return 0

    cdef int compile_ahead(self, list kernels, bint spare) except -1:
        """Starts on what a later `load` would compile."""
        compile_ahead(self.compile, not_loaded(self, kernels), spare=spare)
        return 0

    cdef int copy(self, Address to, Address source, size_t size, Handle stream) except -1:
        cdef Visit visit
        if size == 0:
            return 0
        if not self.is_gpu:
            memmove(<void*>to, <void*>source, size)
            return 0
        self.enter(&visit)
        with nogil:
            status = self.context.driver.copy(to, source, size, stream)
        return self.leave(&visit, status, "copying")

    cdef int download(self, Address to, Address source, size_t size) except -1:
        """Copies to the host, once the work now on the shared stream has ended."""
        if not self.is_gpu:
            return self.copy(to, source, size, NULL)
        # First, since Ctrl-C cannot stop a copy to pageable memory.
        self.check(watch(&self.context, self.context.stream), "waiting for a stream")
        self.copy(to, source, size, self.context.stream)
        return block_on(self, self.context.stream)

    cdef Status fill_zeros(self, Address address, size_t size, Handle stream) noexcept nogil:
        cdef Visit visit
        if size == 0:
            return STATUS_SUCCESS
        if not self.is_gpu:
            memset(<void*>address, 0, size)
            return STATUS_SUCCESS
        return enter(&self.context, &visit) or leave(
            &self.context, &visit, self.context.driver.fill(address, 0, size, stream)
        )

    cdef bint holds(self, Address start, size_t size) noexcept nogil:
        """Whether the first and the last of these bytes are memory of this device."""
        return holds_byte(self, start) and holds_byte(self, start + size - 1)

    # ---- Order

    cdef bint is_capturing(self, Handle stream) except -1:
        cdef Visit visit
        cdef int capturing = 0
        if self.is_gpu:
            self.enter(&visit)
            status = self.context.driver.stream_is_capturing(stream, &capturing)
            self.leave(&visit, status, "querying a stream")
        return capturing != 0

    cdef int order(self, Handle first, Handle then) except -1:
        """Makes later work on `then` wait for the work now on `first`."""
        cdef Visit visit
        if not self.is_gpu or are_in_order(self, first, then):
            return 0
        self.enter(&visit)
        with nogil:
            status = wait_for(&self.context, then, first)
        return self.leave(&visit, status, "ordering two streams")

    cdef int synchronize_stream(self, Handle stream) except -1:
        if not self.is_gpu:
            return 0
        self.check(watch(&self.context, stream), "waiting for a stream")
        return block_on(self, stream)

    def synchronize(self):
        """Waits for all streams: for work on one that may be gone by now, or in a graph."""
        cdef Visit visit
        if self.is_gpu:
            self.enter(&visit)
            with nogil:
                status = self.context.driver.context_synchronize()
            self.leave(&visit, status, "waiting for all streams")

    cdef int follow(self, Handle stream, set waiters, list objects) except -1:
        """Makes the streams in `waiters` wait for the work now on `stream`, and holds `objects`
        until that is seen to have ended. One event serves for all.
        """
        cdef Visit visit
        cdef Handle event = NULL
        cdef uintptr_t waiter
        behind = [waiter for waiter in waiters if not are_in_order(self, stream, <Handle>waiter)]
        if not (behind or objects):
            return 0
        self.enter(&visit)
        with nogil:
            status = mark(&self.context, stream, &event)
        if not status:
            for waiter in behind:
                with nogil:
                    status = status or self.context.driver.stream_wait(<Handle>waiter, event, 0)
            if objects:
                self.in_flight.append((<uintptr_t>event, objects))
            else:
                self.context.driver.event_destroy(event)
        self.leave(&visit, status, "ordering streams")
        return self.release_finished(thorough=False) if objects else 0

    cdef int release_finished(self, bint thorough) except -1:
        """Lets go of what ended work kept alive. Unless `thorough`, stops at unended work."""
        cdef Visit visit
        cdef Handle event
        if not self.in_flight:
            return 0
        finished = []  # dropped after the loop, since a destructor may let another thread in
        self.enter(&visit)
        for _ in range(len(self.in_flight)):
            entry = self.in_flight.popleft()
            event = <Handle><uintptr_t>entry[0]
            if self.context.driver.event_query(event) != STATUS_NOT_READY:
                self.context.driver.event_destroy(event)
                finished.append(entry)
            else:
                # To the back, so that one slow stream cannot hold up the others' arrays.
                self.in_flight.append(entry)
                if not thorough:
                    break
        return leave(&self.context, &visit, STATUS_SUCCESS)


cdef bint holds_byte(Device device, Address address) noexcept nogil:
    cdef Visit visit
    cdef int ordinal = -1
    if not device.is_gpu:
        return is_mapped(address)
    if enter(&device.context, &visit):
        return True  # the work itself will fail likewise, and say why
    status = device.context.driver.pointer_attribute(&ordinal, POINTER_DEVICE_ORDINAL, address)
    return not leave(&device.context, &visit, status) and ordinal == device.ordinal


cdef bint are_in_order(Device device, Handle first, Handle then) noexcept:
    return first == then or (is_default(device, first) and is_default(device, then))


cdef bint is_default(Device device, Handle stream) noexcept:
    """CUDA's default stream and our blocking one wait for each other unasked."""
    return <uintptr_t>stream <= LEGACY_STREAM or stream == device.context.stream


cdef int block_on(Device device, Handle stream) except -1:
    cdef Visit visit
    device.enter(&visit)
    with nogil:
        status = device.context.driver.stream_synchronize(stream)
    device.leave(&visit, status, "waiting for a stream")
    return device.release_finished(thorough=True)


cdef int open_context(Device device) except -1:
    cdef Context* context = &device.context
    cdef Visit visit
    cdef PoolProperties properties
    cdef uint64_t threshold = UINT64_MAX  # else each synchronisation would unmap the scratch
    memset(&properties, 0, sizeof(properties))
    properties.allocation_type = properties.location_type = 1
    properties.ordinal = device.ordinal

    with nogil:
        status = context.driver.context_retain(&context.primary, device.ordinal)
    device.check(status, "opening the primary context")
    device.enter(&visit)
    status = context.driver.pool_create(&context.pool, &properties)
    # A pool reserves addresses far beyond what it uses, which a limit such as `ulimit -v` denies.
    if status == STATUS_NOT_SUPPORTED or status == STATUS_OUT_OF_MEMORY:
        context.pool, status = NULL, STATUS_SUCCESS
    elif not status:
        status = context.driver.pool_set_attribute(context.pool, POOL_RELEASE_THRESHOLD, &threshold)
    if not status:
        status = context.driver.stream_create(&context.stream, 0)
    return device.leave(&visit, status, "creating a pool and a stream")


cdef list not_loaded(Device device, list kernels):
    return [kernel for kernel in dict.fromkeys(kernels) if kernel not in device.functions]


cdef Handle load_function(Device device, kernel, bytes image) except? NULL:
    cdef Context* context = &device.context
    cdef DriverTable* driver = &context.driver
    cdef Visit visit
    cdef Handle module = NULL, function = NULL
    cdef bytes name = kernel.name.encode()
    cdef const char* image_start = image
    cdef const char* name_start = name
    cdef int shared = kernel.shared_bytes
    device.enter(&visit)
    with nogil:
        # Code takes memory too, which the driver may claim in either call.
        status = driver.module_load(&module, image_start)
        if made_room(context, status, context.stream):
            status = driver.module_load(&module, image_start)
        if not status:
            status = driver.module_function(&function, module, name_start)
            if made_room(context, status, context.stream):
                status = driver.module_function(&function, module, name_start)
        if not status and shared:
            status = driver.function_set_attribute(
                function, FUNCTION_MAX_DYNAMIC_SHARED_BYTES, shared
            )
    device.leave(&visit, status, f"loading {kernel.name}")
    return function


cpdef Device get_device(object device=None):
    """The device of that name. None is the current GPU if there is one, else the CPU."""
    if isinstance(device, Device):
        return device
    name = ("cuda" if gpu.is_present() else "cpu") if device is None else str(device)
    if name in devices:
        return devices[name]
    if not re.fullmatch(r"cuda(:[0-9]{1,4})?", name):
        raise ValueError(f'device is {device!r}, but must be "cpu", "cuda", "cuda:N" or None')
    ordinal = gpu.current_ordinal() if name == "cuda" else int(name[5:])
    name = f"cuda:{ordinal}"
    with once:
        if name not in devices:
            limits, compile = gpu.describe(ordinal)
            Device(gpu.driver_table().buffer_info()[0], limits, compile, ordinal=ordinal, name=name)
    return devices[name]


def free_temporary_memory(device=None):
    """Gives the memory that earlier calls used for scratch and results back to the driver.

    Waits for the device's shared stream. `device` is as for `Field`.
    """
    get_device(device).trim()


def _disown_gpus():
    """In a forked child, which has neither the parent's contexts nor its other threads."""
    global once
    once = RLock()
    for device in devices.values():
        (<Device>device).context.is_inherited = True


call_in_forked_children(_disown_gpus)
Device(0, None, None, name="cpu")


@cython.no_gc_clear
cdef class Stream:
    """A CUDA stream. On the CPU, where calls return when they are done, it does nothing.

    Parameters
    ----------
    device : str, optional
        As for `Field`.
    blocking : bool
        Whether this stream and CUDA's default stream wait for each other.
    """

    __signature__ = ConstructorSignature()

    def __init__(self, device=None, *, bint blocking=True):
        """Creates a stream, which lasts as long as this object."""
        cdef Visit visit
        cdef unsigned flags = 0 if blocking else STREAM_NON_BLOCKING
        self.place = get_device(device)
        if self.place.is_gpu:
            self.place.enter(&visit)
            status = self.place.context.driver.stream_create(&self.raw, flags)
            self.place.leave(&visit, status, "creating a stream")
            self.owned = True

    def __dealloc__(self):
        """Ignores failure: at exit, or in a forked child, the driver is gone."""
        cdef Visit visit
        if self.owned and not enter(&self.place.context, &visit):
            leave(&self.place.context, &visit, self.place.context.driver.stream_destroy(self.raw))

    cdef Handle get(self) except? NULL:
        if self.closed:
            raise ValueError("the stream is closed")
        return self.raw

    @property
    def handle(self):
        """The CUstream, as an integer."""
        return <uintptr_t>self.get()

    @property
    def device(self):
        """Its name: "cpu" or "cuda:N"."""
        return self.place.name

    def __cuda_stream__(self):
        return 0, self.handle

    def __int__(self):
        return self.handle

    def synchronize(self):
        """Returns when all work on this stream has ended."""
        self.place.synchronize_stream(self.get())

    def wait(self, stream):
        """Makes later work on this stream wait for the work now on `stream`."""
        self.place.order(stream_handle(self.place, stream), self.get())

    def close(self):
        """Refuses further use; its work still ends. A device's shared stream stays open.

        The handle lasts as long as this object, since another thread may be in a call on it.
        """
        self.closed = self is not self.place.shared_stream

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def __repr__(self):
        state = "closed" if self.closed else hex(self.handle)
        return f"<ngpnet.Stream {state} on {self.device}>"


cdef Handle stream_handle(Device device, object stream) except? NULL:
    """The handle of whatever a user may pass as a stream. None is the device's shared stream."""
    if stream is None:
        return device.context.stream
    if isinstance(stream, Stream):
        if (<Stream>stream).place is not device:
            raise ValueError(f"stream is on {stream.device}, but the work is on {device.name}")
        return (<Stream>stream).get()
    if type(stream) is not int:
        if hasattr(stream, "__cuda_stream__"):
            _, stream = stream.__cuda_stream__()
        elif isinstance(stream, bool) or not PyIndex_Check(stream):
            raise TypeError(
                "stream must be an ngpnet.Stream, an integer handle or an object with "
                f"__cuda_stream__, not {type(stream).__name__}"
            )
    try:
        return <Handle><uintptr_t>stream
    except OverflowError:
        raise ValueError(f"stream is {stream}, which is no handle") from None


cpdef Stream as_stream(Device device, object stream):
    """`stream` as a `Stream`, which borrows its handle and keeps its owner alive."""
    cdef Stream borrowed = Stream.__new__(Stream)
    borrowed.place, borrowed.raw, borrowed.owner = device, stream_handle(device, stream), stream
    if stream is not None:
        return stream if isinstance(stream, Stream) else borrowed
    if device.shared_stream is None:
        device.shared_stream = borrowed
    return device.shared_stream
