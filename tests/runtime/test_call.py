"""Arrays are waited for, kept alive, and waited on; pointers are not."""

import ctypes
import weakref

import numpy as np
import pytest

from ngpnet import DeviceArray, Stream
from ngpnet._runtime.call import Call

THEIR_STREAM = 0x7000
NOT_READY = 600


class InterfaceArray:
    """Another library's array, which speaks only the CUDA array interface."""

    def __init__(self, device, **changes):
        self.memory = DeviceArray((4, 2), "float32", device)
        self.__cuda_array_interface__ = self.memory.__cuda_array_interface__ | changes


class OldDLPackArray:
    """Another library's array, which speaks only unversioned DLPack."""

    def __init__(self, device):
        self.memory = DeviceArray((4, 2), "float32", device)
        self.__dlpack_device__ = self.memory.__dlpack_device__

    def __dlpack__(self, *, stream):
        self.consumer = stream
        return self.memory.__dlpack__(stream=-1)


def use(device, stream, how, array):
    with Call(device, stream) as call:
        return getattr(call, how)("x", array, (4, 2), "float32")


@pytest.mark.parametrize("how", ["read", "write"])
def test_interface_arrays_are_ordered_with_their_stream(recorder, how):
    array, ours = InterfaceArray(recorder.device, stream=THEIR_STREAM), Stream(recorder.device)
    assert use(recorder.device, ours, how, array) == array.memory.ptr
    assert recorder.waits() == [(ours.handle, THEIR_STREAM), (THEIR_STREAM, ours.handle)]


@pytest.mark.parametrize("how", ["read", "write"])
def test_a_dlpack_producers_stream_waits_for_the_call(recorder, how):
    array, shared = OldDLPackArray(recorder.device), Call(recorder.device).stream
    array.__cuda_array_interface__ = {"stream": THEIR_STREAM}
    use(recorder.device, None, how, array)
    assert recorder.waits() == [(THEIR_STREAM, shared)]


def test_no_stream_waits_for_an_immutable_array(recorder):
    jax_array = type("Array", (OldDLPackArray,), {"__module__": "jaxlib"})
    use(recorder.device, THEIR_STREAM, "read", jax_array(recorder.device))
    assert not recorder.waits()


def test_a_call_asks_about_each_stream_once_and_ends_with_one_event(recorder):
    streams = [THEIR_STREAM, THEIR_STREAM, THEIR_STREAM + 16, None]
    arrays = [InterfaceArray(recorder.device, stream=stream) for stream in streams]
    recorder.calls.clear()
    with Call(recorder.device) as call:
        for array in arrays:
            call.read("x", array, (4, 2), "float32")
        asked = [stream for stream, *_ in recorder.arguments_of("stream_is_capturing")]
        assert asked == [call.stream, THEIR_STREAM, THEIR_STREAM + 16]
        recorder.calls.clear()
    assert len(recorder.arguments_of("event_create")) == 1
    assert sorted(recorder.waits()) == [(stream, call.stream) for stream in streams[1:3]]


def test_our_arrays_are_refused_while_the_shared_stream_is_captured(recorder):
    array = DeviceArray((4, 2), device=recorder.device)
    recorder.pretend_to_capture(only=Call(recorder.device).stream)
    with pytest.raises(ValueError, match=r"the stream of x, .* is being captured"):
        use(recorder.device, THEIR_STREAM, "read", array)
    assert not recorder.arguments_of("event_record")


@pytest.mark.parametrize(("stream", "consumer"), [(0, 1), (THEIR_STREAM, THEIR_STREAM)])
def test_a_dlpack_producer_is_told_our_stream(recorder, stream, consumer):
    array = OldDLPackArray(recorder.device)
    assert use(recorder.device, stream, "read", array) == array.memory.ptr
    assert array.consumer == consumer


def test_our_arrays_need_events_only_on_a_side_stream(recorder):
    array, shared = DeviceArray((4, 2), device=recorder.device), Call(recorder.device).stream
    use(recorder.device, None, "write", array)
    use(recorder.device, THEIR_STREAM, "write", array.ptr)
    assert not recorder.arguments_of("event_create")
    use(recorder.device, THEIR_STREAM, "read", array)
    assert recorder.waits() == [(THEIR_STREAM, shared), (shared, THEIR_STREAM)]


def test_an_export_orders_its_consumer(recorder):
    DeviceArray(4, device=recorder.device).__dlpack__(stream=THEIR_STREAM)
    assert recorder.waits() == [(THEIR_STREAM, Call(recorder.device).stream)]


@pytest.mark.parametrize("kind", [InterfaceArray, OldDLPackArray])
def test_arrays_live_until_the_work_ends(recorder, kind):
    recorder.overrides["event_query"] = lambda *_: NOT_READY
    array, stream = kind(recorder.device), Stream(recorder.device)
    alive = weakref.ref(array)
    use(recorder.device, stream, "read", array)
    del array
    use(recorder.device, stream, "read", kind(recorder.device))
    assert alive() is not None

    del recorder.overrides["event_query"]
    stream.synchronize()
    assert alive() is None
    assert len(recorder.arguments_of("event_create")) == len(recorder.arguments_of("event_destroy"))
    assert len(recorder.arguments_of("free")) == 2


def test_a_capture_sees_no_event_and_keeps_its_temporaries(recorder):
    theirs, old = InterfaceArray(recorder.device), OldDLPackArray(recorder.device)
    temporary = DeviceArray((4, 2), device=recorder.device, pooled=True)
    recorder.pretend_to_capture()
    for array in (temporary, theirs, old):
        use(recorder.device, THEIR_STREAM, "write", array)
    temporary.close()
    assert old.consumer == -1
    assert not any(name.startswith("event") or "free" in name for name, _ in recorder.calls)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"shape": (2, 4)}, ValueError, r"x has shape \(2, 4\), but must have \(4, 2\)"),
        ({"typestr": "<f2"}, TypeError, "x has dtype float16, but must have float32"),
        ({"typestr": ">f4"}, TypeError, "x has the element type >f4"),
        ({"strides": (4, 16)}, ValueError, "x must be contiguous"),
        ({"mask": object()}, ValueError, "x has a mask"),
        ({"data": (ctypes.addressof(ctypes.c_int()), False)}, ValueError, "x is on another device"),
    ],
)
def test_bad_interface_arrays(recorder, changes, error, message):
    with pytest.raises(error, match=message):
        use(recorder.device, None, "read", InterfaceArray(recorder.device, **changes))


def test_host_and_gpu_arrays_are_not_confused(recorder):
    for array in (
        np.zeros((4, 2), np.float32),
        OldDLPackArray("cpu"),
        DeviceArray(8, device="cpu"),
    ):
        with pytest.raises(ValueError, match="x is on cpu"):
            use(recorder.device, None, "read", array)
    for kind in (InterfaceArray, OldDLPackArray):
        with pytest.raises(ValueError, match="must be on cpu"):
            use("cpu", None, "read", kind(recorder.device))


def test_a_view_stands_in_for_its_array(recorder):
    array = InterfaceArray(recorder.device, stream=THEIR_STREAM)
    with Call(recorder.device) as call:
        view = call.view("x", array)
        assert (view.shape, view.dtype_name) == ((4, 2), "float32")
        assert call.read("x", view, view.shape, "float32") == array.memory.ptr
    assert recorder.waits() == [(call.stream, THEIR_STREAM), (THEIR_STREAM, call.stream)]
