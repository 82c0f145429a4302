"""Ctrl-C stops training, a wait or a compilation promptly, and never in the middle of an update."""

import signal
import threading
import time
import traceback

import numpy as np
import pytest

import ngpnet
from ngpnet.jit import compile_all
from ngpnet.plan.program import Kernel
from tests import emulator
from tests.training.setups import on_device, small_trainer, smooth_data

PATIENCE = 20  # seconds, after which work that was to be interrupted ends by itself


class Interrupt(BaseException):
    """In place of `KeyboardInterrupt`, a stray one of which would end the whole test run."""


def interrupt(work, *, after):
    """Presses Ctrl-C every so many seconds. Only a press during `work` counts, and must end it."""
    has_ended = threading.Event()

    def press():
        while not has_ended.wait(after):
            signal.raise_signal(signal.SIGINT)  # on this thread, as on Windows: it wakes no other

    def handle(_, frame):
        is_working = any(each.f_code is work.__code__ for each, _ in traceback.walk_stack(frame))
        if is_working and not has_ended.is_set():
            has_ended.set()
            raise Interrupt

    previous, user = signal.signal(signal.SIGINT, handle), threading.Thread(target=press)
    user.start()
    try:
        with pytest.raises(Interrupt):
            work()
    finally:
        has_ended.set()
        user.join()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("reads_the_loss", [False, True])
def test_training_goes_on_as_if_nothing_had_happened(device, reads_the_loss):
    batch = on_device(device, *smooth_data(1000)[:2])
    trainer, twin = small_trainer(device), small_trainer(device)
    trainer.step(*batch, batch_size=64)

    def train():
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            loss = trainer.step(*batch, batch_size=64)
            if reads_the_loss:
                float(loss)

    for seconds in np.linspace(0.001, 0.02, 8):
        interrupt(train, after=seconds)
    trainer.step(*batch, batch_size=64)
    for _ in range(trainer.steps):
        twin.step(*batch, batch_size=64)
    np.testing.assert_array_equal(trainer.model.get_params(), twin.model.get_params())


def test_a_long_step_on_the_cpu_is_abandoned(monkeypatch):
    monkeypatch.setenv("NGPNET_THREADS", "2")
    encoding = {"otype": "HashGrid", "n_levels": 4, "log2_hashmap_size": 8}
    network = {"otype": "CutlassMLP", "n_neurons": 512, "n_hidden_layers": 4}
    trainer, twin = (
        ngpnet.Trainer(ngpnet.Model(2, 3, encoding, network, device="cpu")) for _ in range(2)
    )
    x, target, _ = smooth_data(2**19)  # over 2 TFLOP
    interrupt(lambda: trainer.step(x, target), after=0.1)
    assert trainer.steps == 0
    for each in (trainer, twin):
        each.step(x, target, batch_size=64)
    np.testing.assert_array_equal(trainer.model.get_params(), twin.model.get_params())


@pytest.mark.backends("emulator")
@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(lambda model, loss: float(loss), id="loss"),
        pytest.param(lambda model, loss: model.get_params(), id="params"),
        pytest.param(lambda model, loss: model.field.synchronize(), id="stream"),
        pytest.param(lambda model, loss: model.params.numpy(), id="array"),
    ],
)
def test_a_wait_for_the_gpu_is_abandoned(device, wait):
    batch = smooth_data(64)[:2]
    trainer, twin = small_trainer(device), small_trainer(device)
    loss = trainer.step(*batch)
    stalled = emulator.stalled()
    release = threading.Timer(PATIENCE, setattr, [stalled, "value", 0])
    stalled.value = 1
    release.start()
    try:
        interrupt(lambda: wait(trainer.model, loss), after=0.05)
        assert stalled.value
    finally:
        release.cancel()
        stalled.value = 0
    assert float(loss) == float(twin.step(*batch))


def test_kernels_that_have_not_begun_are_not_compiled(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    begun, ended, may_end = [], [], threading.Event()

    def compile_one(kernel):
        begun.append(threading.current_thread())
        may_end.wait(PATIENCE)
        ended.append(kernel)

    interrupt(lambda: compile_all(compile_one, [Kernel(name, "", 32) for name in "abc"]), after=0.1)
    assert not ended
    may_end.set()
    for thread in begun:
        thread.join()
    assert len(begun) <= 1
