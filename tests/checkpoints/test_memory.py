"""Saving and loading take at most 1.5 times the memory of training."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import ngpnet
from tests.budget import cheaply
from tests.optimizers.trees import SGD, ema
from tests.training.setups import ADAM, ENCODING, FIELD, smooth_data

# 40 MiB of weights, beside which all else is small.
GRID = ENCODING | {"n_levels": 5, "log2_hashmap_size": 20, "base_resolution": 2048}
LARGE = FIELD | {"encoding": GRID}


def growth(work, *arguments):
    import resource

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    work(*arguments)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def in_child(method, work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as child:
        return child.submit(work, *arguments).result()


def peak(work, *arguments):
    """What `work` adds to the resident memory, which counts mapped files too.

    Spawning gives a heap with no free room in it, and forking resets the highest reading.
    """
    return in_child("spawn", in_child, "fork", growth, work, *arguments)


def train(optimizer, path=None):
    trainer = ngpnet.Trainer(ngpnet.Model(**LARGE, device="cpu"), optimizer=optimizer)
    trainer.step(*smooth_data(100)[:2])
    if path:
        trainer.model.save(path)
        trainer.save(path)


@pytest.mark.posix
@pytest.mark.parametrize("optimizer", [SGD, ema(ADAM)], ids=lambda o: o["otype"])
def test_the_peak_is_near_that_of_training(tmp_path, optimizer):
    path = tmp_path / "run.safetensors"
    training = peak(train, optimizer)
    assert peak(train, optimizer, path) <= 1.5 * training
    assert peak(ngpnet.Trainer.load, path, "cpu") <= 1.5 * training
    assert peak(ngpnet.load, path, "cpu") <= 1.5 * training
    path.unlink()


@pytest.mark.emulate(None)
def test_saving_holds_no_whole_tensor_on_the_host(device, tmp_path):
    trainer = ngpnet.Trainer(ngpnet.Model(**LARGE, device=device), optimizer=ADAM)
    for saved in (trainer, trainer.model):
        with cheaply(10):
            saved.save(tmp_path / "run.safetensors")
