"""What we must ask of PyTorch by private names. No other file uses one."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)
from torch.utils._pytree import tree_map_only

from ngpnet._runtime.inspector import Inspector
from ngpnet.dtypes import FLOAT_TYPES

is_transformed = torch._C._are_functorch_transforms_active
# `is_grads_batched=True` and `vectorize=True` use an older vmap than `torch.func`'s.
is_grads_batched = torch._C._functorch.is_legacy_batchedtensor
is_zero_tensor = Tensor._is_zerotensor  # has no memory; autograd makes them, as for `sgn`
has_storage = torch._C._has_storage  # which the wrappers of either vmap and of `torch.func` lack
_n_dispatch_modes, _is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
# What `is_eager` asks, for pyx/eager.pyx to ask with no Python frame.
unusual_modes = is_transformed, _n_dispatch_modes, _is_jit_tracing
forward_level = vars(forward_ad), "_current_level"  # a namespace, and its name there
# Whether this thread runs below a compiled function. Older versions cannot tell.
watches_frames = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: True)
exchange_api = getattr(Tensor, "__dlpack_c_exchange_api__", None)  # from 2.10 on
tensor_traits = SimpleNamespace(
    dtypes={name: getattr(torch, name) for name in (*FLOAT_TYPES, "uint8", "int16", "int32")},
    is_negated=Tensor.is_neg,
    parameter_type=torch.nn.Parameter,
    tensor_type=Tensor,
)
inspector = Inspector(exchange_api, tensor_traits)
_MARKS_ONE_AT_A_TIME = torch.__version__.startswith(("2.4.", "2.5."))
is_profiled = torch.autograd._profiler_enabled
will_execute = torch._C._will_engine_execute_node
backward_id = torch._C._current_graph_task_id  # of the backward call under way, or -1
# Memory for a stream of the current GPU, without a tensor. A build without CUDA has none of these.
allocate: Callable[[int, int], int]
allocate, deallocate, enter_device, leave_device = (
    cast(Any, getattr(torch._C, f"_cuda_{name}", None))
    for name in (
        "cudaCachingAllocator_raw_alloc",
        "cudaCachingAllocator_raw_delete",
        "exchangeDevice",
        "maybeExchangeDevice",
    )
)


def empty_strided_on(device: torch.device) -> Callable[..., Tensor]:
    """What compiled code allocates with. It skips the dispatcher, and uses the current GPU."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")


def is_traced() -> bool:
    """Whether something records or replaces operators, and so would miss a pointer call."""
    return _n_dispatch_modes() > 0 or _is_jit_tracing()


def is_recorded() -> bool:
    """Whether operators are being recorded for later, or run on tensors without memory."""
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE))
    return _is_jit_tracing() or any(mode is not None for mode in modes)


def is_eager() -> bool:
    """Whether a call is an ordinary one: not transformed, not traced and not in forward mode."""
    if is_transformed() or forward_ad._current_level >= 0:
        return False
    return not (_n_dispatch_modes() or _is_jit_tracing())


def stream_getter(device: torch.device) -> Callable[[], int | None]:
    """A function that gives the handle of the calling thread's current stream on `device`."""
    if device.type == "cuda":
        return partial(torch._C._cuda_getCurrentRawStream, device.index)
    return lambda: None


def version_of(tensor: Tensor) -> int:
    """It grows with each operator that writes the tensor in place."""
    return tensor._version


