"""An optimizer needs a layout and pointers, and neither a model nor a trainer."""

import numpy as np
import pytest

import ngpnet
from ngpnet._runtime.call import Call
from ngpnet._runtime.optimizer import Optimizer
from ngpnet.optimizers import parse_optimizer
from ngpnet.weights import parameter_array
from tests.optimizers.trees import TREES
from tests.training.setups import FIELD, small_trainer


@pytest.mark.parametrize("tree", ["instant_ngp", "elementwise"])
def test_it_gives_the_bits_of_a_trainer(device, tree):
    trainer, field = (
        small_trainer(device, optimizer=TREES[tree]),
        ngpnet.Field(**FIELD, device=device),
    )
    optimizer = Optimizer(field.spec.layout, parse_optimizer(TREES[tree]), 0, device)
    params, dparams, inference = (parameter_array(field) for _ in range(3))
    start = trainer.model.get_params()
    params.copy_from(start)
    inference.copy_from(start)
    for gradient in np.random.default_rng(0).standard_normal((5, field.n_params), np.float32):
        trainer.learning_rate = optimizer.learning_rate = optimizer.learning_rate / 2
        trainer.dparams.copy_from(gradient)
        trainer.apply()
        dparams.copy_from(gradient)
        with Call(device) as call:
            optimizer.step(call, params.ptr, dparams.ptr, inference.ptr)
    assert params.numpy().tobytes() == trainer.model.get_params().tobytes() != start.tobytes()
    assert inference.numpy().tobytes() == trainer.model.inference_params.numpy().tobytes()
    assert optimizer.memory.counter("steps") == 5
