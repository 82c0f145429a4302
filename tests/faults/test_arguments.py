"""A bad argument is refused by name, changes no memory, and leaves the next call its result."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ngpnet
from ngpnet import DeviceArray
from ngpnet._runtime.call import check_pointers
from tests.extensions.table import TableError
from tests.faults.entry_points import ENTRY_POINTS, N, field_pass, trainer_call
from tests.optimizers.trees import TREES
from tests.runtime.recording import Recorder
from tests.training.setups import on_device, small_trainer, smooth_data

UNMAPPED = 2**45


def refuses(entry, name, bad, words, error=ValueError):
    with pytest.raises(error if entry.takes_arrays else TableError, match=words.format(name)):
        entry(**{name: bad})


def or_too_short(name, words):
    """A weight's pointer is always checked, and a moved one may run past its allocation."""
    return words + "|^{0} is .* must point to n floats" * name.endswith("weights")


def foreign(array, *, strided=False, read_only=False):
    """As another library would give it. NumPy's own arrays would be converted by some calls."""
    if array.device == "cpu":
        values = array.numpy().repeat(2, -1)[..., ::2] if strided else array.numpy()
        values.flags.writeable = not read_only
        return SimpleNamespace(
            __dlpack__=values.__dlpack__, __dlpack_device__=values.__dlpack_device__
        )
    strides = tuple(2 * stride for stride in array.numpy().strides) if strided else None
    changes = {"data": (array.ptr, read_only), "strides": strides}
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes)


def on_another_device(array):
    if array.device != "cpu":
        return DeviceArray(array.shape, array.dtype, "cpu")
    interface = array.numpy().__array_interface__
    return SimpleNamespace(__cuda_array_interface__=interface)


# ---- The faults, each tried on every buffer that can have it


def null_input(entry):
    for null in (None, 0):
        for name in entry.required:
            refuses(entry, name, null, "^{} is required")
        for name in entry.arrays_only:
            refuses(entry, name, null, "^{} must be an array", TypeError)


def no_pointer(entry):
    for name, pointer in entry.pointers.items():
        refuses(entry, name, pointer + 1, or_too_short(name, "^{0} .*not aligned"))
        refuses(entry, name, -4, "^{} ")
        if not name.endswith("weights"):  # where a small int is a weight
            refuses(entry, name, 8, "^{} points to .* not on")


def host_pointer(entry):
    """On the CPU, where those are right, a pointer to nothing."""
    earlier = check_pointers(True)
    try:
        for name in entry.pointers:
            host = entry.buffers[name].numpy()
            stray = UNMAPPED if entry.buffers[name].device == "cpu" else host.ctypes.data
            refuses(entry, name, stray, "^{} .*(not on|must point to)")
    finally:
        check_pointers(earlier)


def overlap(entry):
    """By one element: the last of a buffer is the first of the one that is moved."""
    everything = entry.buffers | entry.weights
    written = {*entry.results, *(entry.weights if entry.writes_weights else ())}
    for name in entry.pointers:
        for other, array in everything.items():
            if other != name and written & {name, other}:
                words = or_too_short(name, "^{0} overlaps|overlaps {0},")
                refuses(entry, name, array.ptr + array.nbytes - 4, words)


def wrong_device(entry):
    for name, array in entry.buffers.items():
        refuses(entry, name, on_another_device(array), "^{} is on .*, but must be on")


def wrong_dtype(entry):
    for name, array in entry.buffers.items():
        for dtype in ("float64", "uint32"):
            bad = DeviceArray(array.shape, dtype, array.device)
            refuses(entry, name, bad, f"^{{}} has dtype {dtype}, but must", TypeError)
        refuses(entry, name, [0.5], "^{} must be .*array.*, not list", TypeError)


def wrong_shape(entry):
    for name, array in entry.buffers.items():
        *leading, last = array.shape
        for shape in (*leading, last - 1), (*leading, last + 1), (*array.shape, 2), ():
            refuses(entry, name, DeviceArray(shape, array.dtype, array.device), "^{} has shape")


def wrong_stride(entry):
    for name, array in entry.buffers.items():
        refuses(entry, name, foreign(array, strided=True), "^{} must be contiguous")


def read_only_result(entry):
    """Before 2.1, NumPy cannot export such an array at all."""
    for name, array in entry.results.items():
        refuses(entry, name, foreign(array, read_only=True), "^{} (is read-only|cannot be shared)")


def closed_array(entry):
    for name, array in entry.buffers.items():
        with array[:] as closed:
            pass
        refuses(entry, name, closed, "^{} is closed")


def bad_stream(entry):
    with ngpnet.Stream(next(iter(entry.inputs.values())).device) as closed:
        pass
    refuses(entry, "stream", closed, "the {} is closed")
    refuses(entry, "stream", "side", "^{} must be", TypeError)


POINTER_FAULTS = (null_input, no_pointer, host_pointer, overlap)
ARRAY_FAULTS = (wrong_device, wrong_dtype, wrong_shape, wrong_stride, read_only_result)
CLOSED_FAULTS = (closed_array, bad_stream)


def outcome(entry):
    """Of a good call: what it returns, and all that it leaves in memory."""
    returned = entry()
    if isinstance(returned, tuple):
        returned = [array.numpy() for array in returned]
    elif returned is not None:
        returned = returned.numpy() if isinstance(returned, DeviceArray) else float(returned)
    return {"returned": returned, **entry.contents()}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_bad_calls_leave_no_trace(device, name):
    entry, twin = ENTRY_POINTS[name](device), ENTRY_POINTS[name](device)
    before = entry.contents()
    for fault in POINTER_FAULTS + entry.takes_arrays * (ARRAY_FAULTS + CLOSED_FAULTS):
        fault(entry)
    np.testing.assert_equal(entry.contents(), before)

    after = outcome(entry)
    np.testing.assert_equal(after, outcome(twin))
    for key in entry.results:
        assert np.isfinite(after[key]).all() and not np.array_equal(after[key], before[key])


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_the_pointer_check_passes_good_pointers(device, name, request):
    entry, twin = ENTRY_POINTS[name](device), ENTRY_POINTS[name](device)
    twin()
    earlier = check_pointers(True)
    request.addfinalizer(lambda: check_pointers(earlier))
    entry(**entry.pointers)
    np.testing.assert_equal(entry.contents(), twin.contents())


