"""Threads and streams that share a field or a device get the bits that they would get alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ngpnet
from ngpnet import DeviceArray, Stream
from tests.recorded import recorded_params
from tests.training.setups import FIELD, on_device, small_trainer, smooth_data

THREADS = 4
ROWS = {"cpu": 500, "emulator": 20, "cuda": 9000}  # times 1 to 4, which spans both batch regimes
REPEATS = {"cpu": 5, "emulator": 2, "cuda": 20}


def at_once(work):
    """`work(thread)` for each thread."""
    start = threading.Barrier(THREADS, timeout=60)

    def run(thread):
        start.wait()
        return work(thread)

    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(run, range(THREADS)))


@pytest.mark.parametrize("streams", ["shared", "own_with_arrays", "own_with_pointers"])
def test_one_field(device, backend, streams):
    def run_passes(field, thread, stream, repeats):
        n = ROWS[backend] * (thread + 1)
        x, dy = on_device(device, *smooth_data(n)[:2])
        results = [DeviceArray(like.shape, device=device) for like in (dy, params, params)]
        buffers = x, params, dy, *results
        if stream and streams == "own_with_pointers":
            buffers = [array.ptr for array in buffers]
        inputs, (first, second) = buffers[:3], buffers[4:]
        for _ in range(repeats):
            field.forward(n, *inputs[:2], buffers[3], stream=stream)
            field.backward(n, *inputs, dparams=first, stream=stream)
            field.double_backward(n, *inputs, ddx=inputs[0], dparams=second, stream=stream)
        (stream or field.stream).synchronize()
        return [array.numpy() for array in results]

    def work(thread):
        stream = None if streams == "shared" else Stream(device, blocking=False)
        return run_passes(fresh, thread, stream, REPEATS[backend])

    # The threads race to plan and load the kernels of `fresh`.
    fresh, other = (ngpnet.Field(**FIELD, device=device) for _ in range(2))
    params = DeviceArray.from_numpy(recorded_params(fresh.n_params), device, dtype="float32")
    for thread, results in enumerate(at_once(work)):
        for result, alone in zip(results, run_passes(other, thread, None, 1), strict=True):
            assert np.isfinite(alone).all() and alone.any()
            np.testing.assert_array_equal(result, alone)


def test_a_trainer_in_each_thread(device, backend):
    x, target, _ = smooth_data(ROWS[backend])

    def train(thread):
        trainer = small_trainer(device, seed=thread)
        stream = Stream(device, blocking=False) if thread % 2 else None
        losses = [trainer.step(x, target, stream=stream) for _ in range(REPEATS[backend])]
        return np.append(trainer.model(x), list(map(float, losses)))

    np.testing.assert_array_equal(at_once(train), list(map(train, range(THREADS))))


@pytest.mark.parametrize("closed", ["field", "stream", "x"])
def test_closing_under_other_threads_calls(device, backend, closed):
    model = small_trainer(device).model
    (x,) = on_device(device, smooth_data(ROWS[backend])[0])
    expected, stream, has_run = model(x).numpy(), Stream(device), threading.Event()

    def work(thread):
        if thread == 0:
            has_run.wait(60)
            return {"field": model.field, "stream": stream, "x": x}[closed].close()
        with pytest.raises(ValueError, match="is closed"):
            while True:
                y = model(x, stream=stream)
                has_run.set()
                np.testing.assert_array_equal(y.numpy(), expected)

    at_once(work)
