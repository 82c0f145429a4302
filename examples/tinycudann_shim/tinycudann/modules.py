"""The package's names, and those that tiny-cuda-nn offers only from this module."""

from typing import Any

import torch
from torch import Tensor

from ngpnet.torch import Encoding, Module, Network, NetworkWithInputEncoding, native
from ngpnet.torch.native import free_temporary_memory, rtc_set_cache_dir, supports_jit_fusion

_C = native

__all__ = [
    "Encoding",
    "Module",
    "Network",
    "NetworkWithInputEncoding",
    "free_temporary_memory",
    "rtc_set_cache_dir",
    "supports_jit_fusion",
]


def _torch_precision(precision: native.Precision) -> torch.dtype:
    return torch.float32 if native.Precision(precision) is native.Precision.Fp32 else torch.float16


class _module_function:
    """Is called like an autograd function. Gradients scale themselves, without `loss_scale`."""

    @staticmethod
    def apply(module: native.Module, x: Tensor, params: Tensor, loss_scale: float, /) -> Tensor:
        return module.differentiable_fwd(x, params)


class _module_function_backward:
    """The gradients of `x` and `params`. One that is not required is a zero without axes."""

    @staticmethod
    def apply(ctx: Any, dy: Tensor, x: Tensor, params: Tensor, y: Tensor, /) -> tuple[Tensor, ...]:
        dx, dparams = ctx.native_tcnn_module.differentiable_bwd(x, params, dy)
        return (
            x.new_zeros(()) if dx is None else dx,
            params.new_zeros(()) if dparams is None else dparams,
        )
