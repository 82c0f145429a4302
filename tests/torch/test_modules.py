"""The modules' surface: tiny-cuda-nn's, and what any PyTorch module does."""

import numpy as np
import pytest
import torch

import ngpnet
import ngpnet.torch as tcnn
from ngpnet.torch.native import Precision
from tests.recorded import Recording, recorded_params
from tests.torch.subjects import GRID, MLP, assert_close, expected, make_module, points, to_numpy


def module_of(recording, device):
    n_inputs, n_outputs, encoding, network = recording.field_arguments.values()
    if network is None:
        return tcnn.Encoding(n_inputs, encoding, dtype=torch.float32, device=device)
    if encoding is None:
        return tcnn.Network(n_inputs, n_outputs, network, device=device)
    return tcnn.NetworkWithInputEncoding(n_inputs, n_outputs, encoding, network, device=device)


@pytest.mark.parametrize("name", ["grid_3d", "mlp_32", "field_grid"])
def test_a_checkpoint_gives_what_tiny_cuda_nn_recorded(device, name):
    recording = Recording(name)
    module = module_of(recording, device)
    initial = module.params.detach().cpu().numpy()
    assert np.array_equal(initial[recording["init_index"]], recording["init_value"])

    module.load_state_dict({"params": torch.from_numpy(recorded_params(recording["n_params"]))})
    x = torch.tensor(recording["x"], device=device, requires_grad=True)
    y = module(x)
    y.backward(torch.tensor(recording["dy"], device=device))
    recording.check(y=to_numpy(y), dx=to_numpy(x.grad), dparams=to_numpy(module.params.grad))


def test_attributes(device):
    fused = tcnn.NetworkWithInputEncoding(3, 2, GRID, MLP, 7, device=device)
    network = tcnn.Network(
        n_input_dims=3, n_output_dims=2, network_config=MLP, seed=7, device=device
    )
    encoding = tcnn.Encoding(3, GRID, 7, None, device=device)
    assert fused.encoding_config is encoding.encoding_config is GRID
    assert fused.network_config is network.network_config is MLP
    assert encoding.precision is Precision.Fp16
    for module, n_outputs in ((fused, 2), (network, 2), (encoding, 6)):
        assert isinstance(module, tcnn.Module)
        assert (module.n_input_dims, module.n_output_dims, module.seed) == (3, n_outputs, 7)
        assert (module.dtype, module.loss_scale, module.jit_fusion) == (torch.float16, 128, False)
        assert module.params.dtype == torch.float32 and module.field.param_dtype == "float32"
        assert module.field.device == str(module.params.device)
        assert np.array_equal(to_numpy(module.params), module.field.initial_params(7))
        assert list(module.state_dict()) == ["params"]
        assert f"n_output_dims={n_outputs}, seed=7, dtype=torch.float16, hyperp" in repr(module)
    fused.jit_fusion = True
    assert fused.jit_fusion and fused.native_tcnn_module.jit_fusion and not network.jit_fusion


def test_an_encodings_dtype():
    exact = tcnn.Encoding(3, GRID, dtype=torch.float32)
    assert (exact.dtype, exact.precision, exact.loss_scale) == (torch.float32, Precision.Fp32, 1)
    assert (exact.field.precision, exact.field.output_dtype) == ("float32", "float32")
    mixed = tcnn.Encoding(3, GRID, dtype=torch.float16, output_dtype=torch.float32)
    assert (mixed.field.precision, mixed.dtype) == ("float16", torch.float32)
    with pytest.raises(ValueError, match=r"dtype is torch\.bfloat16"):
        tcnn.Encoding(3, GRID, dtype=torch.bfloat16)


def test_a_module_without_parameters_still_has_params(device):
    module = tcnn.Encoding(3, {"otype": "SphericalHarmonics", "degree": 2}, device=device)
    module.load_state_dict({"params": torch.empty(0)})
    module(points(device, 5)).sum().backward()
    assert module.params.grad.shape == (0,)


