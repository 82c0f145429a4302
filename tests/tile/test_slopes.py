"""Softplus's slope, told from an output of 16 bits."""

import numpy as np
import pytest

from tests.tile.snippets import run


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("k", [1e-3, 100.0])
def test_a_rough_slope_and_its_derivative_are_right_to_5e_5(device, k):
    body = f"""
      const Dual<float> output(a[t], 1.f);
      const auto slope = slope_from_output<Activation::Softplus, true>(output, {k}f);
      value[t] = slope.value, tangent[t] = slope.tangent;
    """
    a = (np.geomspace(1e-9, 30, 1024) / k).astype(np.float32)
    arrays = {"a": a, "value": a, "tangent": a}
    got = run(device, body, threads=len(a), header="math/activations.cuh", **arrays)
    exponent = -k * a.astype(float)
    np.testing.assert_allclose(got.value, -np.expm1(exponent), rtol=5e-5)
    np.testing.assert_allclose(got.tangent, k * np.exp(exponent), rtol=5e-5)
