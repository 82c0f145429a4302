"""Losses on second derivatives by the input."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import functional, grad
from torch.fx.experimental.proxy_tensor import make_fx

import ngpnet.torch as tcnn
from tests.reference.objective import laplacian_term
from tests.torch.subjects import (
    REFERENCE,
    as_function,
    assert_close,
    expected,
    make_module,
    points,
    record_passes,
    to_numpy,
)


def slopes(values, x):
    return grad(values.sum(), x, create_graph=True)[0]


def divergence(vectors, x):
    return sum(slopes(vectors[:, d], x)[:, d] for d in range(3))


def laplacian_by_autograd(function, x):
    return divergence(slopes(function(x), x), x)


def test_the_gradients_of_a_hessian_product(device, monkeypatch):
    module, x = make_module(device), points(device, 70, grad=True)
    dy, u, v = torch.randn(70, 2, device=device), torch.randn_like(x), torch.randn_like(x)
    (first,) = grad(module(x), x, dy.requires_grad_(), create_graph=True)
    (second,) = grad(first, x, u.requires_grad_(), create_graph=True)
    calls = record_passes(monkeypatch)
    *thirds, of_u = grad(second, (x, module.params, dy, u), v, retain_graph=True)
    assert_close(thirds, expected("triple_backward", x, module.params, dy, u, v))
    assert_close(of_u, expected("double_backward", x, module.params, dy, ddx=v)[0])
    grad(second, module.params, v)
    assert calls == [
        "triple_backward(dy u v) -> dx dparams ddy",
        "double_backward(dy ddx) -> dx",
        "triple_backward(dy u v) -> dparams",
    ]


@pytest.mark.parametrize(
    "hessian",
    [func.hessian, lambda f: func.jacrev(func.jacrev(f)), lambda f: func.jacrev(func.jacfwd(f))],
    ids=["forward over reverse", "reverse over reverse", "reverse over forward"],
)
def test_a_laplacian_loss_by_torch_func(device, hessian):
    module, x, target = make_module(device), points(device, 9), torch.randn(9, 2, device=device)

    def loss(params):
        second = func.vmap(hessian(lambda row: as_function(module)(row, params)))(x)
        return (second.diagonal(dim1=2, dim2=3).sum(2) - target).square().mean()

    _, wanted = laplacian_term(REFERENCE, *map(to_numpy, (module.params, x, target)), 1)
    assert_close(func.grad(loss)(module.params.detach()), wanted)
    loss(module.params).backward()
    assert_close(module.params.grad, wanted)


def test_the_third_derivatives_by_the_input(device):
    module, row = make_module(device), points(device, 1)
    axes, dy = torch.eye(3)[:, None], torch.ones(1, 2)
    wanted = np.array(
        [
            [expected("triple_backward", row, module.params, dy, u, v)[0][0] for v in axes]
            for u in axes
        ]
    )

    def value(x):
        return module(x).sum()

    def hessian(x):
        return functional.hessian(value, x, create_graph=True, vectorize=True)

    assert_close(func.jacrev(func.hessian(value))(row[0]), wanted)
    assert_close(functional.jacobian(hessian, row[0], vectorize=True), wanted)


def test_a_loss_on_values_normals_and_curvature_is_the_sum_of_its_terms(device):
    """The first two share a pass, which the third must leave alone."""
    module, x = make_module(device), points(device, 70, grad=True)
    y = module(x)
    normals = slopes(y, x)
    terms = y.square().sum(), normals.square().sum() / 10, divergence(normals, x).sum() / 100
    apart = [grad(term, (x, module.params), retain_graph=True) for term in terms]
    assert_close(grad(sum(terms), (x, module.params)), list(map(sum, zip(*apart, strict=True))))


def test_a_fused_mlp_between_other_operations_trains_like_the_original(device):
    layers = torch.nn.Linear(3, 16), torch.nn.Softplus(beta=3), torch.nn.Linear(16, 2)
    plain, x = torch.nn.Sequential(*layers).to(device), points(device, 70, grad=True)

    def gradients(mlp, x):
        def function(x):
            return torch.mul(*mlp(torch.sin(3 * x)).tanh().T)  # `prod`'s backward would divide

        loss = (laplacian_by_autograd(function, x) + function(x)).square().mean()
        return grad(loss, (x, *mlp.parameters()))

    exact = gradients(deepcopy(plain).double(), x.double())
    assert_close(gradients(tcnn.fuse(plain, 3, precision="float32"), x), exact)


def test_a_tracer_records_the_pass(device):
    module = make_module(device)

    def gradient(x, params):
        laplacian = laplacian_by_autograd(lambda x: as_function(module)(x, params), x)
        return grad(laplacian.square().sum(), params)[0]

    traced = make_fx(gradient)(points(device, 9, grad=True), module.params)
    x = points(device, 9, grad=True)
    assert_close(traced(x.detach(), module.params.detach()), gradient(x, module.params))


@pytest.mark.parametrize("order", ["params x", "x params", "params params"])
def test_a_second_derivative_by_the_parameters_has_no_third(device, order):
    module, x = make_module(device), points(device, 9, grad=True)
    result = module(x)
    for name in order.split():
        (result,) = grad(result.sum(), x if name == "x" else module.params, create_graph=True)
    with pytest.raises(RuntimeError, match='third_order="detach"'):
        result.square().sum().backward()


def test_a_fourth_derivative_raises_only_when_it_is_backpropagated(device):
    module, x = make_module(device), points(device, 9, grad=True)
    (third,) = grad(laplacian_by_autograd(module, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no fourth derivative"):
        third.square().sum().backward()
