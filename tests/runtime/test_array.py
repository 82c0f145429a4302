"""DeviceArray and Stream."""

import numpy as np
import pytest

from ngpnet import CudaError, DeviceArray, Stream

VALUES = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int64"])
def test_round_trip(device, dtype):
    array = DeviceArray.from_numpy(VALUES.astype(dtype).T, device)
    assert (array.shape, array.dtype, len(array), array.size) == ((3, 4), dtype, 3, 12)
    for copy in (array.numpy(), np.asarray(array)):
        np.testing.assert_array_equal(copy, VALUES.astype(dtype).T, strict=True)


def test_bfloat16_rounds_to_nearest_even(device):
    step = 2.0**-7
    array = DeviceArray.from_numpy(
        [1 + step / 2, 1 + 1.5 * step, -1 - 0.6 * step, np.inf, np.nan], device, dtype="bfloat16"
    )
    assert array.nbytes == 10
    np.testing.assert_array_equal(array.numpy(), [1, 1 + 2 * step, -1 - step, np.inf, np.nan])


def test_slices_share_memory_and_outlive_their_array(device):
    array = DeviceArray.zeros((4, 3), "float32", device)
    middle = array[1:-1]
    assert middle.ptr == array.ptr + 12
    middle.copy_from(DeviceArray.from_numpy(VALUES, device)[2:])
    np.testing.assert_array_equal(array.numpy(), [[0] * 3, *VALUES[2:], [0] * 3])
    array.close()
    np.testing.assert_array_equal(middle[1:99].numpy(), VALUES[3:])
    assert middle[5:].numpy().shape == (0, 3)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
def test_degenerate_shapes(device, shape):
    values = np.full(shape, 7, np.float32)
    np.testing.assert_array_equal(
        DeviceArray.from_numpy(values, device).numpy(), values, strict=True
    )


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda array: array[::2], ValueError, "step 1"),
        (lambda array: array[0], TypeError, "slice of rows"),
        (lambda array: array.copy_from(VALUES.T), ValueError, "source has shape"),
        (lambda array: array.__dlpack__(copy=True), BufferError, "in place"),
        (lambda array: (array.close(), array.close(), array.numpy()), ValueError, "closed"),
        (lambda array: DeviceArray((-1, -1), device=array.device), ValueError, "shape"),
        (lambda array: DeviceArray((2**40, 2**40), device=array.device), ValueError, "shape"),
        (lambda array: DeviceArray(1, "complex64", array.device), ValueError, "dtype is"),
    ],
)
def test_misuse(device, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(DeviceArray.from_numpy(VALUES, device))


@pytest.mark.parametrize("convert", [np.asarray, np.from_dlpack])
def test_numpy_views_a_cpu_array_in_place(convert):
    array = DeviceArray.from_numpy(VALUES, "cpu")
    view = convert(array[1:])
    array.copy_from(-VALUES)
    del array
    np.testing.assert_array_equal(view, -VALUES[1:])


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_memory_is_freed_with_the_last_export(recorder, max_version):
    capsule = DeviceArray(4, device=recorder.device).__dlpack__(max_version=max_version)
    assert ("versioned" in repr(capsule)) == bool(max_version)
    assert not recorder.arguments_of("free")
    del capsule
    assert len(recorder.arguments_of("free")) == 1


@pytest.mark.parametrize(("consumer", "waits"), [(None, []), (0x7000, ["free"]), (-1, ["free"])])
def test_pooled_memory_waits_only_for_a_foreign_stream(recorder, consumer, waits):
    """The wait is that of freeing plain memory, once however often the array was exported."""
    array = DeviceArray(4, device=recorder.device, pooled=True)
    for _ in range(2):
        array.__dlpack__(stream=consumer)
    array.close()
    ends = [name for name, _ in recorder.calls if name.endswith(("free", "synchronize"))]
    assert ends == [*waits, "pool_free"]


@pytest.mark.backends("emulator", "cuda")
def test_running_out_of_memory_can_be_caught(device):
    with pytest.raises(CudaError, match="OUT_OF_MEMORY"):
        DeviceArray(2**42, "uint8", device)
    np.testing.assert_array_equal(DeviceArray.from_numpy(VALUES, device).numpy(), VALUES)


def test_stream_lifetime(device):
    with Stream(device) as stream:
        assert stream.__cuda_stream__() == (0, stream.handle)
        stream.wait(0)
        stream.synchronize()
    stream.close()
    with pytest.raises(ValueError, match="closed"):
        stream.synchronize()


def test_streams_are_destroyed_once(recorder):
    Stream(recorder.device).close()
    Stream(recorder.device)
    assert len(recorder.arguments_of("stream_destroy")) == 2
