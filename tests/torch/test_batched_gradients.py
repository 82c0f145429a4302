"""`vectorize=True` and `is_grads_batched=True`, against a loop of ordinary calls."""

import pytest
import torch
from torch.autograd import functional, grad

from tests.torch.subjects import as_function, assert_close, make_module, points, record_passes


@pytest.fixture
def subject(device):
    module = make_module(device)
    return as_function(module), points(device, 4), module.params.detach()


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_jacobian(subject, strategy):
    f, *inputs = subject
    ours = functional.jacobian(f, tuple(inputs), vectorize=True, strategy=strategy)
    assert_close(ours, functional.jacobian(f, tuple(inputs)))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_hessian(subject, strategy):
    f, x, params = subject

    def loss(x, gain):
        return f(x, params * gain).square().sum()

    inputs = x, torch.ones(1, device=x.device)
    ours = functional.hessian(loss, inputs, vectorize=True, outer_jacobian_strategy=strategy)
    for row, wanted in zip(ours, functional.hessian(loss, inputs), strict=True):
        assert_close(row, wanted)


def test_a_batch_of_input_gradients_is_one_call(subject, monkeypatch):
    f, x, params = subject
    y, dy = f(x.requires_grad_(), params), torch.randn(3, 4, 2, device=x.device)
    wanted = torch.stack([grad(y, x, each, retain_graph=True)[0] for each in dy])
    calls = record_passes(monkeypatch)
    assert_close(grad(y, x, dy, is_grads_batched=True)[0], wanted)
    assert calls == ["backward(dy) -> dx"]


def test_a_loss_on_a_vectorized_jacobian_loses_no_term(subject):
    f, x, params = subject
    inputs = x.requires_grad_(), params.requires_grad_()

    def gradients(vectorize):
        by_x = functional.jacobian(lambda x: f(x, params).sin(), x, True, vectorize=vectorize)
        return grad(by_x.square().sum(), inputs)

    assert_close(gradients(True), gradients(False))


def test_a_vectorized_jacobian_of_a_vectorized_jacobian(subject):
    f, x, params = subject

    def second(vectorize):
        def first(x):
            return functional.jacobian(lambda x: f(x, params), x, True, vectorize=vectorize)

        return functional.jacobian(first, x, vectorize=vectorize)

    assert_close(second(True), second(False))


def test_a_batch_within_a_batch(subject):
    f, x, params = subject
    y = f(x.requires_grad_(), params)

    def pulled_back(dy):
        return grad(y, x, torch.stack([dy, 2 * dy]), retain_graph=True, is_grads_batched=True)[0]

    dy = torch.randn(3, 4, 2, device=x.device)
    ours = torch._vmap_internals._vmap(pulled_back)(dy)
    assert_close(ours, torch.stack([pulled_back(each) for each in dy]))
