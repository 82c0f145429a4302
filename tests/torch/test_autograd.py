"""Derivatives through `torch.autograd`, and the work that each call of it costs."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, functional, grad
from torch.utils.checkpoint import checkpoint

import ngpnet.torch as tcnn
from tests.torch.subjects import (
    GRID,
    MLP,
    as_function,
    assert_close,
    expected,
    make_module,
    points,
    record_passes,
)


def input_gradient(module, x):
    return grad(module(x).sum(), x, create_graph=True)[0]


def test_first_order_and_repeated_backward(device):
    module, x = make_module(device), points(device, 70, grad=True)
    y = module(x)
    assert_close(y, expected("forward", x, module.params))
    dy = torch.randn_like(y)
    for count in (1, 2):
        y.backward(dy, retain_graph=True)
        wanted = expected("backward", x, module.params, count * dy)
        assert_close((x.grad, module.params.grad), wanted)


@pytest.mark.parametrize("tangents", ["ddx", "ddparams", "ddx ddparams"])
def test_second_order_leaves_absent_cotangents_absent(device, monkeypatch, tangents):
    module, x = make_module(device), points(device, 70, grad=True)
    dy = torch.randn(70, 2, device=device, requires_grad=True)
    firsts = grad(module(x), (x, module.params), dy, create_graph=True)
    firsts = dict(zip(("ddx", "ddparams"), firsts, strict=True))
    v = {name: torch.randn_like(firsts[name]) for name in tangents.split()}
    total = sum((firsts[name] * v[name]).sum() for name in v)
    calls = record_passes(monkeypatch)
    for _ in range(2):
        seconds = grad(total, (x, module.params, dy), retain_graph=True)
        assert_close(seconds, expected("double_backward", x, module.params, dy, **v))
    assert calls == [f"double_backward(dy {tangents}) -> dx dparams ddy"] * 2


@pytest.mark.parametrize("leaves", [True, False])
def test_a_backward_call_computes_only_what_it_was_asked_for(device, monkeypatch, leaves):
    module, x = make_module(device), points(device, 9, grad=True)
    x, params = (x, module.params) if leaves else (x * 1, module.params * 1)
    total = as_function(module)(x, params).sum()
    calls = record_passes(monkeypatch)
    (dx,) = grad(total, x, create_graph=True)
    grad(total, params, retain_graph=True)
    total.backward(inputs=[module.params], retain_graph=True)
    total.backward(retain_graph=True)
    grad(dx.square().sum(), x, retain_graph=True)
    grad(dx.square().sum(), params)
    assert calls == [
        "backward(dy) -> dx",
        "backward(dy) -> dparams",
        "backward(dy) -> dparams",
        "backward(dy) -> dx dparams",
        "double_backward(dy ddx) -> dx",
        "double_backward(dy ddx) -> dparams",
    ]


def test_frozen_parameters(device, monkeypatch):
    module, x = make_module(device).requires_grad_(False), points(device, 9, grad=True)
    calls = record_passes(monkeypatch)
    dx = input_gradient(module, x)
    dx.square().sum().backward()
    ones = torch.ones(9, 2)
    assert_close(x.grad, expected("double_backward", x, module.params, ones, ddx=2 * dx)[0])
    assert module.params.grad is None and not any("dparams" in call for call in calls)
    assert not module(x.detach()).requires_grad


def test_features_are_saved_only_of_many_rows_and_for_a_backward(device, monkeypatch):
    module, x = make_module(device), points(device, 2**15 + 1)
    dy = torch.randn(len(x), 2, device=device)
    calls = record_passes(monkeypatch)
    (dparams,) = grad(module(x), module.params, dy)
    saved = " saved" if device == "cuda" else ""
    assert calls == [f"forward() -> y{saved}", f"backward(dy{saved}) -> dparams"]
    assert_close(dparams, expected("backward", x, module.params, dy)[1])

    calls.clear()
    with torch.no_grad():
        module(x)
    module(x[:100])
    module(x[:100].requires_grad_())
    assert calls == ["forward() -> y"] * 3

    calls.clear()
    gradients = grad(module(x.requires_grad_()), (x, module.params), dy)
    assert calls == [f"forward() -> y{saved}", f"backward(dy{saved}) -> dx dparams"]
    assert_close(gradients, expected("backward", x, module.params, dy))


def test_an_encoding_in_front_of_a_network_equals_the_fused_module(device):
    fused, x = make_module(device), points(device, 70, grad=True)
    # A lone network pads its inputs with ones, where a grid pads with zeros.
    network = tcnn.Network(16, 2, MLP, device=device, precision="float32")
    encoding = tcnn.Encoding(3, GRID, dtype=torch.float32, device=device)
    apart = torch.nn.Sequential(encoding, torch.nn.ConstantPad1d((0, 10), 0.0), network)
    parts = network.params, encoding.params
    torch.nn.utils.vector_to_parameters(fused.params.detach().clone(), parts)
    for module in (fused, apart):
        (input_gradient(module, x).norm(dim=1) - 1).square().mean().backward()
    assert_close(torch.cat([part.grad for part in parts]), fused.params.grad, 1e-4)


def test_a_third_derivative_can_be_dropped(device):
    module, x = make_module(device, third_order="detach"), points(device, 9, grad=True)
    dx = input_gradient(module, x)
    (second,) = grad(dx.square().sum(), x, create_graph=True)
    (dparams,) = grad((dx * second).sum(), module.params)
    wanted = expected("double_backward", x, module.params, torch.ones(9, 2), ddx=second)
    assert_close(dparams, wanted[1])


def test_three_backward_calls_that_stay_within_second_order(device):
    module, x, v = make_module(device), points(device, 9), points(device, 9)
    params, ones = module.params, torch.ones(9, 2)
    _, product = functional.hvp(lambda x: module(x).sum(), x, v)
    assert_close(product, expected("double_backward", x, params, ones, ddx=v)[0])

    v.requires_grad_()
    _, slope = functional.jvp(module, x, v, create_graph=True)
    dv, dparams = grad(slope.sum(), (v, params))
    assert_close(dv, expected("backward", x, params, ones)[0])
    assert_close(dparams, expected("double_backward", x, params, ones, ddx=v)[1])


def test_dual_tensors_keep_their_tangent_without_grad_mode(device):
    module, x, v = make_module(device), points(device, 9), points(device, 9)
    with torch.no_grad(), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(module(forward_ad.make_dual(x, v))).tangent
    wanted = expected("double_backward", x, module.params, torch.ones(9, 2), ddx=v)
    assert_close(tangent, wanted[2])


def test_a_gradient_of_zeros_that_has_no_memory(device):
    module, x = make_module(device), points(device, 9, grad=True)
    dx, dparams = grad(module(x).sgn().sum(), (x, module.params))
    assert not dx.any() and not dparams.any()


def test_a_hypernetwork_gets_its_gradient(device):
    module, x = make_module(device), points(device, 9)
    logits = torch.randn_like(module.params, requires_grad=True)
    params = logits.tanh()
    as_function(module)(x, params).sum().backward()
    dparams = expected("backward", x, params, torch.ones(9, 2))[1]
    assert_close(logits.grad, dparams * (1 - params.square()).detach().cpu().numpy())
    assert module.params.grad is None


def test_backward_uses_the_active_levels_of_its_forward(device):
    module, x = make_module(device), points(device, 9, grad=True)
    params, ones = module.params, torch.ones(9, 2)
    module.active_levels = 2
    y = module(x)
    module.active_levels = None
    firsts = grad(y.sum(), (x, params), create_graph=True)
    assert_close(y, expected("forward", x, params, active_levels=2))
    assert_close(firsts, expected("backward", x, params, ones, active_levels=2))
    wanted = expected("double_backward", x, params, ones, ddx=torch.ones(9, 3), active_levels=2)
    assert_close(grad(firsts[0].sum(), params), wanted[1:2])
    assert_close(module(x), expected("forward", x, params))


def test_a_change_between_forward_and_backward_is_refused(device):
    module, x = make_module(device), points(device, 9)
    total = module(x).sum()
    module.named_views()["grid0.level0"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
    total = module(x).sum()
    module.params.data = module.params.data[:5]
    with pytest.raises(ValueError, match=r"params has shape \(5,\)"):
        total.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    module, x = make_module(device), points(device, 9, grad=True)
    checkpoint(module, x, use_reentrant=reentrant).sum().backward()
    wanted = expected("backward", x, module.params, torch.ones(9, 2))
    assert_close((x.grad, module.params.grad), wanted)


def test_stochastic_gradients_are_fresh_and_follow_torchs_seed(device):
    module = tcnn.Encoding(3, GRID | {"stochastic_interpolation": True}, device=device)
    x = points(device, 70)

    def draw():
        return grad(module(x).sum(), module.params)[0].cpu().numpy()

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert np.array_equal(draw(), first) and not np.array_equal(first, second)
