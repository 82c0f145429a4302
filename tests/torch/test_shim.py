"""The package through which unedited code reaches ngpnet as `tinycudann`."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import grad

import ngpnet.torch as tcnn
from ngpnet.torch import native
from tests.reference import ReferenceField
from tests.torch.subjects import GRID, MLP, assert_close, make_module, points, to_numpy

SHIM = Path(__file__).parents[2] / "examples" / "tinycudann_shim"
PADDED = ReferenceField(3, 16, GRID, MLP)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shim")
    source = shutil.copytree(SHIM, folder / "source")
    install = "-m pip install --quiet --no-deps --no-index --no-build-isolation --target"
    subprocess.run([sys.executable, *install.split(), folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture
def shim(site, monkeypatch):
    def loaded():
        return [name for name in sys.modules if name.startswith("tinycudann")]

    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    yield importlib.import_module("tinycudann")
    for name in loaded():
        del sys.modules[name]


def test_it_has_tiny_cuda_nns_names(shim):
    names = "Encoding Network NetworkWithInputEncoding free_temporary_memory supports_jit_fusion"
    for name in names.split():
        assert getattr(shim, name) is getattr(shim.modules, name) is getattr(tcnn, name)
    assert shim.modules.Module is tcnn.Module
    assert shim.modules.rtc_set_cache_dir is native.rtc_set_cache_dir
    extension = shim.modules._C
    assert extension.has_networks() and extension.batch_size_granularity() == 256
    assert extension.default_loss_scale(extension.preferred_precision()) == 128


def test_there_are_bindings_for_any_card(shim):
    from tinycudann_bindings import _86_C

    assert _86_C is shim.modules._C
    for capability in (75, 90, 121, 990):
        assert importlib.import_module(f"tinycudann_bindings._{capability}_C") is _86_C
    assert native.__spec__.name == native.__name__ == "ngpnet.torch.native"
    with pytest.raises(ModuleNotFoundError, match="_C"):
        importlib.import_module("tinycudann_bindings._C")


def test_a_precision_has_its_dtype(shim):
    dtype_of = shim.modules._torch_precision
    assert dtype_of(native.Precision.Fp16) is torch.float16
    assert dtype_of(native.Precision.Fp32) is torch.float32
    with pytest.raises(ValueError, match="not a valid Precision"):
        dtype_of("half")


@pytest.mark.parametrize("start", ["forward", "backward"])
def test_the_functions_are_differentiable_to_second_order(shim, device, start):
    module, x = make_module(device), points(device, 256, grad=True)
    described, params = module.native_tcnn_module, module.params
    dy = torch.randn(256, 16, device=device, requires_grad=True)
    ddx, ddparams = torch.randn_like(x), torch.randn_like(params)
    arrays = list(map(to_numpy, (x, params, dy)))

    y = shim.modules._module_function.apply(described, x, params, 128.0)
    if start == "forward":
        firsts = grad(y, (x, params), dy, create_graph=True)
    else:
        ctx = SimpleNamespace(native_tcnn_module=described, loss_scale=128.0, native_ctx=None)
        firsts = shim.modules._module_function_backward.apply(ctx, dy, x, params, y)
    assert_close(y, PADDED.forward(*arrays[:2]))
    assert_close(firsts, PADDED.backward(*arrays))
    wanted = PADDED.double_backward(*arrays, ddx=to_numpy(ddx), ddparams=to_numpy(ddparams))
    assert_close(grad(firsts, (x, params, dy), (ddx, ddparams)), wanted)


def test_the_functions_take_float16_parameters(shim, device):
    module, x = tcnn.Encoding(3, GRID, device=device), points(device, 256)
    described, params = module.native_tcnn_module, module.params.half()
    y = shim.modules._module_function.apply(described, x, params, module.loss_scale)
    ctx = SimpleNamespace(native_tcnn_module=described)
    dx, dparams = shim.modules._module_function_backward.apply(
        ctx, torch.ones_like(y), x, params, y
    )
    assert dx.shape == () and y.dtype == dparams.dtype == torch.float16
    assert_close(grad(y.sum(), module.params, retain_graph=True)[0], dparams, 0)
    assert dparams.float().sum().item() == pytest.approx(y.numel(), rel=1e-3)
    with pytest.warns(UserWarning, match="mostly zero in float16"):
        (y.float().sum() * 1e-9).backward()
