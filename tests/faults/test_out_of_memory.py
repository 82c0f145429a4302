"""Running out of memory raises, changes nothing, and leaves room for a smaller call."""

import ctypes
import itertools
import os
import pickle

import numpy as np
import pytest

import ngpnet
from ngpnet import CudaError, DeviceArray
from tests.faults.ledger import OUT_OF_MEMORY
from tests.faults.scenarios import run_in_child
from tests.runtime.recording import Recorder
from tests.training.setups import FIELD, small_trainer, smooth_data

on_gpus = pytest.mark.backends("emulator", "cuda")
alone_on_a_gpu = [
    pytest.mark.backends("cuda"),
    pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it would starve other workers"),
]

X, TARGET, _ = smooth_data(100)
MIB = 2**20


def assert_in_step(trainer, twin):
    assert float(trainer.step(X, TARGET)) == float(twin.step(X, TARGET))
    np.testing.assert_array_equal(trainer.model.get_params(), twin.model.get_params())
    assert trainer.steps == twin.steps


@on_gpus
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda trainer: trainer.step(X, TARGET).terms, id="step"),
        pytest.param(lambda trainer: trainer.model(X), id="forward"),
        pytest.param(lambda trainer: trainer.model.jacobian(X)[1], id="jacobian"),
        pytest.param(lambda trainer: ngpnet.Trainer(trainer.model).steps, id="trainer"),
        pytest.param(lambda t: small_trainer(t.model.field.device).model.get_params(), id="model"),
    ],
)
def test_any_allocation_of_a_call_may_fail(ledger, call):
    before = ledger.counts()["memory"]
    trainer, twin = small_trainer(ledger.device), small_trainer(ledger.device)
    expected = call(twin)
    for granted in itertools.count():
        ledger.allocations_left = granted
        try:
            result = call(trainer)
            break
        except CudaError as error:
            assert error.code == OUT_OF_MEMORY
    ledger.reset()
    assert granted > 1
    np.testing.assert_array_equal(result, expected)
    assert_in_step(trainer, twin)
    del trainer, twin
    assert ledger.counts()["memory"] == before


def fill(device, largest):
    """Arrays that leave less than a MiB."""
    arrays, size = [], largest
    while size >= MIB:
        try:
            arrays.append(DeviceArray(size, "uint8", device))
        except CudaError as error:
            assert error.code == OUT_OF_MEMORY
            size //= 2
    return arrays


@on_gpus
@pytest.mark.parametrize(
    ("unit", "capacity"),
    [
        pytest.param(2 * MIB, 32 * MIB, id="pretended"),
        pytest.param(256 * MIB, np.inf, id="truly", marks=alone_on_a_gpu),
    ],
)
def test_a_full_card(ledger, unit, capacity):
    device, ledger.capacity = ledger.device, capacity
    trainer, twin = small_trainer(device), small_trainer(device)
    assert_in_step(trainer, twin)
    values, spare = trainer.model(X), DeviceArray(unit, "uint8", device)
    ballast = fill(device, 16 * unit)
    spare.close()

    x, target = (np.zeros((unit // 2, width), np.float32) for width in (2, 3))
    with pytest.raises(CudaError, match=rf"allocating {4 * unit} bytes .*OUT_OF_MEMORY"):
        trainer.step(x, target)
    with pytest.raises(CudaError, match="OUT_OF_MEMORY"):
        trainer.model(x)
    np.testing.assert_array_equal(trainer.model(X), values)
    assert_in_step(trainer, twin)

    # What the pool keeps from earlier calls serves any later need.
    room = ballast.pop(0).nbytes
    DeviceArray(room * 3 // 4, "uint8", device, pooled=True).close()
    DeviceArray(room * 3 // 4, "uint8", device).close()
    ballast.clear()


@on_gpus
def test_the_pool_can_be_emptied(ledger, backend):
    DeviceArray(8 * MIB, "uint8", ledger.device, pooled=True).close()
    kept = ledger.reserved_by_a_real_pool if backend == "cuda" else lambda: ledger.idle_bytes
    assert kept() >= 8 * MIB
    ngpnet.free_temporary_memory(ledger.device)
    assert kept() == 0


@pytest.mark.parametrize("member", ["module_load", "module_function"])
def test_the_pool_makes_room_for_a_kernel(member):
    recorder = Recorder(
        **{member: lambda *_: 0 if recorder.arguments_of("pool_trim") else OUT_OF_MEMORY}
    )
    ngpnet.Field(**FIELD, device=recorder.device).prepare("forward")
    assert len(recorder.arguments_of("pool_trim")) == 1


def test_an_error_keeps_its_code_between_processes():
    error = pickle.loads(pickle.dumps(CudaError("full", OUT_OF_MEMORY)))
    assert (str(error), error.code) == ("full", OUT_OF_MEMORY)


@pytest.mark.skipif(
    hasattr(ctypes.CDLL(None), "__asan_init"), reason="AddressSanitizer needs its address space"
)
def test_a_full_host():
    run_in_child("exhaust_the_host")
