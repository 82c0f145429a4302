"""Our module of one shape, beside a `torch.nn` MLP with the same weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import ngpnet.torch
from benchmarks.cases import WrongResultError
from benchmarks.networks.shapes import Mlp
from benchmarks.networks.work import KINDS, Forward, Results
from benchmarks.peer import jit_modes

# Of the 2-norm. The rival that sets the standard has float32's roundings too.
_TOLERANCES = {"float16": 2e-2, "float32": 1e-3}
_BESIDE_KINKS = 0.1  # a pre-activation within rounding of a ReLU's kink may take either slope


@dataclass(frozen=True)
class Contender:
    module: torch.nn.Module
    forward: Forward
    dy: Tensor  # in the type of its output
    tf32: bool = False

    def __call__(self, kind: str, x: Tensor) -> Results:
        self.module.zero_grad()
        with _allowing_tf32(self.tf32):
            return KINDS[kind](self.forward, x, self.dy)


class Subject:
    """Making one compiles its kernels. It may run on any thread."""

    def __init__(self, shape: Mlp, kinds: list[str], device: str) -> None:
        self.shape, self.plain = shape, shape.plain(device)
        output_dtype = shape.precision if shape.is_head else "float32"
        self.module = shape.fused(
            ngpnet.torch, device=device, precision=shape.precision, output_dtype=output_dtype
        )
        params = self.module.params.detach().zero_()
        for _, ours, theirs in self._paired(params):
            ours.copy_(theirs.detach())
        if device != "cpu":
            x, dy = self.draw(256)
            # Autograd's one thread for a GPU would compile the shapes' backward passes in turn.
            with torch.autograd.set_multithreading_enabled(False):
                for kind in kinds:
                    KINDS[kind](self.module, x, dy.to(self.module.dtype))

    def draw(self, n: int) -> tuple[Tensor, Tensor]:
        """Inputs, and a gradient for the outputs."""
        device = self.module.params.device
        random = torch.Generator(device).manual_seed(0)
        x = torch.rand(n, self.shape.n_inputs, generator=random, device=device)
        return 2 * x - 1, torch.rand(n, self.shape.n_outputs, generator=random, device=device)

    def ours(self, dy: Tensor) -> Contender:
        return Contender(self.module, self.module, dy.to(self.module.dtype))

    def rivals(self, dy: Tensor, tcnn: Any) -> Iterator[tuple[str, Contender]]:
        """Those of the same precision. A name may come several times, once for each mode."""
        yield "torch.nn", Contender(self.plain, self.plain, dy, self.shape.precision == "float16")
        if self.shape.precision == "float32":
            return
        if dy.is_cuda:
            yield "autocast", Contender(self.plain, self._with_autocast, dy.half())
        for jit in jit_modes(tcnn) if tcnn and self.shape.is_head else ():
            module = self.shape.fused(tcnn)
            module.jit_fusion = jit
            yield "tinycudann", Contender(module, module, dy.half())

    def check(self, kind: str, x: Tensor, dy: Tensor) -> None:
        """Holds our results and gradients to those of `torch.nn` in full float32."""
        results = self.ours(dy)(kind, x)
        expected = Contender(self.plain, self.plain, dy)(kind, x)
        if kind != "inference":
            for name, ours, theirs in self._paired(self.module.params.grad):
                assert theirs.grad is not None
                name = f"the gradient of {name}"
                results[name], expected[name] = ours, theirs.grad
        for name, theirs in expected.items():
            has_kinks = self.shape.is_head and name != "y"
            tolerance = _BESIDE_KINKS if has_kinks else _TOLERANCES[self.shape.precision]
            if not (error := float((results[name] - theirs).norm() / theirs.norm())) <= tolerance:
                raise WrongResultError(f"{name} differs from PyTorch's by {error:.3g} of its norm")

    def _with_autocast(self, x: Tensor) -> Any:
        with torch.autocast("cuda", cache_enabled=False):  # a graph cannot hold the cache
            return self.plain(x)

    def _paired(self, params: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each matrix and bias within `params`, less its padding, and the plain MLP's."""
        blocks = {name: (offset, size) for name, offset, size in self.module.field.layout}
        for index, layer in enumerate(self.plain[::2]):
            for part, theirs in layer.named_parameters():
                offset, size = blocks[name := f"layer{index}.{part}"]
                padded = params[offset : offset + math.prod(size)].view(size)
                yield name, padded[tuple(map(slice, theirs.shape))], theirs


@contextmanager
def _allowing_tf32(allowed: bool) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