@pytest.mark.parametrize(("setting", "expected"), [("1", "True"), ("0", "False")])
def test_the_environment_asks_for_the_pointer_check(setting, expected):
    code = "from ngpnet._runtime.call import check_pointers; print(check_pointers(False))"
    environment = os.environ | {"NGPNET_CHECK_POINTERS": setting}
    options = {"cwd": Path(ngpnet.__file__).parents[1], "env": environment, "text": True}
    assert subprocess.check_output([sys.executable, "-c", code], **options).strip() == expected


@pytest.mark.parametrize("name", [name for name in ENTRY_POINTS if "NgpnetApi" not in name])
def test_a_call_after_close(device, name):
    """The C table is meant to outlive its field."""
    entry = ENTRY_POINTS[name](device)
    before = entry.contents()
    for _ in range(2):
        entry.close()
        with pytest.raises(ValueError, match=r"^the \w+ is closed"):
            entry()
    np.testing.assert_equal(entry.contents(), before)


def test_a_closed_field_refuses_work_and_its_weights_can_be_saved(device, tmp_path):
    trainer = small_trainer(device)
    model, field, params = trainer.model, trainer.model.field, trainer.model.get_params()
    field.close()
    uses = field.prepare, field.synchronize, field.__enter__, trainer.apply
    for use in (*uses, lambda: field.c_api, lambda: ngpnet.Trainer(model)):
        with pytest.raises(ValueError, match="the field is closed"):
            use()
    trainer.save(tmp_path / "rescued")
    np.testing.assert_array_equal(ngpnet.load(tmp_path / "rescued", "cpu").get_params(), params)


def test_closing_a_lent_array_leaves_its_owner_working(device):
    trainer, twin = small_trainer(device), small_trainer(device)
    for lent in trainer.model.params, trainer.model.inference_params, trainer.dparams:
        lent.close()
    for each in trainer, twin:
        each.step(*smooth_data(N)[:2])
    np.testing.assert_array_equal(trainer.model.params.numpy(), twin.model.get_params())


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize(("name", "key"), [("forward", "saved"), ("backward", "workspace")])
def test_bad_scratch(device, name, key):
    entry = field_pass(name, device)
    before, scratch = entry.contents(), DeviceArray.zeros(2**24, "uint8", device)
    for bad, words in [
        (scratch[:1], "^{} has 1 bytes, but needs"),
        (on_another_device(scratch), "^{} is on cpu"),
        (foreign(scratch, read_only=True), "^{} is read-only"),
        (foreign(scratch[: 2**23], strided=True), "^{} must be contiguous"),
        (entry.inputs["x"].ptr, "^{} overlaps x"),
    ]:
        refuses(entry, key, bad, words)
    np.testing.assert_equal(entry.contents(), before)


def test_a_batch_may_not_overlap_the_average(device):
    trainer = small_trainer(device, optimizer=TREES["instant_ngp"])
    (x,) = on_device(device, smooth_data(N)[0])
    with pytest.raises(ValueError, match="inference_params overlaps target"):
        trainer.step(x, trainer.model.inference_params.ptr)


def test_bad_weights_are_not_set(device):
    model = small_trainer(device).model
    params, closed = model.get_params(), model.params
    closed.close()
    for bad, error, words in [
        (None, TypeError, "params has dtype object"),
        (params * 1j, TypeError, "params has dtype complex"),
        (0.0, ValueError, r"params has shape \(\)"),
        (DeviceArray(len(params) - 1, device=device), ValueError, "params has shape"),
        (closed, ValueError, "is closed"),
    ]:
        with pytest.raises(error, match=words):
            model.set_params(bad)
    np.testing.assert_array_equal(model.get_params(), params)


def test_a_model_takes_its_own_weights(device):
    model = small_trainer(device).model
    params = model.get_params()
    for own in model.params, model.inference_params, foreign(model.params):
        model.set_params(own)
        np.testing.assert_array_equal(model.get_params(), params)


def test_a_read_only_numpy_result(device):
    x, out = smooth_data(N)[:2]
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        small_trainer(device).model(x, out)


# Windows may have memory at an address as low as the first.
@pytest.mark.parametrize(
    "large", [pytest.param(2**20, marks=pytest.mark.posix), np.int64(UNMAPPED), 10**30]
)
def test_a_large_int_is_a_weight_only_as_a_float(device, large):
    entry = trainer_call("gradient", device)
    entry(**entry.pointers)
    for n in (N, None):
        with pytest.raises(ValueError, match="Write a weight this large as a float"):
            entry(eikonal_weights=large, n=n)
    unit = entry(eikonal_weights=1).terms.eikonal
    for weight in (2**20 - 1, float(large)):
        assert entry(eikonal_weights=weight).terms.eikonal == pytest.approx(weight * unit, 1e-5)


def test_the_driver_is_asked_about_a_weights_pointer_once():
    recorder = Recorder()
    entry = trainer_call("step", recorder.device)
    entry(**entry.pointers)
    recorder.calls.clear()
    entry(**entry.pointers)
    assert recorder.arguments_of("launch") and not recorder.arguments_of("pointer_attribute")