def mark_written(tensors: list[Tensor]) -> None:
    """Tells autograd what an operator would: that these have changed in place."""
    for each in tensors if _MARKS_ONE_AT_A_TIME else [tensors]:
        torch._C._increment_version(each)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`copy_` for each pair. Those of float32 share a launch, which not every type can."""
    together = []
    for target, source in zip(targets, sources, strict=True):
        if target.dtype is torch.float32:
            together.append((target, source))
        else:
            target.copy_(source)
    if together:
        torch._foreach_copy_(*zip(*together, strict=True))


def accept_loss_scaling(optimizer: Any) -> Any:
    """Makes `GradScaler` hand its tensors to this optimizer or class, instead of reading them."""
    optimizer._step_supports_amp_scaling = True
    return optimizer


def with_short_steps(optimizer: Any) -> Any:
    """Lets this class's `step` skip PyTorch's wrapper, unless a hook or the profiler would miss it.

    The wrapper's two operators take as long as the rest of a small step.
    """
    bare, wrapped = optimizer.step, Optimizer.profile_hook_step(optimizer.step)

    @never_compiled
    @wraps(bare)
    def step(self: Any, *arguments: Any, **keywords: Any) -> Any:
        has_own_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        has_hooks = has_own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        # PyTorch wraps a subclass's own `step`, and hooks must run once.
        needs_wrapper = (has_hooks or is_profiled()) and type(self).step is step
        return (wrapped if needs_wrapper else bare)(self, *arguments, **keywords)

    optimizer.step = step
    optimizer.step.hooked = True
    return optimizer


def params_of(module: torch.nn.Module) -> Tensor:
    """`module.params`, without the slow `__getattr__` that finds a parameter."""
    params = module._parameters.get("params")
    return module.params if params is None else params  # as after pruning or a parametrization


def forward_hooks(module: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """Those that run before its forward, and those that run after."""
    return list(module._forward_pre_hooks.values()), list(module._forward_hooks.values())


def with_short_calls(function: Any, node_method: Any = None) -> Any:
    """Readies an autograd function for `apply`, by skipping two layers of PyTorch's Python.

    `record` is `function.apply` less the layer that serves `torch.func`, which inspects a signature
    on every call and takes longer than a small batch does. The node's layer only finds `backward`,
    for which `node_method` may stand in.
    """
    function.record = super(Function, function).apply
    function._backward_cls.apply = node_method or function.backward
    return function


def apply(function: Any, *inputs: Any) -> Any:
    """`function.apply`, without the parts that an ordinary call has no use for.

    The last two inputs are settings, and each of the others is a tensor or None.
    """
    may_record, records = is_grad_enabled(), False
    for tensor in inputs[:-2]:
        if tensor is not None:
            if not has_storage(tensor):
                return _apply_to_wrappers(function, inputs[:-2], inputs[-2:])
            records = records or (may_record and tensor.requires_grad)
    if is_transformed() or forward_ad._current_level >= 0:
        return function.apply(*inputs)
    if records:
        return function.record(*inputs)
    return function.forward(*inputs)


def remember(ctx: Any, tensors: tuple[Tensor | None, ...]) -> None:
    """Saves `tensors` for `backward` and `jvp`, and leaves their absent arguments at None."""
    ctx.materialize_grads = False
    ctx.to_save = tensors
    if forward_ad._current_level >= 0 or is_transformed():
        ctx.saved_for_forward = tensors


def _apply_to_wrappers(function: Any, tensors: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
    """The older vmap does not ask for the function's `vmap` rule, so it is applied here.

    Autograd records on the tensors inside the batches, so they are unwrapped before `apply`.
    """
    levels = [0 if tensor is None else _innermost_level(tensor) for tensor in tensors]
    level = max(levels)
    if level == 0:
        return function.apply(*tensors, *settings)
    dims = [0 if each == level else None for each in levels]
    plain = [
        tensor if dim is None else torch._remove_batch_dim(tensor, level, 0, dim)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
    info = SimpleNamespace(batch_size=len(plain[levels.index(level)]))
    results, _ = function.vmap(info, (*dims, *(None for _ in settings)), *plain, *settings)
    return tree_map_only(Tensor, lambda result: torch._add_batch_dim(result, 0, level), results)


def _innermost_level(tensor: Tensor) -> int:
    """Nested vmaps count from 1. PyTorch's own count does not reach a GPU's backward thread."""
    level = 0
    while is_grads_batched(tensor):
        level += 1
        tensor = torch._remove_batch_dim(tensor, level, 1, 0)
    return level


def never_compiled(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` out of a backward, or the like, that a compiled function sets off.

    As a decorator, `torch.compiler.disable` would import the compiler for everyone.
    """

    @wraps(backward)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(backward)(*arguments, **keywords)
        return backward(*arguments, **keywords)

    return guarded


def wanted_gradients(ctx: Any) -> tuple[bool, ...]:
    """For each input of a function, whether the backward call under way will use its gradient.

    `needs_input_grad` is fixed when the graph is built, so in `torch.autograd.grad(y, x)` it also
    asks for the parameters. Built-in operators consult the engine instead, and so does this.
    """
    needs: tuple[bool, ...] = ctx.needs_input_grad
    if needs.count(True) < 2:
        return needs
    wanted, nodes = list(needs), [node for node, _ in ctx.next_functions if node is not None]
    for index in range(len(needs) - 1, -1, -1):
        # A function runs only for some input's sake, which spares `grad(y, x)` a slow exception.
        if needs[index] and wanted.count(True) > 1:
            wanted[index] = _is_reached(nodes.pop())
    return tuple(wanted)


def _is_reached(node: Any) -> bool:
    try:
        return will_execute(node)
    except RuntimeError:  # its answer for a leaf that `torch.autograd.grad` was asked about
        return True


def add_tangents(first: Any, second: Any) -> Any:
    """A sum within a `jvp` rule, where PyTorch would hide it from an enclosing `jvp`."""
    if first is None or second is None:
        return second if first is None else first
    with forward_ad._set_fwd_grad_enabled(True):
        return first + second
