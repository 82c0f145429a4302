"""The MLPs that are timed, each as our module and as its rivals'."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch

PRECISIONS = ("float16", "float32")
_SHARPNESS = 100


class _Sine(torch.nn.Module):
    def forward(self, z: torch.Tensor) -> torch.Tensor:
        return z.sin()


_PLAIN_ACTIVATIONS: dict[str, Callable[[], torch.nn.Module]] = {
    "Softplus": partial(torch.nn.Softplus, _SHARPNESS),
    "Sine": _Sine,
    "ReLU": torch.nn.ReLU,
}


@dataclass(frozen=True)
class Mlp:
    """With ReLU it is a colour head, which has no biases, and a Sigmoid at the end."""

    n_inputs: int
    width: int
    depth: int
    n_outputs: int
    batch: int
    activation: str = "Softplus"
    precision: str = "float16"

    @property
    def name(self) -> str:
        return f"{self.n_inputs}-{self.width}x{self.depth}-{self.n_outputs}"

    @property
    def is_head(self) -> bool:
        return self.activation == "ReLU"

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("inference", "backward") if self.is_head else ("inference", "backward", "eikonal")

    def fused(self, library: Any, **options: Any) -> Any:
        """`library` is `ngpnet.torch`, or for a colour head `tinycudann`."""
        config = {"otype": "FullyFusedMLP", "n_neurons": self.width, "n_hidden_layers": self.depth}
        config["activation"] = self.activation
        if self.is_head:
            config |= {"output_activation": "Sigmoid"}
        else:
            config |= {"softplus_sharpness": _SHARPNESS, "bias": True}
        return library.Network(self.n_inputs, self.n_outputs, config, **options)

    def plain(self, device: str) -> torch.nn.Sequential:
        layers: list[torch.nn.Module] = []
        for sizes in pairwise([self.n_inputs, *[self.width] * self.depth, self.n_outputs]):
            layers.append(torch.nn.Linear(*sizes, bias=not self.is_head, device=device))
            layers.append(_PLAIN_ACTIVATIONS[self.activation]())
        layers[-1] = torch.nn.Sigmoid() if self.is_head else torch.nn.Identity()
        return torch.nn.Sequential(*layers)


KNOWN = (
    Mlp(35, 64, 1, 13, 2**18),
    Mlp(131, 256, 1, 257, 2**18),
    Mlp(39, 256, 8, 257, 2**16),
    Mlp(3, 256, 4, 1, 2**16, "Sine"),
    Mlp(63, 64, 2, 3, 2**20, "ReLU"),
    Mlp(159, 128, 2, 3, 2**20, "ReLU"),
)


def sampled(index: int) -> Mlp:
    """The same in every run. Each size is log-uniform, and half the widths are powers of two."""
    draw = random.Random(index)

    def size(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    width = size(16, 512) if index % 2 else 2 ** draw.randint(4, 9)
    return Mlp(size(3, 300), width, size(1, 8), size(1, 257), 2 ** draw.randint(16, 18))
