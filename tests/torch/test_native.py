"""`native_tcnn_module`, the counterpart of tiny-cuda-nn's compiled class."""

import numpy as np
import pytest
import torch

import ngpnet.torch as tcnn
from ngpnet.jit import disk_cache
from ngpnet.torch import native
from tests.reference import ReferenceField
from tests.torch.subjects import GRID, MLP, assert_close, make_module, points, to_numpy


def test_the_passes_have_padded_outputs(device):
    module = make_module(device)
    described, params, x = module.native_tcnn_module, module.params, points(device, 256, grad=True)
    dy, ddx = torch.randn(256, 16, device=device, requires_grad=True), torch.randn_like(x)
    reference, arrays = ReferenceField(3, 16, GRID, MLP), list(map(to_numpy, (x, params, dy)))

    ctx, y = described.fwd(x, params)
    assert_close(y, reference.forward(*arrays[:2]))
    assert_close(described.bwd(ctx, x, params, y, dy), reference.backward(*arrays))
    wanted = reference.double_backward(*arrays, ddx=to_numpy(ddx))
    assert_close(described.bwd_bwd_input(ctx, x, params, ddx, dy), wanted[::-1])


def test_gradients_follow_requires_grad_and_the_type_of_params(device):
    described, x = native.create_encoding(3, GRID, native.Precision.Fp16), points(device, 256)
    params = described.initial_params(1).to(device).half()
    ctx, y = described.fwd(x, params)
    with pytest.raises(RuntimeError, match="neither input nor params required grad"):
        described.bwd(ctx, x, params, y, y)
    ctx, y = described.fwd(x, params.requires_grad_())
    dx, dparams = described.bwd(ctx, x, params, y, torch.ones_like(y))
    assert dx is None and y.dtype == dparams.dtype == torch.float16
    assert dparams.float().sum().item() == pytest.approx(y.numel(), rel=1e-3)


def test_descriptions():
    described = native.create_network_with_input_encoding(
        3, 2, GRID | {"per_level_scale": 1.1}, MLP
    )
    assert (described.n_input_dims(), described.n_output_dims()) == (3, 16)
    assert described.n_params() == len(described.initial_params(1)) == 2 * 16 * 16 + 2 * 160
    assert described.param_precision() == described.output_precision() == native.Precision.Fp16
    grid = {"otype": "Grid", "type": "Hash", "n_features_per_level": 2, "hash": "CoherentPrime"}
    assert described.hyperparams() == {
        "otype": described.name(),
        "encoding": GRID | grid | {"per_level_scale": float(np.float32(1.1))},
        "network": MLP | {"output_activation": "None"},
    }
    assert described.name() == "NetworkWithInputEncoding"

    bare = native.create_network(3, 2, {"bias": True}).hyperparams()
    assert bare["encoding"] == {"otype": "Identity", "scale": 1, "offset": 0}
    assert (bare["network"]["otype"], bare["network"]["bias"]) == ("CutlassMLP", True)
    composite = {"otype": "Composite", "nested": [{"otype": "OneBlob", "n_bins": 4}]}
    assert native.create_encoding(3, composite, native.Precision.Fp32).hyperparams() == composite


def test_a_subclass_of_module_describes_its_own_field(device):
    class Head(tcnn.Module):
        def _native_tcnn_module(self):
            return native.create_network(3, 2, MLP)

    tcnn.set_defaults(device=device)
    x = points(device, 9)
    assert_close(Head(seed=5)(x), tcnn.Network(3, 2, MLP, 5)(x), 0)


def test_the_cache_directory_can_be_moved(monkeypatch, tmp_path):
    monkeypatch.setenv("NGPNET_CACHE_DIR", "elsewhere")
    native.rtc_set_cache_dir(tmp_path)
    assert disk_cache.directory() == tmp_path
    with pytest.raises(OSError, match="missing"):
        native.rtc_set_cache_dir(tmp_path / "missing")
    native.rtc_set_cache_dir("")
    assert disk_cache.directory().name == "ngpnet"
