"""The arithmetic that only the CPU has: conversions, elementary functions and long sums."""

import multiprocessing
import platform

import numpy as np
import pytest

import ngpnet
from tests.cpu.passes import ENCODING, NETWORK, make_field, run_new_field
from tests.reference import ReferenceField, relative_error

NO_PARAMS = np.empty(0, np.float32)
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None]


@pytest.fixture(scope="module")
def identity_to_half():
    return ngpnet.Field(1, encoding={"otype": "Identity"}, output_dtype="float16", device="cpu")


def test_reads_every_float16(identity_to_half):
    x, dx = np.zeros((2, 2**16, 1), np.float32)
    identity_to_half.backward(2**16, x, NO_PARAMS, EVERY_HALF, dx=dx)
    np.testing.assert_array_equal(dx, EVERY_HALF.astype(np.float32))


def test_rounds_to_the_nearest_even_float16(identity_to_half):
    exact = np.append(np.unique(EVERY_HALF[np.isfinite(EVERY_HALF)]), np.float32([65536]))
    ties = (exact[1:] + exact[:-1]) / 2
    near_ties = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    special = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-40])
    x = np.concatenate([exact, ties, *near_ties, special])[:, None]
    y = np.empty(x.shape, np.float16)
    identity_to_half.forward(len(x), x, NO_PARAMS, y)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y, x.astype(np.float16))


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("Exponential", np.exp),
        ("Tanh", np.tanh),
        ("Sigmoid", lambda z: 1 / (1 + np.exp(-z))),
        ("Softplus", lambda z: np.logaddexp(0, 10 * z) / 10),
    ],
)
def test_activations_keep_their_relative_accuracy(activation, function):
    network = {"n_hidden_layers": 0, "output_activation": activation}
    field = ngpnet.Field(1, 1, network=network, device="cpu")
    params = np.zeros(field.n_params, np.float32)
    params[0] = 1
    magnitudes = np.geomspace(1e-20, 200, 50_000).astype(np.float32)
    magnitudes = (magnitudes.view(np.uint32) & ~np.uint32(15)).view(np.float32)  # 10 z is exact
    x = np.concatenate([-magnitudes, magnitudes])[:, None]
    y = np.empty_like(x)
    field.forward(len(x), x, params, y)
    with np.errstate(over="ignore"):
        expected = function(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(y, expected, rtol=6e-7, atol=1e-44)


def test_crowded_table_entries_lose_nothing():
    encoding = {"otype": "HashGrid", "n_levels": 4, "log2_hashmap_size": 14}
    field = ngpnet.Field(3, encoding=encoding, device="cpu")
    points = np.random.default_rng(0).random((3, 3), np.float32)
    dy = np.full((3, 8), 0.1, np.float32)
    params, dparams = np.zeros((2, field.n_params), np.float32)
    repeats = (100_000, 1)
    field.backward(300_000, np.tile(points, repeats), params, np.tile(dy, repeats), dparams=dparams)
    _, expected = ReferenceField(3, encoding=encoding).backward(points, params, dy)
    assert relative_error(dparams, 100_000 * expected) < 1e-6


def test_sums_carry_across_chunks():
    field, rows = make_field(), 1000
    random = np.random.default_rng(0)
    x, dy = random.random((rows, 3), np.float32), random.random((rows, 2), np.float32)
    params = random.random(field.n_params, np.float32) - 0.5
    dx, dparams = np.empty((140, rows, 3), np.float32), np.ones_like(params)
    many_x, many_dy = np.tile(x, (140, 1)), np.tile(dy, (140, 1))
    field.backward(140 * rows, many_x, params, many_dy, dx=dx.reshape(-1, 3), dparams=dparams)
    expected_dx, expected = ReferenceField(3, 2, ENCODING, NETWORK).backward(x, params, dy)
    assert relative_error(dparams, 140 * expected) < 1e-5
    assert relative_error(dx, np.broadcast_to(expected_dx, dx.shape)) < 1e-5


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 has AVX2")
def test_baseline_instructions_agree_with_avx2(monkeypatch):
    expected = run_new_field()
    monkeypatch.setenv("NGPNET_AVX2", "0")  # read once by each process
    with multiprocessing.get_context("spawn").Pool(1) as child:
        results = child.apply(run_new_field)
    for result, value in zip(results, expected, strict=True):
        assert relative_error(result, value) < 1e-5
