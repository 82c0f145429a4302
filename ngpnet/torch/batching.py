"""The two ways in which `vmap` makes one call of a pass on a batch of items.

An item's first tensor is `x`, which is `[n, width]` or, if the item is many fields itself,
`[n_fields, n, width]`. Results have the batch as their first axis. Axes are joined and parted by
`reshape`, as the vmap of `is_grads_batched` has no rule for `flatten` or its inverse.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ngpnet.torch.tensors import Tensors

Call = Callable[..., Tensors]


def with_batch_axis(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def as_fields(call: Call, size: int, tensors: Tensors, dims: Any) -> Tensors:
    """Each item becomes a field, and gets a copy of what the items share."""
    batches = [_batch(tensor, dim, size) for tensor, dim in zip(tensors, dims, strict=True)]
    if batches[0].dim() == 3:
        return call(*batches)
    fields = batches[0].shape[:2]
    results = call(*_each(lambda t: t.reshape(fields.numel(), *t.shape[2:]), batches))
    return _each(lambda result: result.reshape(*fields, *result.shape[1:]), results)


def as_rows(call: Call, size: int, tensors: Tensors, dims: Any, shared: tuple[int, ...]) -> Tensors:
    """The items' rows follow one another. The tensors at the places in `shared` have none."""

    def joined(tensor: Tensor | None, dim: int | None) -> Tensor | None:
        if (batch := _batch(tensor, dim, size)) is None:
            return None
        _, *fields, n, width = batch.shape
        return batch.movedim(0, -3).reshape(*fields, size * n, width)

    def parted(result: Tensor) -> Tensor:
        *fields, _, width = result.shape
        return result.reshape(*fields, size, n_rows, width).movedim(-3, 0)

    n_rows, pairs = _batch(tensors[0], dims[0], size).shape[-2], zip(tensors, dims, strict=True)
    inputs = (each[0] if place in shared else joined(*each) for place, each in enumerate(pairs))
    return _each(parted, call(*inputs))


def _batch(tensor: Tensor | None, dim: int | None, size: int) -> Any:
    if tensor is None or tensor.dtype is torch.uint8:  # `saved` is of one item's rows
        return None
    return with_batch_axis(tensor, dim, size)


def _each(change: Callable[[Tensor], Tensor], tensors: Any) -> Tensors:
    return tuple(None if tensor is None else change(tensor) for tensor in tensors)
