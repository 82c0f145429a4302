"""What each kind of row does with an MLP, be it ours or a rival's."""

from collections.abc import Callable

import torch
from torch import Tensor

Forward = Callable[[Tensor], Tensor]
Results = dict[str, Tensor]  # the parameters' gradients are in their `grad`


def inference(forward: Forward, x: Tensor, dy: Tensor) -> Results:
    with torch.no_grad():
        return {"y": forward(x)}


def backward(forward: Forward, x: Tensor, dy: Tensor) -> Results:
    """Forward, then backward from `dy` to the parameters and the input."""
    x = x.detach().requires_grad_()
    y = forward(x)
    torch.autograd.backward(y, dy)
    assert x.grad is not None
    return {"y": y.detach(), "dx": x.grad}


def eikonal(forward: Forward, x: Tensor, dy: Tensor) -> Results:
    """The gradient of mean y^2 + mean (|n| - 1)^2, where n is output 0's by the first 3 inputs."""
    position = x[:, :3].detach().requires_grad_()
    y = forward(torch.cat([position, x[:, 3:]], 1)).float()
    (normals,) = torch.autograd.grad(y[:, 0].sum(), position, create_graph=True)
    torch.autograd.backward(y.square().mean() + (normals.norm(dim=1) - 1).square().mean())
    return {"y": y.detach(), "the normals": normals.detach()}


KINDS = {work.__name__: work for work in (inference, backward, eikonal)}
