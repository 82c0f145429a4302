"""A loss on a call's values and on their gradient takes one pass, and gives what two would."""

import pytest
import torch
from torch.autograd import grad

import ngpnet.torch
from tests.torch.subjects import assert_close, expected, make_module, points, record_passes
from tests.torch.test_sums import DropsGradient


class Losses:
    """One on the values and one on their gradient by `x`, with each one's `dx` and `dparams`."""

    def __init__(self, device, *, learns_dy=False, drops="", module=None):
        self.module, self.x = module or make_module(device), points(device, 33, grad=True)
        self.inputs = self.x, self.module.params
        dy, weights = torch.randn(2, 33, 2, device=device)
        self.dy, ddx = dy.clone().requires_grad_(learns_dy), torch.randn_like(self.x)
        y = self.module(self.x)
        (dx,) = grad(y, self.x, self.dy, create_graph=True)
        self.on_values = ((DropsGradient.apply(y) if drops == "values" else y) * weights).sum()
        self.on_gradient = ((DropsGradient.apply(dx) if drops == "gradient" else dx) * ddx).sum()
        self.of_values = expected("backward", *self.inputs, weights)
        *self.of_gradient, self.ddy = expected("double_backward", *self.inputs, dy, ddx=ddx)
        self.of_both = [a + b for a, b in zip(self.of_values, self.of_gradient, strict=True)]

    def total(self):
        return self.on_values + self.on_gradient


def test_one_pass_serves_both_losses_each_time(device, monkeypatch):
    losses, passes = Losses(device), record_passes(monkeypatch)
    for _ in range(2):
        assert_close(grad(losses.total(), losses.inputs, retain_graph=True), losses.of_both)
    assert passes == ["double_backward(dy ddx dy_tangent) -> dx dparams"] * 2


def test_both_losses_reach_the_input_when_it_alone_is_asked_for(device):
    losses = Losses(device)
    assert_close(grad(losses.total(), losses.x), losses.of_both[:1])


def test_the_losses_may_go_back_separately(device):
    losses = Losses(device)
    assert_close(grad(losses.on_gradient, losses.inputs), losses.of_gradient)
    assert_close(grad(losses.on_values, losses.inputs), losses.of_values)


def test_a_gradient_by_dy_does_not_wait(device):
    losses = Losses(device, learns_dy=True)
    assert_close(grad(losses.total(), (*losses.inputs, losses.dy)), [*losses.of_both, losses.ddy])


@pytest.mark.parametrize("drops", ["values", "gradient"])
def test_a_node_without_a_cotangent_still_does_its_partners_work(device, drops):
    losses = Losses(device, drops=drops)
    remaining = losses.of_gradient if drops == "values" else losses.of_values
    assert_close(grad(losses.total(), losses.inputs), remaining)


def test_batched_cotangents_and_recorded_gradients_take_their_own_passes(device):
    losses = Losses(device)
    factors = torch.tensor([1.0, -2.0], device=device)
    batched = grad(losses.total(), losses.inputs, factors, True, is_grads_batched=True)
    assert_close([each[1] for each in batched], [-2 * each for each in losses.of_both])
    assert_close(grad(losses.total(), losses.inputs, create_graph=True), losses.of_both)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 2e-3), ("float32", 1e-5)])
@pytest.mark.parametrize("shape", [(35, 64, 13), (131, 256, 257)], ids=str)
def test_wide_and_narrow_networks_agree_with_two_passes(device, shape, precision, tolerance):
    n_inputs, width, n_outputs = shape
    network = {
        "otype": "FullyFusedMLP",
        "n_neurons": width,
        "n_hidden_layers": 1,
        "activation": "Softplus",
        "bias": True,
    }
    options = {"device": device, "precision": precision, "output_dtype": torch.float32}
    module = ngpnet.torch.Network(n_inputs, n_outputs, network, **options)
    x = torch.rand(25013, n_inputs, device=device, requires_grad=True)
    y = module(x)
    (normals,) = grad(y[:, 0].sum(), x, create_graph=True)
    losses, inputs = [y.square().mean(), normals.square().mean()], (x, module.params)
    first, second = (grad(loss, inputs, retain_graph=True) for loss in losses)
    assert_close(grad(sum(losses), inputs), [*map(torch.add, first, second)], tolerance)
