"""Warns when float16 has flushed most of a gradient to zero, which no later scaling undoes.

Autograd rounds a gradient to the type of the tensor that it belongs to before we see it, so this
judges by what is left. It works by hooks on a module's first few graphs; later ones get none.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from ngpnet.torch.internals import is_eager, is_grads_batched, is_zero_tensor, never_compiled
from ngpnet.torch.tensors import Tensors

WATCHED_CALLS = 8  # each waits for the GPU
_EDGE = 8 * 2.0**-24  # eight times the smallest float16
_ROWS_AT_ONCE = 2**18  # counting takes several times the memory of what it counts
_MESSAGE = (
    "{} is mostly zero in float16, which flushes values below 3e-8. Unless it is meant to be "
    "zero, pass output_dtype=torch.float32 to the module or to ngpnet.torch.set_defaults, or scale "
    "the loss with torch.amp.GradScaler"
)


class FlushWatch:
    def __init__(self, output_dtype: str) -> None:
        self.calls_left = WATCHED_CALLS if output_dtype == "float16" else 0

    def attach(self, y: Tensor) -> None:
        """Looks at the gradients that reach `y`, which `evaluate` has just returned."""
        if y.grad_fn is None or not is_eager():
            return
        expects_zeros = False

        @never_compiled
        def after_backward(results: Tensors, cotangents: Tensors) -> None:
            nonlocal expects_zeros
            dy: Any = cotangents[0]
            if not self._may_look(dy):
                return
            # `torch.autograd.functional.jvp` starts from a leaf of zeros.
            is_stand_in = dy.requires_grad and dy.is_leaf
            self._look("the gradient of an ngpnet module's output", dy, expects_zeros | is_stand_in)
            # A loss on the results returns here through `dy`, and ReLUs on that way send zeros.
            expects_zeros |= dy.requires_grad
            for node in {each.grad_fn for each in results if each is not None} - {None}:
                node.register_hook(self._after_double_backward)

        y.grad_fn.register_hook(after_backward)

    @never_compiled
    def _after_double_backward(self, results: Tensors, cotangents: Tensors) -> None:
        """A loss on normals reaches the layers behind the module through `ddy`, a float16 too."""
        ddy = results[2]
        if self._may_look(ddy):
            expects_zeros = not any(each is not None and each.any() for each in cotangents)
            name = "the gradient that a loss on an ngpnet module's derivatives passes on"
            self._look(name, ddy, expects_zeros)

    def _may_look(self, gradient: Any) -> bool:
        if gradient is None or self.calls_left <= 0:
            return False
        self.calls_left -= 1
        if not is_eager() or is_grads_batched(gradient) or gradient.layout != torch.strided:
            return False
        if gradient.is_cuda:  # reading it would end a capture, or be reported as a wait
            return not (
                torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode()
            )
        return True

    def _look(self, name: str, gradient: Tensor, expects_zeros: bool) -> None:
        if _is_mostly_flushed(gradient.detach(), expects_zeros):
            self.calls_left = 0
            warnings.warn(_MESSAGE.format(name), stacklevel=1)


def _is_mostly_flushed(gradient: Tensor, expects_zeros: bool) -> bool:
    """Whether most of it is zero, and the rest barely escaped.

    What a mask leaves is far from the edge, and so is the infinity or NaN of an overflow.
    """
    if is_zero_tensor(gradient):  # exact, as for `sgn`
        return False
    parts = gradient.split(_ROWS_AT_ONCE)
    n_nonzero = int(sum(part.count_nonzero() for part in parts))
    if 2 * n_nonzero >= gradient.numel():
        return False
    if n_nonzero == 0:
        return not expects_zeros
    return float(sum(part.abs().sum(dtype=torch.float32) for part in parts)) <= n_nonzero * _EDGE
