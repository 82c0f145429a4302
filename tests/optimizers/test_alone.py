"""`Optimizer`, from Python and from C: it needs a field and pointers, and no model or trainer."""

import ctypes
import gc

import numpy as np
import pytest

import ngpnet
from ngpnet import DeviceArray, Optimizer
from tests.extensions.table import INVALID_ARGUMENT, caller
from tests.field.buffers import GuardedBuffer
from tests.optimizers.trees import TREES, composite, ema
from tests.runtime.graphs import Graph, captured_stream
from tests.training.setups import (
    ADAM,
    FIELD,
    apply_gradient,
    on_device,
    ragged_model,
    small_trainer,
    sparse_gradients,
)

N_STEPS = 7


def gradients_for(trainer):
    """The third is not finite, in its very last element."""
    gradients = sparse_gradients(N_STEPS, trainer.model.field.n_params)
    gradients[:, -1], gradients[2, -1] = 1, np.inf
    return gradients


def train(trainer, gradients):
    for gradient in gradients:
        trainer.learning_rate /= 2
        apply_gradient(trainer, gradient)


def assert_same_state(optimizer, params, trainer):
    assert (optimizer.steps, optimizer.skipped_steps) == (trainer.steps, trainer.skipped_steps)
    assert params.tobytes() == trainer.model.get_params().tobytes()
    if optimizer.inference_params is not None:
        wanted = trainer.model.inference_params.numpy()
        assert optimizer.inference_params.numpy().tobytes() == wanted.tobytes() != params.tobytes()


@pytest.mark.parametrize("odd", [False, True], ids=["aligned", "odd"])
@pytest.mark.parametrize("tree", TREES)
def test_it_gives_the_bits_of_a_trainer_and_stays_within_its_buffers(device, tree, odd):
    model = ragged_model(device) if tree == "instant_ngp" else ngpnet.Model(**FIELD, device=device)
    trainer = ngpnet.Trainer(model, optimizer=TREES[tree])
    optimizer = Optimizer(model.field, TREES[tree])
    start, gradients = model.get_params(), gradients_for(trainer)
    params = GuardedBuffer(device, start.shape, "float32", start, odd=odd)
    for index, gradient in enumerate(gradients):
        dparams = GuardedBuffer(device, start.shape, "float32", gradient, odd=odd and index < 5)
        optimizer.learning_rate /= 2
        optimizer.step(params.ptr, dparams.ptr)
        assert dparams.is_unchanged()
    train(trainer, gradients)
    assert optimizer.skipped_steps == 1 and params.read("params")[0] != start[0]
    assert_same_state(optimizer, params.read("params"), trainer)


@pytest.mark.parametrize("tree", [ADAM, TREES["instant_ngp"]], ids=["adam", "average"])
def test_a_loaded_one_continues_bit_for_bit(device, tree, tmp_path):
    trainer = small_trainer(device, optimizer=tree)
    field, gradients = trainer.model.field, gradients_for(trainer)
    optimizer, (params,) = Optimizer(field, tree), on_device(device, trainer.model.get_params())
    for index, dparams in enumerate(on_device(device, *gradients)):
        optimizer.learning_rate /= 2
        optimizer.step(params, dparams, stream=ngpnet.Stream(device, blocking=False))
        if index == 3:
            optimizer.save(tmp_path / "state")
            optimizer = Optimizer(field, tree)
            optimizer.load(tmp_path / "state")
    train(trainer, gradients)
    assert (optimizer.inference_params is None) == (tree is ADAM)
    assert_same_state(optimizer, params.numpy(), trainer)


@pytest.mark.parametrize(
    "tree",
    [
        "instant_ngp",
        *(pytest.param(t, marks=pytest.mark.emulate(None)) for t in ("elementwise", "everything")),
    ],
)
def test_many_fields_have_the_bits_of_their_own_optimizers(device, tree, tmp_path):
    field, config, count = ragged_model(device).field, TREES[tree], 3
    start = np.stack([field.initial_params(seed) for seed in range(count)])
    gradients = sparse_gradients(4 * count, field.n_params).reshape(4, count, -1)
    gradients[1, 1, -1] = np.nan
    many, params = (
        Optimizer(field, config, count),
        GuardedBuffer(device, start.shape, "float32", start),
    )
    for index, dparams in enumerate(on_device(device, *gradients)):
        many.learning_rate /= 2
        many.step(params.ptr, dparams)
        if index == 2:
            many.save(tmp_path / "state")
            many = Optimizer(field, config, n_fields=count)
            many.load(tmp_path / "state")
    assert (many.steps.tolist(), many.skipped_steps.tolist()) == ([4, 3, 4], [0, 1, 0])
    for i, own in enumerate(on_device(device, *start)):
        one = Optimizer(field, config)
        for dparams in on_device(device, *gradients[:, i]):
            one.learning_rate /= 2
            one.step(own, dparams)
        assert params.read("params")[i].tobytes() == own.numpy().tobytes()
        if one.inference_params is not None:
            assert (many.inference_params.numpy()[i] == one.inference_params.numpy()).all()
    with pytest.raises(ValueError, match="cannot load"):
        one.load(tmp_path / "state")


@pytest.mark.backends("cuda")
def test_a_captured_step_counts_on_and_follows_the_rate(device):
    trainer, graph = small_trainer(device), Graph(device)
    gradient = gradients_for(trainer)[0]
    optimizer = Optimizer(trainer.model.field, ADAM)
    params, dparams = on_device(device, trainer.model.get_params(), gradient)
    with graph.capture() as stream:
        optimizer.step(params, dparams, stream)
    for _ in range(3):
        optimizer.learning_rate /= 2
        graph.replay()
    graph.stream.synchronize()
    train(trainer, [gradient] * 3)
    assert_same_state(optimizer, params.numpy(), trainer)


