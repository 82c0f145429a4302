"""The passes as autograd functions, each differentiated by the others.

With z = (x, params), J the Jacobian of y, and H the Hessian of <dy, y>:

    Forward(z)               = y
    Backward(z, dy)          = J' dy
    DoubleBackward(z, dy, v) = H v, J v        where v = (ddx, ddparams)
    TripleBackward(z, dy, u, v)                the gradients of u' H v, where u and v move only x

Each takes its tensors, then the passes to run, then which results are wanted. An unwanted result
and an absent cotangent or tangent are None, and stay None down to the choice of kernels.
"""

import warnings
from math import inf
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ngpnet._runtime.eager import EagerCalls, enlist
from ngpnet.torch.batching import as_fields, as_rows
from ngpnet.torch.custom_ops import call_op
from ngpnet.torch.internals import (
    add_tangents,
    apply,
    forward_level,
    has_storage,
    inspector,
    is_eager,
    is_traced,
    is_transformed,
    never_compiled,
    remember,
    unusual_modes,
    wanted_gradients,
    watches_frames,
    with_short_calls,
)
from ngpnet.torch.pairs import Work, pair, work_for
from ngpnet.torch.sums import sum_for
from ngpnet.torch.tensors import (
    INPUT_DTYPES,
    FieldPasses,
    TensorPasses,
    Tensors,
    Wanted,
    device_of,
    passes_for,
)

_THIRD_ORDER = (
    "this backward pass differentiates a second derivative, but ngpnet has no third derivative of "
    "an operator, nor of a module unless both earlier derivatives are by its input. To treat a "
    "module's second derivatives as constants, as tiny-cuda-nn silently does, pass "
    'third_order="detach" to it or to ngpnet.torch.set_defaults'
)
_FOURTH_ORDER = "this differentiates a third derivative, but ngpnet has no fourth derivative"
_FORWARD_OVER_TANGENT = (
    "forward mode cannot differentiate a forward-mode or a second derivative from ngpnet; "
    "for a Hessian use torch.func.hessian, or jacrev of jacrev or of jacfwd"
)


def evaluate(x: Tensor, params: Tensor, passes: TensorPasses) -> Any:
    """The values at `x`, with their derivatives. `params` is float32."""
    n = x.shape[0]
    if is_eager() and has_storage(x) and has_storage(params):
        return eager.evaluate(x, params, passes, n)
    saves = is_grad_enabled() and (params.requires_grad or x.requires_grad)
    if saves:
        rows = passes.saving_rows(x.requires_grad, params.requires_grad)
        saves = n >= rows if type(n) is int else rows < inf  # a tracer's size stays unknown
    wanted = True, saves and not is_transformed(), x.requires_grad
    return apply(Forward, x, params, passes, wanted)[0]


def float32_params(params: Tensor) -> Tensor:
    """A differentiable conversion, which says so if it loses digits."""
    if params.dtype is torch.float64:
        warnings.warn(
            "params is float64, as after module.double(), but ngpnet rounds it to float32, and "
            "goes on computing in the module's precision and returning its output_dtype",
            stacklevel=6,  # the caller of the module
        )
    return params.float()


class _PassFunction(torch.autograd.Function):
    """A subclass names its pass, and gives its derivatives."""

    like_params: tuple[int, ...] = (1,)  # the places of the inputs that have no rows

    @classmethod
    def vmap(cls, info: Any, dims: Any, *inputs: Any) -> Any:
        """Items are further rows, unless each has its own parameters or its own sum over rows."""
        passes, wanted = inputs[-2:]
        if cls is Forward:
            wanted = True, False  # no item could find its part of `saved`

        def call(*tensors: Tensor | None) -> Any:
            return apply(cls, *tensors, passes, wanted)

        if wanted[1] or any(dims[place] is not None for place in cls.like_params):
            return as_fields(call, info.batch_size, inputs[:-2], dims[:-2]), 0
        return as_rows(call, info.batch_size, inputs[:-2], dims[:-2], cls.like_params), 0


