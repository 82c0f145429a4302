"""The program, the files and the C caller of 0c5f594 give what they gave then."""

import ctypes
import pickle
from pathlib import Path

import numpy as np
import pytest

import ngpnet
from ngpnet import DeviceArray, Pass
from tests.extensions.table import load_c_library
from tests.released import program
from tests.released.program import N, uniform
from tests.released.results import SAVED, assert_as_released

not_emulated = pytest.mark.emulate(None)


def test_passes(device):
    assert_as_released("passes", program.passes(device))


def test_descriptions(device, tmp_path):
    assert_as_released("descriptions", program.descriptions(device, tmp_path), tolerance=0)


@not_emulated
def test_training(device, tmp_path):
    assert_as_released("training", program.training(device, tmp_path))


@not_emulated
def test_operators(device):
    assert_as_released("operators", program.operators(device))


@not_emulated
@pytest.mark.parametrize("file", ["model.safetensors", "trainer.safetensors"])
def test_a_saved_model_computes_the_same(device, file):
    assert_as_released("model", {"y": ngpnet.load(SAVED / file, device)(uniform(N, 3))})


@not_emulated
def test_a_saved_trainer_continues_its_run(device):
    trainer = ngpnet.Trainer.load(SAVED / "trainer.safetensors", device)
    assert_as_released("continued", program.continued(trainer))


def test_pickled_values_load():
    values = pickle.loads((SAVED / "values.pickle").read_bytes())
    assert values["pass"] in {Pass("double_backward", ddx=True, dparams=True)}
    assert values["layout"] == ngpnet.load(SAVED / "model.safetensors", "cpu").field.layout
    assert_as_released("values", values["terms"]._asdict(), tolerance=0)
    error = values["error"]
    assert (type(error), str(error), error.code) == (ngpnet.CudaError, "out of memory", 2)
    assert type(values["warning"]) is ngpnet.config.ConfigWarning


def test_the_c_caller(device):
    """Its buffers have one row more than `row_limit` admits."""
    field = ngpnet.Field(3, 2, program.GRID, program.MLP, precision="float32", device=device)
    results = {"dx": True, "dparams": True}
    field.prepare(
        [
            Pass("forward", saved=True),
            Pass("backward", saved=True, **results),
            Pass("double_backward", ddx=True, ddparams=True, ddy=True, **results),
        ]
    )
    x, dy = (np.pad(uniform(N, width), [(0, 1), (0, 0)], constant_values=1) for width in (3, 2))
    params, scratch = uniform(field.n_params, low=-1) / 2, np.zeros(2**26, np.uint8)
    members = {"row_limit": np.array([N], np.int32), "x": x, "params": params, "dy": dy}
    written = {"y": dy, "dx": x, "dparams": params, "dx2": x, "dparams2": params, "ddy": dy}
    members |= written | {"saved": scratch, "workspace": scratch}  # in the order of `Buffers`
    arrays = {name: DeviceArray.from_numpy(array, device) for name, array in members.items()}
    buffers = (ctypes.c_void_p * len(arrays))(*(array.ptr for array in arrays.values()))

    caller = load_c_library(Path(__file__).with_name("caller.c"))
    failed_line = caller.passes(
        *(ctypes.c_void_p(field.c_api), ctypes.c_int64(N + 1), ctypes.c_int64(field.n_params)),
        *(buffers, ctypes.c_size_t(scratch.nbytes), ctypes.c_void_p(int(field.stream))),
    )
    field.synchronize()
    assert failed_line == 0
    rows = {name: slice(None if "params" in name else N) for name in written}
    assert_as_released("passes", {name: arrays[name].numpy()[rows[name]] for name in written})
