"""A capture on a stream that a call was not given stays valid, whatever the call does."""

from types import SimpleNamespace

import numpy as np
import pytest

from ngpnet import DeviceArray, Stream
from ngpnet._runtime.device import as_stream, get_device
from tests.faults.entry_points import ENTRY_POINTS
from tests.runtime.graphs import captured_stream
from tests.training.setups import small_trainer

pytestmark = pytest.mark.backends("emulator", "cuda")

REFUSAL = r"^the stream of {}, 0x\w+, is being captured .* stream="


def by_interface(array, stream):
    interface = array.__cuda_array_interface__ | {"stream": stream.handle}
    return SimpleNamespace(__cuda_array_interface__=interface)


def by_dlpack(array, current):
    """Like CuPy's, it makes the consumer's stream wait for the library's current one."""

    def export(*, stream, max_version):
        if stream != -1:
            as_stream(get_device(array.device), stream).wait(current)
        return array.__dlpack__(stream=-1, max_version=max_version)

    described = vars(by_interface(array, current))
    return SimpleNamespace(
        __dlpack__=export, __dlpack_device__=array.__dlpack_device__, **described
    )


@pytest.mark.parametrize("name", [name for name in ENTRY_POINTS if "NgpnetApi" not in name])
def test_an_array_on_a_captured_stream_is_refused(device, name):
    entry = ENTRY_POINTS[name](device)
    before = entry.contents()
    with captured_stream(device) as stream:
        for key, array in entry.buffers.items():
            for foreign in (by_interface, by_dlpack):
                with pytest.raises(ValueError, match=REFUSAL.format(key)):
                    entry(**{key: foreign(array, stream)})
    np.testing.assert_equal(entry.contents(), before)


@pytest.mark.parametrize("foreign", [by_interface, by_dlpack])
def test_a_copy_from_a_captured_stream_is_refused(device, foreign):
    model = small_trainer(device).model
    before, zeros = model.get_params(), DeviceArray.zeros(model.params.shape, device=device)
    with captured_stream(device) as stream:
        with pytest.raises(ValueError, match=REFUSAL.format("source")):
            model.params.copy_from(foreign(zeros, stream))
        with pytest.raises(ValueError, match=REFUSAL.format("params")):
            model.set_params(foreign(zeros, stream))
    np.testing.assert_array_equal(model.get_params(), before)


def test_freeing_an_exported_pooled_array_leaves_a_capture_valid(device):
    array, consumer = DeviceArray(4, device=device, pooled=True), Stream(device, blocking=False)
    capsule = array.__dlpack__(stream=consumer.handle)
    array.close()
    del consumer
    with captured_stream(device):
        del capsule
