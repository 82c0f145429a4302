"""`hash_sample` and `feconv` on tensors: PyTorch's memory and autograd, our pointer calls."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ngpnet.config.limits import MAX_PARAMS
from ngpnet.operators import FeConv, HashSample
from ngpnet.operators.feconv import FILTER_SHAPES
from ngpnet.operators.handle import integers
from ngpnet.plan.feconv import CHANNELS, STENCIL_POINTS
from ngpnet.plan.request import Pass
from ngpnet.torch.batching import with_batch_axis
from ngpnet.torch.derivatives import evaluate
from ngpnet.torch.internals import (
    apply,
    is_recorded,
    is_transformed,
    stream_getter,
    wanted_gradients,
    with_short_calls,
)
from ngpnet.torch.tensors import TensorPasses, Tensors, dense

_hash_sample_for: Any = lru_cache(maxsize=256, typed=True)(HashSample)
_feconv_for = lru_cache(maxsize=256)(FeConv)


def hash_sample(
    x: Tensor,
    h: Tensor,
    offsets: Tensor | Sequence[int],
    beta: float = 2,
    base_res: int = 16,
    calc_grad: bool = True,
    mode: str = "fast_hash",
) -> Tensor:
    """Interpolates each item's table `h`, `[B, offsets[-1], C]`, at its points `x`, `[B, N, D]`.

    Returns `[B, N, L * C]` for the `L` levels that `offsets` bounds. The host reads `offsets`,
    which waits for the GPU if it is there. Without `calc_grad`, `x` gets no gradient.
    """
    if torch.compiler.is_dynamo_compiling():
        return _outside_graph(hash_sample, x, h, offsets, beta, base_res, calc_grad, mode)
    _refuse_recording("hash_sample")
    device = _device_of("x", x)
    if torch.is_autocast_enabled(device.type):
        x, h = (_widened(tensor) for tensor in (x, h))
    _check("x", x, device, torch.float32, ("B", "N", "D"))
    if x.shape[2] not in (2, 3):
        raise ValueError(f"x has shape {tuple(x.shape)}, but its points must have 2 or 3 axes")
    _check("h", h, device, torch.float32, (len(x), "rows", "C"))
    rows = integers("offsets", _readable(offsets), 0, MAX_PARAMS)
    growth = [each.item() if hasattr(each, "item") else each for each in (beta, base_res)]
    grid = _hash_sample_for(x.shape[2], h.shape[2], rows, *growth, mode, device=str(device))
    if h.shape[1] != rows[-1]:
        raise ValueError(f"h has {h.shape[1]} rows an item, but offsets ends at {rows[-1]}")
    return evaluate(x if calc_grad else x.detach(), h, _passes_of(grid, device))


@lru_cache(maxsize=256)
def _passes_of(grid: HashSample, device: torch.device) -> TensorPasses:
    table = grid.offsets[-1], grid.n_features
    return TensorPasses(grid, device, "h", table, has_gaps=grid.offsets[0] > 0)


def feconv(U: Tensor, H8types: Tensor, nodIdx: Tensor, filters: Tensor) -> Tensor:
    """`K U` for six load cases, `[B, 18, X, Y, Z]`. `ngpnet.operators.feconv_tables` describes K.

    It is differentiable by `U` to any order. Asking for a gradient by `filters` raises.
    """
    if torch.compiler.is_dynamo_compiling():
        return _outside_graph(feconv, U, H8types, nodIdx, filters)
    _refuse_recording("feconv")
    device = _device_of("U", U)
    if U.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"U has dtype {U.dtype}, but must have torch.float32 or torch.float64")
    _check("U", U, device, U.dtype, ("B", CHANNELS, "X", "Y", "Z"))
    shape, reason = tuple(U.shape[2:]), f" for U of shape {tuple(U.shape)}"
    _check("H8types", H8types, device, torch.int32, (len(U), 1, *shape), reason)
    _check("nodIdx", nodIdx, device, torch.int32, (*shape, STENCIL_POINTS, 3), reason)
    _check("filters", filters, device, U.dtype, _filter_shape(filters))
    for name, tensor in {"U": U, "H8types": H8types, "nodIdx": nodIdx, "filters": filters}.items():
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}")
    stencil = _feconv_for(shape, U.dtype, device=str(device))
    return apply(_Stencil, U, H8types, nodIdx, filters, stencil, False)


@with_short_calls
class _Stencil(torch.autograd.Function):
    """K or its transpose, each of which is the other's backward."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        source, types, neighbours, filters, stencil, transposed = inputs
        batch, shape, device = len(source), stencil.shape, torch.device(stencil.device)
        dtype = getattr(torch, stencil.dtype)
        tensors = [
            dense("U", source, (batch, CHANNELS, *shape), dtype, device),
            dense("H8types", types, (batch, 1, *shape), torch.int32, device),
            dense("nodIdx", neighbours, (*shape, STENCIL_POINTS, 3), torch.int32, device),
            dense("filters", filters, _filter_shape(filters), dtype, device),
        ]
        result = torch.empty_like(tensors[0])
        request = Pass("backward", dx=True) if transposed else Pass("forward")
        workspace = torch.empty(stencil.workspace_bytes(request), dtype=torch.uint8, device=device)
        pointers = (tensor.data_ptr() for tensor in (*tensors, result))
        getattr(stencil, request.name)(
            batch, *pointers, workspace=workspace.data_ptr(), stream=stream_getter(device)()
        )
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[1:4])
        ctx.stencil, ctx.transposed = inputs[4:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensors:
        if wanted_gradients(ctx)[3]:
            raise RuntimeError("feconv has no gradient by filters; pass filters.detach()")
        result = apply(_Stencil, gradient, *ctx.saved_tensors, ctx.stencil, not ctx.transposed)
        return result, None, None, None, None, None

    @staticmethod
    def vmap(info: Any, dims: Any, *inputs: Any) -> Any:
        """One item at a time, as each may have its own tables."""
        pairs = zip(inputs[:4], dims[:4], strict=True)
        batches = [with_batch_axis(tensor, dim, info.batch_size) for tensor, dim in pairs]
        results = [apply(_Stencil, *item, *inputs[4:]) for item in zip(*batches, strict=True)]
        return torch.stack(results) if results else batches[0].clone(), 0


def _filter_shape(filters: object) -> tuple[int, ...]:
    """Of the two accepted shapes, the one that `filters` is held to."""
    with_four_axes, with_three_axes = FILTER_SHAPES
    return with_three_axes if getattr(filters, "ndim", 0) == 3 else with_four_axes


def _outside_graph(function: Any, *arguments: Any) -> Tensor:
    """torch.compile would rewrite our functions into ones that are differentiable only once."""
    return torch.compiler.disable(function)(*arguments)


def _refuse_recording(name: str) -> None:
    """A recording would hold the result's allocation, and not the call that fills it."""
    if is_recorded():
        raise RuntimeError(f"{name} cannot be traced or exported; torch.compile can call it")


def _readable(values: Any) -> Any:
    """Within a `torch.func` transform, older PyTorch has `item` but no working `tolist`."""
    if not (is_transformed() and isinstance(values, Tensor)):
        return values
    return [_readable(each) for each in values.cpu()] if values.ndim else values.item()


def _widened(tensor: Any) -> Any:
    is_narrow = isinstance(tensor, Tensor) and tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.float() if is_narrow else tensor


def _device_of(name: str, tensor: object) -> torch.device:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}, but must be on cpu or cuda")
    return tensor.device


def _check(
    name: str,
    tensor: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int | str, ...],
    reason: str = "",
) -> None:
    """A string in `shape` names an axis of any size."""
    if _device_of(name, tensor) != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}")
    if tensor.dtype != dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must have {dtype}")
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim != len(shape) or any(a != b for a, b in sizes if isinstance(b, int)):
        needed = ", ".join(map(str, shape))
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but must have ({needed}){reason}"
        )
