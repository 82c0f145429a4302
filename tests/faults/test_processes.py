"""Forked and spawned children, and the interpreter's exit."""

import gc
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import ngpnet
from ngpnet import CudaError, DeviceArray, Stream
from tests.faults.scenarios import resume_training, run_in_child
from tests.training.setups import on_device, small_trainer, smooth_data

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

BATCH = smooth_data(100)[:2]


def run_forked(check):
    def without_collecting():
        gc.disable()  # other libraries' garbage may not survive being freed here
        check()

    child = multiprocessing.get_context("fork").Process(target=without_collecting)
    child.start()
    child.join(timeout=60)
    child.kill()
    assert child.exitcode == 0


def test_a_forked_child_trains_on_the_cpu():
    trainer, twin = small_trainer("cpu"), small_trainer("cpu")
    expected = [float(twin.step(*BATCH)) for _ in range(3)]
    trainer.step(*BATCH)

    def go_on():
        assert [float(trainer.step(*BATCH)) for _ in range(2)] == expected[1:]

    run_forked(go_on)
    go_on()


@pytest.mark.backends("emulator", "cuda")
def test_a_forked_child_is_refused_the_gpu_and_leaves_it_to_the_parent(device):
    trainer, twin = small_trainer(device), small_trainer(device)
    arrays, streams = on_device(device, *BATCH), [Stream(device)]
    loss = trainer.step(*arrays)

    def use_everything():
        for use in (
            lambda: trainer.step(*arrays),
            lambda: trainer.model(BATCH[0]),
            lambda: trainer.model.field.prepare("forward"),
            lambda: float(loss),
            lambda: arrays[0].numpy(),
            lambda: streams[0].synchronize(),
            lambda: DeviceArray(1, device=device),
            lambda: small_trainer(device),
            lambda: ngpnet.free_temporary_memory(device),
        ):
            with pytest.raises(CudaError, match=r'forked .* "spawn"'):
                use()
        arrays.clear()
        streams.clear()
        assert float(small_trainer("cpu").step(*BATCH)) > 0

    run_forked(use_everything)
    assert float(loss) == float(twin.step(*arrays))
    assert float(trainer.step(*arrays, stream=streams[0])) == float(twin.step(*arrays))


def test_a_spawned_child_continues_from_a_checkpoint(device, backend, tmp_path):
    trainer, path = small_trainer(device), tmp_path / "trainer.safetensors"
    trainer.step(*BATCH)
    trainer.save(path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        theirs = child.submit(resume_training, backend, path)
        trainer.step(*BATCH)
        np.testing.assert_array_equal(theirs.result(timeout=300), trainer.model.get_params())


def test_no_pointer_is_pickled_into_another_process():
    trainer = small_trainer("cpu")
    model, loss = trainer.model, trainer.step(*BATCH)
    for holder in (trainer, model, model.field, model.params, model.field.stream, loss):
        with pytest.raises(TypeError, match="pickle"):
            pickle.dumps(holder)


def test_exit_with_work_in_flight(backend):
    run_in_child("exit_with_work_in_flight", backend, status=7)
