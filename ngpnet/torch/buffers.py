"""Tensors as the pointer calls take them. Nothing checks a pointer after this."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def dense(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`tensor` in the form that its pointer promises."""
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have {(*shape,)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}")
    if tensor._is_zerotensor():  # has no memory; autograd makes them, as for `sgn` and `abs`
        return torch.zeros(shape, dtype=dtype, device=device)
    if tensor.dtype is dtype and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.to_dense().resolve_neg().to(dtype).contiguous()


def float32_params(params: Tensor) -> Tensor:
    """A differentiable conversion, which says so if it loses digits."""
    if params.dtype is torch.float64:
        warnings.warn(
            "params is float64, as after module.double(), but ngpnet rounds it to float32, and "
            "goes on computing in the module's precision and returning its output_dtype",
            stacklevel=5,  # the caller of the module
        )
    return params.float()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def scratch(size: int, device: torch.device) -> Tensor | None:
    """It may be dropped once its work is enqueued: the stream orders the memory's next use."""
    return torch.empty(size, dtype=torch.uint8, device=device) if size else None


def stream_getter(device: torch.device) -> Callable[[], int | None]:
    """A function that gives the handle of the calling thread's current stream on `device`."""
    if device.type == "cuda":
        return partial(torch._C._cuda_getCurrentRawStream, device.index)
    return lambda: None