def train_from_c(address, params, gradients, n_steps, rate, stream=None):
    pointers = map(ctypes.c_void_p, (address, params, gradients))
    return caller().train(*pointers, n_steps, ctypes.c_float(rate), ctypes.c_void_p(stream))


def error_text(address):
    caller().optimizer_error.restype = ctypes.c_char_p
    return caller().optimizer_error(ctypes.c_void_p(address)).decode()


def test_c_trains_as_python_does(device):
    tree = TREES["instant_ngp"]
    trainer = small_trainer(device, optimizer=tree)
    field, gradients = trainer.model.field, gradients_for(trainer)
    optimizer, facts = Optimizer(field, tree), (ctypes.c_int64 * 4)()
    caller().describe_optimizer(ctypes.c_void_p(optimizer.c_api), facts)
    ordinal = -1 if device == "cpu" else 0
    assert list(facts) == [True, field.n_params, ordinal, optimizer.inference_params.ptr]

    params, dparams = on_device(device, trainer.model.get_params(), gradients)
    trainer.learning_rate, stream = 2**-5, field.stream.handle
    assert train_from_c(optimizer.c_api, params.ptr, dparams.ptr, N_STEPS, 2**-5, stream) == 0
    train(trainer, gradients)
    assert optimizer.learning_rate == trainer.learning_rate
    assert_same_state(optimizer, params.numpy(), trainer)


@pytest.mark.backends("emulator", "cuda")
def test_c_cannot_capture_a_rate(device):
    optimizer = Optimizer(ngpnet.Field(**FIELD, device=device))
    address = optimizer.c_api
    with captured_stream(device) as stream:
        assert train_from_c(address, None, None, 1, 1, stream.handle) == INVALID_ARGUMENT
    assert "stream is being captured" in error_text(address)


@pytest.fixture
def field():
    return ngpnet.Field(**FIELD, device="cpu")


def test_a_retained_table_outlives_its_optimizer(field):
    optimizer = Optimizer(field, {"otype": "SGD", "l2_reg": 0})
    address, values = optimizer.c_api, np.ones((2, field.n_params), np.float32)
    caller().hold_optimizer(ctypes.c_void_p(address), True)
    del optimizer
    gc.collect()
    assert Optimizer(field).c_api != address
    assert train_from_c(address, values[0].ctypes.data, values[1].ctypes.data, 1, 0.5) == 0
    assert (values[0] == 0.75).all()
    caller().hold_optimizer(ctypes.c_void_p(address), False)


def test_c_steps_many_fields(field):
    optimizer = Optimizer(field, {"otype": "SGD", "l2_reg": 0}, n_fields=2)
    params, dparams = np.ones((2, 2, field.n_params), np.float32)
    dparams[1] = 2
    assert train_from_c(optimizer.c_api, params.ctypes.data, dparams.ctypes.data, 1, 0.5) == 0
    assert (params.T == [0.75, 0.5]).all()


def test_bad_calls_from_c_are_refused(field):
    optimizer, values = Optimizer(field), np.ones((2, field.n_params + 1), np.float32)
    first, second = (row.ctypes.data for row in values)
    for params, dparams, rate, message in [
        (None, second, 1, "params is required"),
        (first, None, 1, "dparams is required"),
        (first, first + 8, 1, "dparams overlaps params"),
        (first + 1, second, 1, "params is not aligned"),
        (first, second, np.nan, "rate must be finite"),
    ]:
        assert train_from_c(optimizer.c_api, params, dparams, 1, rate) == INVALID_ARGUMENT
        assert error_text(optimizer.c_api).startswith(message)
    assert optimizer.steps == 0 and (values == 1).all()


def test_bad_arguments_are_refused(field):
    optimizer, good = Optimizer(field), DeviceArray.zeros(field.n_params, "float32", "cpu")
    for params, error, message in [
        (None, ValueError, "params is required"),
        (good, ValueError, "dparams overlaps params"),
        (np.ones(3, np.float32), ValueError, "params has shape"),
        (np.ones(field.n_params), TypeError, "params has dtype float64"),
    ]:
        with pytest.raises(error, match=message):
            optimizer.step(params, good)
    with pytest.raises(ValueError, match="learning_rate"):
        optimizer.learning_rate = -1
    with pytest.raises(ValueError, match="n_fields is 0"):
        Optimizer(field, n_fields=0)
    with pytest.raises(TypeError, match="not Model"):
        Optimizer(ngpnet.Model(**FIELD, device="cpu"))
    with pytest.raises(ValueError, match="no parameters"):
        Optimizer(ngpnet.Field(1, encoding={"otype": "Identity"}, device="cpu"))


def test_another_optimizers_file_is_refused_and_changes_nothing(field, tmp_path):
    optimizer, path = Optimizer(field, ADAM), tmp_path / "state"
    optimizer.step(field.initial_params(), np.ones(field.n_params, np.float32))
    for other, message in [
        (Optimizer(field, ema(ADAM)), "its config is"),
        (Optimizer(field, composite((8, ADAM))), "its config is"),
        (Optimizer(ragged_model("cpu").field, ADAM), "parameters, not"),
        (small_trainer("cpu"), "Trainer.load"),
    ]:
        other.save(path)
        with pytest.raises(ValueError, match=f"cannot load .*state: .*{message}"):
            optimizer.load(path)
    assert optimizer.steps == 1
