"""Times a loss on the Laplacian, by `Trainer.step` and by autograd, beside its rivals."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ngpnet
import ngpnet.torch
from benchmarks.cases import Eikonal, expect_close
from benchmarks.failures import noting_failure
from benchmarks.options import add_common_options, positive
from benchmarks.report import Row, Table, conclude
from benchmarks.timing import Clock, EventClock, HostClock, clock_for, time_call
from benchmarks.workloads import ADAM, N_BATCHES, Workload, read_workloads

RIVALS = ["torch.nn", "eikonal"]
_WIDTHS = (3, 64, 64, 64, 1)
_LAYERS = [{"n_neurons": width, "activation": "Tanh"} for width in _WIDTHS[1:-1]]
_NETWORK = {"otype": "Graph", "layers": [*_LAYERS, {"n_neurons": _WIDTHS[-1]}], "bias": True}
TANH = Workload("3-64x3-1", 3, 1, {"otype": "Identity"}, _NETWORK, 2**18, "uniform")
SURFACE = read_workloads()["surface"]
_TOLERANCE = 1e-2  # of the 2-norm, in float16


class TrainerStep:
    """`Trainer.step` on pointers with Adam, held to the CPU's loss and gradient."""

    def __init__(self, workload: Workload, device: str) -> None:
        self.n = workload.batch
        batches = [(workload.x(i), workload.target(i)) for i in range(N_BATCHES)]
        self.batches = [[ngpnet.DeviceArray.from_numpy(a, device) for a in b] for b in batches]
        self.trainer, twin = (
            ngpnet.Trainer(
                ngpnet.Model(*workload.field_arguments, device=each),
                None,
                {"otype": "Adam", **ADAM},
            )
            for each in (device, "cpu")
        )
        x, target = batches[0]
        losses = [each.gradient(x, target_laplacian=target) for each in (self.trainer, twin)]
        expect_close("the loss", float(losses[0]), float(losses[1]), _TOLERANCE)
        expect_close("the gradient", self.trainer.dparams.numpy(), twin.dparams.numpy(), _TOLERANCE)

    def __call__(self, index: int) -> None:
        x, target = self.batches[index]
        self.trainer.step(x.ptr, target_laplacian=target.ptr, n=self.n)


def plain_mlp(device: str) -> nn.Module:
    torch.manual_seed(0)
    layers = [each for sizes in pairwise(_WIDTHS) for each in (nn.Linear(*sizes), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).to(device)


def by_autograd(module: nn.Module, n: int, device: str, autocast: bool) -> Callable[[int], Any]:
    """The loss's gradient by the module's parameters, with no optimizer."""
    workload = replace(TANH, batch=n)
    batches = [(workload.x(i), workload.target(i)[:, 0]) for i in range(N_BATCHES)]
    tensors = [[torch.from_numpy(array).to(device) for array in batch] for batch in batches]

    def slopes(values: Tensor, x: Tensor) -> Tensor:
        return torch.autograd.grad(values.sum(), x, create_graph=True)[0]

    def call(index: int) -> Any:
        x, target = tensors[index]
        with torch.autocast("cuda", torch.float16, enabled=autocast and device != "cpu"):
            y = module(x.requires_grad_())
        gradient = slopes(y, x)
        laplacian = sum(slopes(gradient[:, d], x)[:, d] for d in range(x.shape[1]))
        loss = (laplacian - target).square().mean()
        return torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True)

    return call


def measure_step(row: Row, device: str) -> None:
    step = TrainerStep(replace(TANH, batch=row.batch), device)
    row.microseconds = time_call(clock_for(device), step)
    rival = by_autograd(plain_mlp(device), row.batch, device, autocast=True)
    row.peer["torch.nn"] = time_call(_torch_clock(device), rival)


def measure_autograd(row: Row, device: str) -> None:
    plain, clock = plain_mlp(device), _torch_clock(device)
    ours = by_autograd(ngpnet.torch.fuse(plain, _WIDTHS[0]), row.batch, device, autocast=False)
    exact = by_autograd(plain, row.batch, device, autocast=False)
    found, expected = (
        np.concatenate([each.cpu().numpy().ravel() for each in call(0)]) for call in (ours, exact)
    )
    expect_close("the gradient", found, expected, _TOLERANCE)
    row.microseconds = time_call(clock, ours)
    row.peer["torch.nn"] = time_call(clock, by_autograd(plain, row.batch, device, autocast=True))


def measure_surface(row: Row, device: str) -> None:
    workload, clock = replace(SURFACE, batch=row.batch), clock_for(device)
    row.microseconds = time_call(clock, TrainerStep(workload, device))
    eikonal = Eikonal(workload, device)
    eikonal.check()
    row.peer["eikonal"] = time_call(clock, eikonal.call)


def _torch_clock(device: str) -> Clock:
    if device == "cpu":
        return HostClock()
    torch.cuda.set_device(device)
    return EventClock(torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.curvature", description=__doc__)
    parser.add_argument("--batch", type=positive, default=TANH.batch, help="rows a call")
    add_common_options(parser)
    options = parser.parse_args(argv)
    cases = [
        (Row(TANH.name, "step", options.batch), measure_step),
        (Row(TANH.name, "autograd", options.batch), measure_autograd),
        (Row(SURFACE.name, "step", options.batch), measure_surface),
    ]

    table, card = Table(RIVALS), clock_for(options.device).card
    print(f"Microseconds a call on {card}, with PyTorch {torch.__version__}.")
    print(f"\n{table.header()}", flush=True)
    for row, measure in cases:
        with noting_failure(row.errors):
            measure(row, options.device)
        print(table.row(row), flush=True)
    return conclude([row for row, _ in cases], options.json)


if __name__ == "__main__":
    sys.exit(main())
