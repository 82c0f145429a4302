"""Hash grids and ReLU networks give the reference's values and gradients."""

from dataclasses import replace

import numpy as np
import pytest

import ngpnet
from tests.field.batches import random_params
from tests.field.cases import CORE, IMAGE_FIELD, VOLUME_FIELD, Case, grid, mlp, over
from tests.field.subject import Subject


@over(*CORE)
def test_core_cases(subject, size):
    subject.check_first_order(size)


@over(
    Case("1_level", 3, grid(1, base=9)),
    Case("33_levels", 2, grid(33, 1, 9, 2, 1.2), card="sm_90"),
    Case("128_levels", 2, grid(128, 2, 8, 2, 1.05)),
    Case("2_entries", 3, grid(3, 2, 1)),
    Case("1_feature", 3, grid(5, 1, 18, 8, 2.5)),
    Case("4_features", 3, grid(5, 4, 16, 8, 2.1), card="sm_75"),
    Case("8_features", 2, grid(4, 8, 15, 16, 3), card="sm_90"),
    Case("2d_large", 2, grid(5, 2, 18, 24, 4)),  # 384 is dense, and 6144 is hashed
    Case("2d_beyond_65535", 2, grid(3, 2, 16, 1024, 16)),
    Case("fills_shared_memory", 3, grid(6, 2, 15, 16, 1.15)),  # 33 to 262 kB a level
    Case("staged_in_halves", 2, grid(3, 4, 14, 48, 3), card="sm_86"),  # 128 KiB a level
    Case("whole_halved_and_not_staged", 3, grid(3, 2, 19, 20, 2.15), card="sm_90"),
    Case("3_of_5_staged", 3, grid(5, 1, 18, 12, 2), card="sm_90", param_dtype="float16"),
    Case("2_of_3_staged", 3, grid(3, 8, 15, 8, 2), card="sm_90", precision="float32"),
    Case("sums_side_by_side", 3, grid(3, 2, 19, 8, 4), card="sm_90"),
    Case("2_to_the_22", 3, grid(2, 1, 22, 150, 8)),
    Case("levels_mixed", 3, grid(2, 8, 22, 64, 4), card="sm_90"),
)
def test_grids(subject, size):
    subject.check_first_order(size)


@over(
    Case("16x1", 3, grid(5), mlp(16, 1), 1, "sm_90"),
    Case("16x9", 16, None, mlp(16, 9), 16),
    Case("32x3", 17, None, mlp(32, 3), 17, "sm_90"),
    Case("64x1", 3, grid(8, 4), mlp(64, 1), 16, "sm_86"),
    Case("64x5", 4, {"otype": "OneBlob"}, mlp(64, 5), 3),
    Case("64x8", 2, grid(), mlp(64, 8), 3, "sm_75"),
    Case("128x1", 3, grid(16, 8), mlp(128, 1), 2),
    Case("128x2", 159, None, mlp(128, 2, output="Sigmoid"), 3),
    Case("128x3", 40, None, mlp(128, 3), 20, "sm_90"),
    Case("256_side_by_side", 3, None, mlp(256, 3, bias=True), 3, "sm_90"),
    Case("257_side_by_side", 131, None, mlp(256, 1, "Softplus", bias=True), 257, "sm_90"),
    Case("130_by_inputs", 3, None, mlp(200, 1, bias=True), 130, "sm_86", precision="bfloat16"),
    Case("staged_x", 3, {"otype": "OneBlob"}, mlp(64, 2), 3, "sm_90", input_dtype="float16"),
    Case("no_room_to_stage_x", 3, grid(5, 2, 17, 16, 1.68), mlp(16, 1), 1, "sm_90"),
    Case("128x5", 2, {"otype": "OneBlob", "n_bins": 64}, mlp(128, 5), 3),
)
def test_networks(subject, size):
    subject.check_first_order(size)


@over(Case("wide", 16, None, mlp(256, 1), 3, "sm_90"))
def test_a_relu_has_no_slope_at_zero(subject, size):
    batch = subject.batch(size)
    batch.x[::2], batch.x[1::4] = 0.0, -0.0
    dx = subject.backward(batch)["dx"]
    np.testing.assert_array_equal(dx.any(axis=1), batch.x.any(axis=1))


@pytest.mark.backends("cuda")
@over(Case("volume", 3, grid(16, 2, 19, 16, 1.3819), mlp(64, 2), 1))
def test_a_full_size_field(subject):
    subject.check_first_order(2**18)


@pytest.mark.parametrize("n", [0, 1, 63, 65])
@over(*CORE)
def test_awkward_batch_sizes(subject, n):
    subject.check_first_order(n)


@pytest.mark.backends("emulator")
@pytest.mark.parametrize("n", [384, 385, 512, 513, 1024])
@over(VOLUME_FIELD)
def test_the_edges_of_regimes_and_chunks(subject, n):
    subject.check_first_order(n)


@pytest.mark.backends("cuda")
@over(IMAGE_FIELD, VOLUME_FIELD)
def test_several_full_size_chunks(subject):
    subject.check_first_order(2**21 + 77)


@over(IMAGE_FIELD, VOLUME_FIELD)
def test_parameters_that_need_rounding(subject):
    batch = subject.batch("small")
    params = random_params(subject.reference, np.random.default_rng(0)).astype(np.float32)
    batch = replace(batch, params=params)
    subject.assert_close(subject.forward(batch), subject.expected_first_order(batch))


@pytest.mark.backends("emulator", "cuda")
@over(IMAGE_FIELD, VOLUME_FIELD)
def test_weights_move_between_cpu_and_gpu(subject):
    on_cpu = Subject(subject.case, "cpu", "cpu")
    rebuilt = ngpnet.Field(**{**subject.field.config, "device": "cpu"})
    np.testing.assert_array_equal(rebuilt.initial_params(), subject.field.initial_params())
    batch = subject.batch("small")
    for learner, user in ((subject, on_cpu), (on_cpu, subject)):
        step = learner.backward(batch)["dparams"]
        batch = replace(batch, params=batch.params - 0.1 * step / abs(step).max())
        subject.assert_close(user.forward(batch), learner.forward(batch))
