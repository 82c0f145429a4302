import numpy as np
import pytest

import ngpnet
from ngpnet._runtime.program import GpuProgram
from ngpnet.optimizers.plans import with_drawn_rows
from ngpnet.plan.program import Binding, Plan, Schedule
from tests.training.setups import drawn_rows, on_device, small_trainer, smooth_data


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("n", [1, 300, 512])
def test_the_kernel_copies_the_same_rows_of_arrays_of_any_width(device, n):
    widths = {Binding.X: 1, Binding.TARGET: 3, Binding.PDF: 4, Binding.TARGET_GRADIENT: 37}
    rng = np.random.default_rng(0)
    datasets = [rng.random((1001, width), np.float32) for width in widths.values()]
    tiles = -(-n // 64)
    blank = np.full(64 * tiles * sum(widths.values()), -1, np.float32)
    seed, scratch, *arrays = on_device(device, np.array([5], np.uint64), blank, *datasets)

    bindings = {binding: array.ptr for binding, array in zip(widths, arrays, strict=True)}
    bindings |= {Binding.N: n, Binding.DATASET_ROWS: 1001, Binding.STATE: seed.ptr}
    GpuProgram(with_drawn_rows(Plan(Schedule((), 512)), widths), device).run(
        bindings, None, scratch.ptr
    )

    rows, padding = drawn_rows(5, 0, n, 1001), ((0, 64 * tiles - n), (0, 0))
    expected = [np.pad(data[rows], padding, constant_values=-1).ravel() for data in datasets]
    np.testing.assert_array_equal(scratch.numpy(), np.concatenate(expected))


@pytest.mark.parametrize(("batch_size", "dataset_rows"), [(1, 10), (100, 1), (1300, 777)])
@pytest.mark.parametrize("has_pdf", [False, True])
def test_a_drawn_batch_equals_the_same_rows_given_directly(
    device, batch_size, dataset_rows, has_pdf
):
    x, target, pdf = smooth_data(dataset_rows)
    drawing, given = small_trainer(device, seed=9), small_trainer(device, seed=9)
    for batch in range(2):
        rows = drawn_rows(9, batch, batch_size, dataset_rows)
        loss = drawing.step(x, target, batch_size=batch_size, pdf=pdf if has_pdf else None)
        expected = given.step(x[rows], target[rows], pdf=pdf[rows] if has_pdf else None)
        assert float(loss) == float(expected)
    np.testing.assert_array_equal(drawing.model.get_params(), given.model.get_params())


def test_each_gradient_draws_the_next_batch_of_the_trainers_seed(device):
    x, target, _ = smooth_data(500)
    model = small_trainer(device).model
    trainer, errors = ngpnet.Trainer(model, seed=2**64 - 1), (model(x) - target) ** 2
    for batch in range(3):
        expected = errors[drawn_rows(2**64 - 1, batch, 8, 500)].mean()
        assert float(trainer.gradient(x, target, batch_size=8)) == pytest.approx(expected, rel=1e-4)


def test_rows_are_uniform_and_batches_independent():
    first, second = (np.array(drawn_rows(1337, batch, 20000, 10)) for batch in range(2))
    counts = np.bincount(10 * first + second, minlength=100)
    assert ((counts - 200) ** 2 / 200).sum() < 150  # chi-squared with 99 degrees: p = 0.001