@with_short_calls
class Forward(_PassFunction):
    @staticmethod
    def forward(x: Tensor, params: Tensor, passes: TensorPasses, wanted: Wanted) -> Tensors:
        if is_traced() and isinstance(passes, FieldPasses):
            return call_op("forward", passes, (x, params), wanted)
        return passes.forward(x, params, wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        x, params, ctx.passes, _ = inputs
        remember(ctx, (x, params, output[1]))

    @staticmethod
    @never_compiled
    def backward(ctx: Any, dy: Tensor | None, _: None = None) -> Tensors:
        wanted = wanted_gradients(ctx)[:2]
        if dy is None:
            return *_differentiate(ctx, (None, None), wanted)[:2], None, None
        x, params, saved = ctx.saved_tensors
        if wanted[0] and is_grad_enabled():
            ctx.passes.expect_double_backward((True, params.requires_grad, dy.requires_grad))
        dx, dparams = _differentiate(ctx, ((x, params, dy, saved), None), wanted)[:2]
        if dx is not None and dparams is None and dx.requires_grad and is_eager():
            pair(ctx, dx.grad_fn)
        return dx, dparams, None, None

    @staticmethod
    def jvp(ctx: Any, ddx: Tensor | None, ddparams: Tensor | None, *_: None) -> Tensors:
        x, params, saved = ctx.saved_tensors
        tensors, only_ddy = (x, params, None, ddx, ddparams, saved), (False, False, True)
        return apply(DoubleBackward, *tensors, ctx.passes, only_ddy)[2], None


eager = EagerCalls(
    SimpleNamespace(
        backward=Forward.backward,  # autograd ignores a surplus None among its results
        device=device_of,
        forward_level=forward_level,
        input_dtypes=[(str(dtype).removeprefix("torch."), dtype) for dtype in INPUT_DTYPES],
        inspector=inspector,
        is_grad_enabled=is_grad_enabled,
        passes_for=passes_for,
        unusual_modes=unusual_modes,
        wanted_gradients=wanted_gradients,
        watches_frames=watches_frames,
    )
)


class EagerForward(torch.autograd.Function):
    """`Forward` in PyTorch's older style of function, which `torch.func` cannot transform.

    That style can keep `saved` without returning it.
    """

    forward = staticmethod(eager.forward)
    backward = staticmethod(Forward.backward)


eager.record = with_short_calls(EagerForward, eager.node_method).record


@with_short_calls
class Backward(_PassFunction):
    @staticmethod
    def forward(
        x: Tensor, params: Tensor, dy: Tensor, saved: Any, passes: TensorPasses, wanted: Wanted
    ) -> Tensors:
        if is_traced() and isinstance(passes, FieldPasses):
            return call_op("backward", passes, (x, params, dy, saved), wanted)
        return passes.backward(x, params, dy, saved, wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.passes, ctx.wanted = inputs[4:]
        remember(ctx, inputs[:4])
        if is_eager():
            enlist(ctx, ctx.passes)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, ddx: Tensor | None, ddparams: Tensor | None) -> Tensors:
        wanted = wanted_gradients(ctx)[:3]
        if ddx is None and ddparams is None:
            return *_differentiate(ctx, (None, None), wanted)[:2], None, None, None, None
        x, params, dy, saved = ctx.saved_tensors
        work = None, (x, params, dy, ddx, ddparams, saved)
        return *_differentiate(ctx, work, wanted), None, None, None

    @staticmethod
    def jvp(ctx: Any, ddx: Any, ddparams: Any, dy_tangent: Any, *_: None) -> Tensors:
        x, params, dy, _saved = ctx.saved_tensors
        return _gradient_change(x, params, dy, ddx, ddparams, dy_tangent, ctx.passes, ctx.wanted)


@with_short_calls
class DoubleBackward(_PassFunction):
    like_params = 1, 4

    @staticmethod
    def forward(
        x: Tensor,
        params: Tensor,
        dy: Any,
        ddx: Any,
        ddparams: Any,
        saved: Any,
        passes: TensorPasses,
        wanted: Wanted,
    ) -> Tensors:
        if is_traced() and isinstance(passes, FieldPasses):
            return call_op("double_backward", passes, (x, params, dy, ddx, ddparams), wanted)
        return passes.double_backward(x, params, dy, ddx, ddparams, saved, wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.passes, ctx.wanted = inputs[6:]
        remember(ctx, inputs[:5])

    @staticmethod
    @never_compiled
    def backward(ctx: Any, of_dx: Any, of_dparams: Any, of_ddy: Any) -> Tensors:
        """Only the derivatives of H are third order. `hvp` and a loss on a `jvp` need none."""
        if ctx.passes.third_order == "detach" and any(ctx.wanted[:2]):
            return (None,) * 8
        x, params, dy, ddx, ddparams = ctx.saved_tensors
        wanted = wanted_gradients(ctx)
        third: Tensors = None, None, None
        if (of_dx is not None or of_dparams is not None) and any(wanted[:3]):
            moves_params = ddparams is not None or of_dparams is not None
            if moves_params or not isinstance(ctx.passes, FieldPasses):
                raise RuntimeError(_THIRD_ORDER)
            third = apply(TripleBackward, x, params, dy, ddx, of_dx, ctx.passes, wanted[:3])
        to_z = _gradient_change(x, params, of_ddy, ddx, ddparams, None, ctx.passes, wanted[:2])
        to_v = _gradient_change(x, params, dy, of_dx, of_dparams, of_ddy, ctx.passes, wanted[3:5])
        return *map(add_tangents, to_z, third[:2]), third[2], *to_v, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensors:
        raise RuntimeError(_FORWARD_OVER_TANGENT)


@with_short_calls
class TripleBackward(_PassFunction):
    @staticmethod
    def forward(
        x: Tensor, params: Tensor, dy: Any, u: Any, v: Any, passes: FieldPasses, wanted: Wanted
    ) -> Tensors:
        if is_traced():
            return call_op("triple_backward", passes, (x, params, dy, u, v), wanted)
        return passes.triple_backward(x, params, dy, u, v, wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        remember(ctx, ())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Tensors:
        if any(each is not None for each in cotangents):
            raise RuntimeError(_FOURTH_ORDER)
        return (None,) * 7

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensors:
        raise RuntimeError(_FOURTH_ORDER)


def _differentiate(node: Any, own: Work, wanted: Wanted) -> Tensors:
    """`dx`, `dparams` and `ddy` for a running node, which shares with its partner and peers."""
    passes, shared = node.passes, sum_for(node) if wanted[1] else None
    if shared is None and own[0] and not hasattr(node, "pair"):
        return *apply(Backward, *own[0], passes, wanted), None
    wanted = (*wanted, False)[:3]
    first, second = work_for(node, own, can_wait=not wanted[2])
    total = None if shared is None else shared.total
    tensors = (each for each in (*(first or ()), *(second or ()), total) if each is not None)

    results: Tensors = None, None, None
    if (shared or (first and second)) and all(map(has_storage, tensors)):
        if second:
            dy_tangent = first[2] if first else None
            results = passes.double_backward(*second, wanted, dparams=total, dy_tangent=dy_tangent)
        elif first:
            results = *passes.backward(*first, wanted[:2], dparams=total), None
    else:
        if second:
            results = apply(DoubleBackward, *second, passes, wanted)
        if first:
            straight = apply(Backward, *first, passes, wanted[:2])
            results = *map(add_tangents, results[:2], straight), results[2]
    return results if shared is None else (results[0], shared.add(results[1]), results[2])


def _gradient_change(
    x: Tensor,
    params: Tensor,
    dy: Tensor | None,
    ddx: Tensor | None,
    ddparams: Tensor | None,
    dy_change: Tensor | None,
    passes: TensorPasses,
    wanted: Wanted,
) -> Tensors:
    """H v + J' dy_change, as a part for x and a part for params."""
    curved = straight = (None, None)
    if any(wanted) and dy is not None and (ddx is not None or ddparams is not None):
        tensors = x, params, dy, ddx, ddparams, None
        curved = apply(DoubleBackward, *tensors, passes, (*wanted, False))[:2]
    if any(wanted) and dy_change is not None:
        straight = apply(Backward, x, params, dy_change, None, passes, wanted)
    return tuple(map(add_tangents, curved, straight))
