"""Numba compiles `device_source` with flags of its own, and links it into a Python kernel."""

import numpy as np
import pytest

import ngpnet
from tests.field.cases import grid, mlp

cuda = pytest.importorskip("numba.cuda")

CONFIG = 3, 1, grid(2), mlp(16, 1, "Softplus")
# Numba's convention: the result goes to the first argument, and 0 says that all went well.
WRAPPER = """
extern "C" __device__ int distance(float* y, const float* params, float x0, float x1, float x2) {
  const Sdf<4> sdf(params);
  const float x[3] = {x0, x1, x2};
  sdf.forward(x, y);
  return 0;
}
"""


@pytest.fixture(autouse=True)
def row_stack(monkeypatch):
    """Some releases of numba-cuda ask for this alias, which NumPy 2.5 has dropped."""
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)


def evaluator(field):
    source = cuda.CUSource(field.device_source("Sdf") + WRAPPER)
    signature = "float32(uint64, float32, float32, float32)"
    distance = cuda.declare_device("distance", signature, link=source)

    def evaluate(params, x, y):
        row = cuda.grid(1)
        y[row, 0] = distance(params, x[row, 0], x[row, 1], x[row, 2])

    return evaluate


@pytest.mark.skipif(not hasattr(cuda, "compile_all"), reason="needs a later numba-cuda")
def test_it_compiles_the_kernel_and_the_header_without_a_gpu():
    kernel = evaluator(ngpnet.Field(*CONFIG, device="cpu"))
    signature = "void(uint64, float32[:, ::1], float32[:, ::1])"
    options = {"cc": (8, 0), "device": False, "abi": "numba", "output": "ltoir"}
    (from_python, from_header), _ = cuda.compile_all(kernel, signature, **options)
    assert from_python and from_header


@pytest.mark.backends("cuda")
def test_a_python_kernel_gets_the_fields_values(device):
    field, rng, n = ngpnet.Field(*CONFIG, device=device), np.random.default_rng(0), 256
    params = cuda.to_device(rng.uniform(-1, 1, field.n_params).astype(np.float32))
    x = cuda.to_device(rng.random((n, 3), np.float32))
    y, expected = (cuda.device_array((n, 1), np.float32) for _ in range(2))
    address = np.uint64(params.__cuda_array_interface__["data"][0])
    cuda.jit(evaluator(field))[n // 128, 128, 0, field.device_shared_bytes(4)](address, x, y)
    field.forward(n, x, params, expected)
    field.synchronize()
    np.testing.assert_allclose(y.copy_to_host(), expected.copy_to_host(), rtol=2e-3, atol=2e-3)
