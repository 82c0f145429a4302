"""`torch.func`, against the reference or against a loop of ordinary calls."""

import pytest
import torch
from torch import func

from tests.torch.subjects import (
    as_function,
    assert_close,
    expected,
    make_module,
    points,
    record_passes,
)

ONES = torch.ones(5, 2)


@pytest.fixture
def subject(device):
    module = make_module(device)
    return as_function(module), points(device, 5), module.params.detach()


def test_grad_and_grad_of_grad(subject, monkeypatch):
    f, x, params = subject
    gradient = func.grad(lambda x, params: f(x, params).sum(), argnums=(0, 1))
    dx, dparams = gradient(x, params)
    assert_close((dx, dparams), expected("backward", x, params, ONES))

    def eikonal(params):
        return func.grad(lambda x: f(x, params).sum())(x).square().sum()

    calls = record_passes(monkeypatch)
    wanted = expected("double_backward", x, params, ONES, ddx=2 * dx)
    assert_close(func.grad(eikonal)(params), wanted[1])
    assert calls[1:] == ["backward(dy) -> dx", "double_backward(dy ddx) -> dparams"]


@pytest.mark.parametrize("grad_mode", [True, False])
def test_a_vjp_outlives_its_transform(subject, grad_mode):
    f, x, params = subject
    y, pull_back = func.vjp(f, x, params)
    with torch.set_grad_enabled(grad_mode):
        assert_close(pull_back(y), expected("backward", x, params, y))


def test_jvp_and_its_gradient(subject):
    f, x, params = subject
    ddx, ddparams = torch.randn_like(x), torch.randn_like(params)

    def slope(x, params):
        return func.jvp(f, (x, params), (ddx, ddparams))[1]

    wanted = expected("double_backward", x, params, ONES, ddx=ddx, ddparams=ddparams)
    assert_close(slope(x, params), wanted[2])
    assert_close(func.grad(lambda *z: slope(*z).sum(), argnums=(0, 1))(x, params), wanted[:2])


def test_vmap_over_inputs_is_one_call(subject, device, monkeypatch):
    f, _, params = subject
    x = points(device, 5, 4)
    calls = record_passes(monkeypatch)
    y = func.vmap(f, in_dims=(1, None), out_dims=1)(x, params)
    nested = func.vmap(func.vmap(f, in_dims=(0, None)), in_dims=(0, None))(x, params)
    assert len(calls) == 2
    assert_close((y, nested), (f(x, params),) * 2)


def test_vmap_over_an_ensemble_and_ordinary_backward_through_it(subject, monkeypatch):
    f, x, params = subject
    calls = record_passes(monkeypatch)
    ensemble = torch.stack([params, params / 2], dim=1).requires_grad_()
    y = func.vmap(f, in_dims=(None, 1))(x, ensemble)
    y.sum().backward()
    assert len(calls) == 2
    for i, member in enumerate(ensemble.T):
        assert_close(y[i], expected("forward", x, member))
        assert_close(ensemble.grad[:, i], expected("backward", x, member, ONES)[1])


def test_per_sample_gradients(subject, monkeypatch):
    f, x, params = subject
    calls = record_passes(monkeypatch)
    gradients = func.vmap(func.grad(lambda p, row: f(row, p).sum()), (None, 0))(params, x)
    assert len(calls) == 2
    for row, gradient in zip(x, gradients, strict=True):
        assert_close(gradient, expected("backward", row[None], params, ONES[:1])[1])


@pytest.mark.parametrize("inner", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("outer", [(0, None), (None, 0)])
def test_nested_vmaps_of_an_eikonal_gradient(subject, device, inner, outer, monkeypatch):
    f, x, params = subject

    def eikonal(x, params):
        return func.grad(lambda x: f(x, params).sum())(x).square().sum()

    def batched(tensor, dim, size):
        return tensor if dim is None else torch.stack([tensor * 0.9**i for i in range(size)])

    def looped(function, dims, size):
        def mapped(*tensors):
            pairs = list(zip(tensors, dims, strict=True))
            items = ([t if dim is None else t[i] for t, dim in pairs] for i in range(size))
            return torch.stack([function(*item) for item in items])

        return mapped

    z = [batched(batched(t, i, 2), o, 3) for t, i, o in zip((x, params), inner, outer, strict=True)]
    gradient = func.grad(eikonal, argnums=1)
    wanted = looped(looped(gradient, inner, 2), outer, 3)(*z)
    calls = record_passes(monkeypatch)
    assert_close(func.vmap(func.vmap(gradient, inner), outer)(*z), wanted)
    assert len(calls) == 3


@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_jacobians(subject, jacobian):
    f, x, params = subject
    wanted = torch.autograd.functional.jacobian(f, (x, params))
    assert_close(jacobian(f, argnums=(0, 1))(x, params), wanted)


@pytest.mark.parametrize("modes", ["rev rev", "fwd rev", "rev fwd"])
def test_hessians_of_a_nonlinear_loss(subject, modes):
    f, x, params = subject
    outer, inner = (getattr(func, f"jac{mode}") for mode in modes.split())

    def loss(row):
        return f(row, params).square().sum()

    wanted = torch.stack([torch.autograd.functional.hessian(loss, row) for row in x])
    assert_close(func.vmap(outer(inner(loss)))(x), wanted)


def test_derivatives_that_do_not_exist_raise(subject):
    f, x, params = subject

    def value(row):
        return f(row, params).sum()

    def total(params, row):
        return f(row, params).sum()

    with pytest.raises(RuntimeError, match=r"torch\.func\.hessian"):
        func.jacfwd(func.jacfwd(value))(x[0])
    with pytest.raises(RuntimeError, match="forward mode cannot"):
        func.jacfwd(func.hessian(value))(x[0])
    with pytest.raises(RuntimeError, match="third_order"):
        func.jacrev(func.jacfwd(lambda row: func.grad(total)(params, row).sum()))(x[0])


def test_nested_jvps_of_a_pull_back_lose_no_term(subject):
    f, x, params = subject
    y, pull_back = func.vjp(lambda x: f(x, params), x)

    def slope(dy):
        return func.jvp(lambda dy: pull_back(dy.square())[0], (dy,), (y,))[1]

    assert_close(func.jvp(slope, (y,), (y,))[1], expected("backward", x, params, 2 * y * y)[0])


def test_vmap_over_the_backward_of_an_ordinary_forward(subject, device):
    f, x, params = subject
    y, dy = f(x.requires_grad_(), params), torch.randn(3, 5, 2, device=device)
    dx = func.vmap(lambda dy: torch.autograd.grad(y, x, dy)[0])(dy)
    assert_close(tuple(dx), [expected("backward", x, params, each)[0] for each in dy])


def test_linearize_records_the_passes(subject):
    f, x, params = subject
    _, slope = func.linearize(lambda x: f(x, params), x)
    v = torch.randn_like(x)
    assert_close(slope(v), expected("double_backward", x, params, ONES, ddx=v)[2])


def test_vmap_over_no_items(subject):
    f, x, params = subject
    assert func.vmap(f, (0, None))(x[:0], params).shape == (0, 2)
    assert func.vmap(f, (None, 0))(x, params[None][:0]).shape == (0, 5, 2)
    assert func.jacrev(f, argnums=1)(x[:0], params).shape == (0, 2, len(params))
