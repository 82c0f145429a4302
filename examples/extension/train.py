"""Tomography with a PyTorch C++/CUDA extension that calls ngpnet through its C table.

It learns a density in a ball from the density's means along rays. The extension makes the sample
positions in its own kernel, and the weights are an ordinary torch parameter. It trains twice: with
PyTorch's Adam, and with ngpnet's in a C++ loop. Needs nvcc and ninja.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import cpp_extension

import ngpnet
import ngpnet.torch

ENCODING = {"otype": "HashGrid", "n_levels": 4, "base_resolution": 8, "per_level_scale": 1.5}
NETWORK = {"otype": "FullyFusedMLP", "activation": "ReLU", "n_neurons": 32, "n_hidden_layers": 1}
N_RAYS, PER_RAY, STEPS_AT_ONCE = 4096, 32, 50


def build_extension() -> None:
    """Registers `torch.ops.ray_means`. Nothing of ngpnet's is linked."""
    sources = [str(Path(__file__).with_name(name)) for name in ("operators.cpp", "rays.cu")]
    cpp_extension.load(
        "ray_means", sources, extra_include_paths=[ngpnet.get_include()], is_python_module=False
    )


class RayMeans(torch.autograd.Function):
    """The field's mean along each ray, counting 0 outside the ball."""

    @staticmethod
    def forward(ctx: Any, params: Tensor, field: ngpnet.Field, starts: Tensor, ends: Tensor) -> Any:
        if starts.requires_grad or ends.requires_grad:
            raise ValueError("RayMeans has no gradient by the rays")
        means, *samples = torch.ops.ray_means.forward(field.c_api, PER_RAY, params, starts, ends)
        ctx.field = field  # which keeps its table alive
        ctx.save_for_backward(params, *samples)
        return means

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dmeans: Tensor) -> Any:
        arguments = (ctx.field.c_api, PER_RAY, *ctx.saved_tensors, dmeans.contiguous())
        return torch.ops.ray_means.backward(*arguments), None, None, None


def means_in_torch(density: Callable[[Tensor], Tensor], starts: Tensor, ends: Tensor) -> Tensor:
    """What `RayMeans` computes, for any function of positions."""
    along = (torch.arange(PER_RAY, device=starts.device)[:, None] + 0.5) / PER_RAY
    x = starts[:, None] + along * (ends - starts)[:, None]
    inside = (x - 0.5).square().sum(-1) < 0.25
    return (density(x).squeeze(-1) * inside).mean(1)


def true_density(x: Tensor) -> Tensor:
    return (10 * x).sin().prod(-1, keepdim=True) + 1


def random_rays(device: torch.device) -> tuple[Tensor, Tensor]:
    """Their ends lie on a lattice, so every sample is exact, however its formula is compiled."""
    starts, ends = torch.randint(0, 33, (2, N_RAYS, 3), device=device) / 32
    return starts, ends


def difference_from_adapter(module: ngpnet.torch.Module) -> float:
    """Between the extension's gradient and the module's own, relative to the latter."""
    rays = random_rays(module.params.device)
    both = RayMeans.apply(module.params, module.field, *rays), means_in_torch(module, *rays)
    ours, theirs = (torch.autograd.grad(means.square().mean(), module.params)[0] for means in both)
    return float((ours - theirs).norm() / theirs.norm())


def train_in_python(module: ngpnet.torch.Module, steps: int) -> None:
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-2, betas=(0.9, 0.99), eps=1e-15)
    for step in range(1, steps + 1):
        rays = random_rays(module.params.device)
        means = RayMeans.apply(module.params, module.field, *rays)
        loss = (means - means_in_torch(true_density, *rays)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % STEPS_AT_ONCE == 0:
            print(f"step {step:>5}  loss {loss.item():.3e}", flush=True)


def train_in_cpp(module: ngpnet.torch.Module, steps: int) -> None:
    """Python only measures the rays, for many steps at once."""
    adam = {"otype": "Adam", "learning_rate": 1e-2, "beta2": 0.99, "epsilon": 1e-15}
    optimizer, params = ngpnet.Optimizer(module.field, adam), module.params.detach()
    tables = module.field.c_api, optimizer.c_api
    for done in range(0, steps, STEPS_AT_ONCE):
        batches = [random_rays(params.device) for _ in range(min(STEPS_AT_ONCE, steps - done))]
        starts, ends = map(torch.stack, zip(*batches, strict=True))
        targets = torch.stack([means_in_torch(true_density, *rays) for rays in batches])
        losses = torch.ops.ray_means.train(*tables, PER_RAY, params, starts, ends, targets)
        print(f"step {done + len(batches):>5}  loss {losses[-1].item():.3e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    steps = parser.parse_args().steps
    if not torch.cuda.is_available():
        parser.error("this example needs a GPU, and a CUDA build of PyTorch")

    build_extension()
    torch.manual_seed(0)
    for title, train in [("In Python:", train_in_python), ("In C++:", train_in_cpp)]:
        module = ngpnet.torch.NetworkWithInputEncoding(
            3, 1, ENCODING, NETWORK, output_dtype="float32"
        )
        module.field.prepare([ngpnet.Pass("forward"), ngpnet.Pass("backward", dparams=True)])
        print(title)
        train(module, steps)
    print(f"The gradient differs from the adapter's by {difference_from_adapter(module):.1e}")


if __name__ == "__main__":
    main()
