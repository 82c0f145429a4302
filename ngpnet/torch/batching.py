"""The `vmap` rule of every pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ngpnet.torch.passes import Results


def map_over_batch(
    call: Callable[..., Results], size: int, tensors: tuple[Any, ...], dims: Any, one_by_one: bool
) -> tuple[Results, tuple[int | None, ...]]:
    """Applies `call` to each of `size` items, and returns its results and their batch axes.

    A tensor with two axes of its own has a row for each sample; one with a single axis belongs to
    the parameters. Items become further rows of one call, unless each has parameters of its own
    or the caller wants them `one_by_one`.
    """
    pairs = [
        (tensor, False) if dim is None else (tensor.movedim(dim, 0), True)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
    if one_by_one or any(is_batched and tensor.dim() == 2 for tensor, is_batched in pairs):
        items = [
            call(*(_item(tensor, i) if is_batched else tensor for tensor, is_batched in pairs))
            for i in range(max(size, 1))
        ]
        columns = zip(*items, strict=True)
        results = tuple(None if each[0] is None else torch.stack(each)[:size] for each in columns)
    else:
        x, _ = pairs[0]
        folded = call(*(_as_rows(tensor, size) for tensor, _ in pairs))
        shape = (size, x.shape[-2])
        results = tuple(None if y is None else y.reshape(*shape, y.shape[1]) for y in folded)
    return results, tuple(None if result is None else 0 for result in results)


def _item(batch: Tensor, index: int) -> Tensor:
    """An empty batch gives an item of zeros, from which the results take their shapes."""
    return batch[index] if len(batch) else batch.sum(0)


def _as_rows(tensor: Tensor | None, size: int) -> Tensor | None:
    """By `reshape`, as the vmap of `is_grads_batched` has no rule for `flatten` or its inverse."""
    if tensor is None or tensor.dim() == 1:
        return tensor
    n, width = tensor.shape[-2:]
    return tensor.expand(size, n, width).reshape(size * n, width)