def test_the_default_device_is_the_gpu_if_there_is_one(device):
    has_gpu = torch.cuda.is_available()
    assert tcnn.Network(3, 2, MLP).params.is_cuda == tcnn.supports_jit_fusion() == has_gpu


def test_it_follows_its_parameters(device):
    module, x = make_module("cpu"), points("cpu", 9)
    y = module(x)
    assert_close(module.to(device)(x.to(device)), y)
    assert module.field.device.startswith(device)
    assert torch.equal(module.cpu()(x), y)
    with pytest.raises(RuntimeError, match="x is on meta, but the module is on cpu"):
        module(x.to("meta"))
    with pytest.raises(ValueError, match='params is on "meta"'):
        module.to("meta")(x.to("meta"))


@pytest.mark.backends("cuda")
def test_a_cpu_input_is_moved_with_a_warning(device):
    module, x = make_module(device), points("cpu", 9, grad=True)
    with pytest.warns(UserWarning, match="x is on the CPU") as caught:
        y = module(x)
    y.sum().backward()
    assert y.is_cuda and caught[0].filename == __file__
    assert_close(x.grad, expected("backward", x, module.params, torch.ones(9, 2))[0])


@pytest.mark.parametrize("leading", [(), (1,), (4, 5), (2, 3, 4)], ids=str)
def test_any_leading_axes_and_an_output_like_any_other(device, leading):
    module, x = make_module(device), points(device, *leading, grad=True)
    y, rows = module(x), x.view(-1, 3)
    assert y.shape == (*leading, 2)
    assert_close(y.view(-1), expected("forward", rows, module.params).ravel())
    y.mul_(2).sum().backward()
    wanted = expected("backward", rows, module.params, torch.full((len(rows), 2), 2))
    assert_close((x.grad.view(-1, 3), module.params.grad), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_strided_inputs_and_gradients_of_any_type(device, dtype):
    module = make_module(device)
    base = torch.rand(6, 18, device=device, dtype=dtype, requires_grad=True)
    x, dy = base.T[::2, 1:4], torch.randn(2, 9, device=device).T
    dx, dparams = torch.autograd.grad(module(x), (x, module.params), dy)
    wanted = expected("backward", x, module.params, dy)
    assert dx.dtype == dtype
    assert_close(dx, wanted[0], 1e-3 if dtype == torch.float16 else 2e-5)
    assert_close(dparams, wanted[1])


def test_a_lazily_negated_input_and_a_sparse_gradient(device):
    module, x, dy = make_module(device), points(device, 9), torch.eye(9, 2, device=device)
    y = module(torch._neg_view(-x))  # as `z.conj().imag` is
    assert torch.equal(y, module(x))
    dparams = torch.autograd.grad(y, module.params, dy.to_sparse())
    assert_close(dparams, expected("backward", x, module.params, dy)[1:])


def test_closing_the_shared_field_harms_no_module(device):
    module, x = make_module(device), points(device, 9)
    with make_module(device).field as field:
        assert field is module.field
    assert_close(module(x), expected("forward", x, module.params))


def test_integer_inputs_and_converted_parameters(device):
    module, x = make_module(device).half(), torch.eye(3, dtype=torch.int64, device=device)
    y = module(x)
    y.sum().backward()
    assert_close(y, expected("forward", x, module.params))
    wanted = expected("backward", x, module.params, torch.ones(3, 2))
    assert_close(module.params.grad, wanted[1], 1e-3)


def test_float64_parameters_warn_that_nothing_is_gained(device):
    module, x = make_module(device), points(device, 9)
    wanted = module(x)
    with pytest.warns(UserWarning, match=r"module\.double\(\).*float32") as caught:
        y = module.double()(x.double())
    assert y.dtype == torch.float32 and torch.equal(y, wanted)
    assert [warning.filename for warning in caught] == [__file__]


def test_frequency_is_as_accurate_in_its_last_octave_as_in_its_first(device):
    config = {"otype": "Frequency", "n_frequencies": 24}
    x = points(device, 300)
    y = tcnn.Encoding(3, config, dtype=torch.float32, device=device)(x)
    angles = np.pi * to_numpy(x)[..., None] * 2.0 ** np.arange(24)
    wanted = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(300, -1)
    assert np.abs(to_numpy(y) - wanted).max() < 1e-6


@pytest.mark.parametrize("leading", [(0,), (4, 0)], ids=str)
def test_an_empty_batch_gives_zero_gradients(device, leading):
    module, x = make_module(device), points(device, *leading, grad=True)
    y = module(x)
    dx, dparams = torch.autograd.grad(y.sum(), (x, module.params), create_graph=True)
    dx.sum().backward()
    assert y.shape == (*leading, 2) and dx.shape == x.grad.shape == x.shape
    zeros = torch.zeros_like(module.params)
    assert torch.equal(dparams, zeros) and torch.equal(module.params.grad, zeros)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_through_data_are_seen_at_once(device, mode):
    module, x = make_module(device), points(device, 9)
    for write in (lambda data: data.mul_(2), lambda data: setattr(module.params, "data", -data)):
        module(x)
        write(module.params.data)
        with mode():
            y = module(x)
        assert y.grad_fn is None
        assert_close(y, expected("forward", x, module.params))


def test_named_views_cover_the_parameters_and_can_be_written(device):
    module, x = make_module(device), points(device, 9)
    views = module.named_views()
    assert list(views) == ["layer0.weight", "layer1.weight", *(f"grid0.level{i}" for i in range(3))]
    assert torch.equal(torch.cat([view.flatten() for view in views.values()]), module.params)
    views["layer1.weight"][1] = 0
    y = module(x)
    assert y[:, 0].all() and not y[:, 1].any()

    module.named_views(module.params)["grid0.level2"].sum().backward()
    assert module.named_views(module.params.grad)["grid0.level2"].all()
    assert module.params.grad.sum() == views["grid0.level2"].numel()


def test_weights_move_to_a_model_and_back(device):
    module, x = make_module(device), points(device, 9)
    module.active_levels = 2
    model = module.to_model()
    assert model.field.device == module.field.device
    assert_close(module(x), model(x.cpu().numpy()))

    model.set_params(-model.get_params())
    back = tcnn.from_model(model)
    assert type(back) is type(module) and torch.equal(back.params, -module.params)
    assert_close(back(x), model(x.cpu().numpy()))


def test_a_model_becomes_the_module_of_its_kind():
    encoding = tcnn.from_model(ngpnet.Model(3, None, GRID, device="cpu"), output_dtype="float16")
    network = tcnn.from_model(ngpnet.Model(3, 2, None, MLP, device="cpu"))
    assert (type(encoding), encoding.dtype) == (tcnn.Encoding, torch.float16)
    assert (type(network), network.dtype) == (tcnn.Network, torch.float32)


def test_bad_arguments_are_named():
    module = make_module("cpu")
    with pytest.raises(ValueError, match=r"x has shape \(3, 4\), but its last axis must be 3"):
        module(torch.rand(3, 4))
    with pytest.raises(TypeError, match="x must be a tensor, not ndarray"):
        module(np.zeros((4, 3)))
    with pytest.raises(TypeError, match="must be real"):
        module(torch.zeros(4, 3, dtype=torch.complex64))
    with pytest.raises(ValueError, match=r"params has shape \(3,\)"):
        torch.func.functional_call(module, {"params": torch.ones(3)}, torch.rand(4, 3))
    with pytest.raises(ValueError, match="flat has shape"):
        module.named_views(torch.ones(3))
    with pytest.raises(TypeError, match="flat must be a tensor"):
        module.named_views(module.field.initial_params())
    with pytest.raises(TypeError, match=r"model must be an ngpnet\.Model, not str"):
        tcnn.from_model("model.safetensors")
    for name, value in (("active_levels", -1), ("active_levels", 0.5), ("third_order", "drop")):
        with pytest.raises(ValueError, match=name):
            setattr(module, name, value)
