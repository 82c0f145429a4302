"""The way into autograd, with a short path for ordinary calls, whose limit is host time.

These functions are in PyTorch's older style, which `torch.func` cannot transform but which takes
less time. Whenever a backward call is not an ordinary one, it goes to its twin in `functions`.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ngpnet.torch.engine import (
    bare_apply,
    is_eager,
    is_grads_batched,
    is_transformed,
    never_compiled,
    run,
    unwrap_if_dead,
    wanted_gradients,
)
from ngpnet.torch.functions import AnyPasses, Backward, Forward
from ngpnet.torch.passes import Results, Wanted


def evaluate(x: Tensor, params: Tensor, passes: AnyPasses) -> Any:
    """The values at `x`, with their derivatives. Both tensors are float32."""
    by_x = x.requires_grad
    has_backward = (by_x or params.requires_grad) and is_grad_enabled()
    # A backward that wants dx reads the tables anyway, so only dparams alone gains from `saved`.
    saves = has_backward and passes.gains_from_saved and not by_x
    if not is_eager():
        return run(Forward, (x, params), passes, (True, saves and not is_transformed()))[0]
    x, params = unwrap_if_dead(x), unwrap_if_dead(params)
    if has_backward:
        return _forward(x, params, (passes, (True, saves)))
    return passes.forward(x, params, (True, False))[0]


class EagerForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, params: Tensor, settings: tuple[AnyPasses, Wanted]) -> Any:
        ctx.passes, wanted = settings
        y, saved = ctx.passes.forward(x, params, wanted)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, params, saved)
        return y

    @staticmethod
    @never_compiled
    def backward(ctx: Any, dy: Tensor | None) -> Results:
        if dy is None or not is_eager() or is_grads_batched(dy):
            return Forward.backward(ctx, dy, None)[:3]
        x, params, saved = ctx.saved_tensors
        dy, wanted = unwrap_if_dead(dy), wanted_gradients(ctx)[:2]
        if is_grad_enabled():
            return *_backward(x, params, dy, (saved, ctx.passes, wanted)), None
        return *ctx.passes.backward(x, params, dy, saved, wanted), None


class EagerBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, params: Tensor, dy: Tensor, settings: Any) -> Any:
        saved, ctx.passes, wanted = settings
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, params, dy)
        return ctx.passes.backward(x, params, dy, saved, wanted)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, ddx: Tensor | None, ddparams: Tensor | None) -> Results:
        # A loss on the input gradient is the ordinary case.
        is_ordinary = ddx is not None and ddparams is None and not is_grads_batched(ddx)
        if not is_ordinary or is_grad_enabled() or not is_eager():
            return Backward.backward(ctx, ddx, ddparams)[:4]
        ddx = unwrap_if_dead(ddx)
        wanted = wanted_gradients(ctx)[:3]
        return *ctx.passes.double_backward(*ctx.saved_tensors, ddx, None, wanted), None


_forward, _backward = bare_apply(EagerForward), bare_apply(EagerBackward)
