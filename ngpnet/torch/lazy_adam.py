"""AdamW for hash tables, of which one batch touches few entries."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, float32, strided

from ngpnet._runtime.lazy_adam import LazySteps
from ngpnet.optimizers.lazy_adam import STATE_NAMES
from ngpnet.torch.internals import (
    accept_loss_scaling,
    inspector,
    is_profiled,
    mark_written,
    never_compiled,
    stream_getter,
    with_short_steps,
)
from ngpnet.torch.modules import live_modules
from ngpnet.torch.tensors import device_of

Group = dict[str, Any]

_NETWORK_DEFAULTS = {"network_lr_factor": 1.0, "network_weight_decay": None}


@accept_loss_scaling
@with_short_steps
class LazyAdam(torch.optim.Optimizer):
    """`torch.optim.AdamW` for float32 parameters, which skips elements whose gradient is zero.

    Those keep their value, their moments and their own step count. `lr` and the first of `betas`
    may be tensors, which a CUDA graph reads afresh.

    A group may also have `network_lr_factor` and `network_weight_decay`. They apply to the layers
    of ngpnet modules in it, while tables and other parameters keep `lr` and `weight_decay`.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[Group],
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        self._steps = LazySteps(_FRAMEWORK)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | _NETWORK_DEFAULTS)

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters, with settings of their own."""
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # a bad one stays out
        _check_settings(group)
        for param in group["params"]:
            _check_parameter(param)
        sets_network = any(group[key] != default for key, default in _NETWORK_DEFAULTS.items())
        if sets_network and all(_module_of(param) is None for param in group["params"]):
            raise ValueError(
                "a group has network_lr_factor or network_weight_decay, but none of its parameters "
                "is the `params` of an ngpnet module"
            )
        self.param_groups.append(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also ends `load_state_dict`, whose groups may be AdamW's."""
        for group in state["param_groups"]:
            group.update(_NETWORK_DEFAULTS | group)
            _check_settings(group)
        super().__setstate__(state)
        self._steps = LazySteps(_FRAMEWORK)

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As PyTorch's, which spends most of its time on a mark for the profiler."""
        if is_profiled() or not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Enqueues one update, and returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # `GradScaler` sets these two around its call.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        self._steps.take(self.param_groups, self.state, scale, found_inf)
        return loss


def _conform(
    param: Tensor, gradient: Tensor, state: dict[str, Tensor], allows_short_counts: bool
) -> list[Tensor]:
    """The kernel's five arrays, whose elements lie in one order. It makes or converts the state."""
    _check_parameter(param)
    shape, device, is_row_major = param.shape, param.device, param.is_contiguous()
    dense_strides = None if is_row_major else torch.empty_like(param, device="meta").stride()

    def fits(tensor: Tensor, dtypes: Sequence[torch.dtype] = (float32,)) -> bool:
        if tensor.layout is not strided or tensor.dtype not in dtypes or tensor.is_neg():
            return False
        if tensor.shape != shape or tensor.device != device:
            return False
        return tensor.is_contiguous() if is_row_major else tensor.stride() == dense_strides

    arrays = [each if fits(each) else _copy_like(param, each) for each in (param, gradient)]
    counts = (torch.int16, torch.int32) if allows_short_counts else (torch.int32,)
    for name, dtypes in zip(STATE_NAMES, ((float32,), (float32,), counts), strict=True):
        if (value := state.get(name)) is None or not fits(value, dtypes):
            value = state[name] = _new_state(param, name, value, dtypes[0])
        arrays.append(value)
    return arrays


def _new_state(param: Tensor, name: str, value: Tensor | None, dtype: torch.dtype) -> Tensor:
    if param.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "LazyAdam makes its state in a parameter's first step, and a CUDA graph would do so at "
            "every replay: take one step before the capture"
        )
    if value is None:
        return torch.zeros_like(param, dtype=dtype)
    if value.shape != param.shape and (name != "step" or value.dim()):  # AdamW has one count
        found, wanted = tuple(value.shape), tuple(param.shape)
        raise ValueError(f"{name} has shape {found}, but its parameter has {wanted}")
    if name == "step":
        value = value.int().clamp(max=torch.iinfo(dtype).max)
    return _copy_like(param, value, dtype)


def _copy_like(param: Tensor, tensor: Tensor, dtype: torch.dtype = float32) -> Tensor:
    return torch.empty_like(param, dtype=dtype).copy_(tensor.detach().to_dense())


@cache
def _place(gpu: int) -> tuple[torch.device, str, Callable[[], int | None]]:
    device = device_of(gpu)
    return device, str(device), stream_getter(device)


def _float32_on(device: torch.device, number: Tensor) -> Tensor:
    return number.to(device, float32, non_blocking=device.type == "cuda")


def _network_size(param: Tensor) -> int:
    module = _module_of(param)
    return 0 if module is None else module.field.spec.layout.n_network_params


_FRAMEWORK = SimpleNamespace(
    conform=_conform,
    float32_on=_float32_on,
    inspector=inspector,
    is_on_gpu=lambda value: isinstance(value, Tensor) and not value.is_cpu,
    mark_written=mark_written,
    network_size=_network_size,
    place=_place,
)


def _module_of(param: Tensor) -> Any:
    """Not by `params`, which would compute a parametrization."""
    owners = (m for m in live_modules() if any(each is param for each in m.parameters(False)))
    return next(owners, None)


def _check_parameter(param: Tensor) -> None:
    if param.dtype is not float32 or param.layout is not strided:
        raise TypeError(
            f"LazyAdam takes dense float32 parameters, but one is {param.layout}, {param.dtype}"
        )
    if not (param.is_cpu or param.is_cuda) or (param.numel() and not param.data_ptr()):
        raise ValueError(
            "LazyAdam takes parameters with memory of their own on the CPU or a GPU, but one is a "
            f'{type(param).__name__} on "{param.device}"'
        )


def _check_settings(group: Group) -> None:
    if group.get("amsgrad") or group.get("maximize"):
        raise ValueError("LazyAdam has neither amsgrad nor maximize")
    if len(group["betas"]) != 2:
        raise ValueError(f"betas is {group['betas']}, but must be two numbers")
    numbers = {key: group[key] for key in ("lr", "eps", "weight_decay", *_NETWORK_DEFAULTS)}
    numbers["network_weight_decay"] = numbers["network_weight_decay"] or 0
    for name, value in numbers.items():
        if not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} is {value}, but must be finite and at least 0")
    for index, value in enumerate(group["betas"]):
        if not 0 <= float(value) < 1 - 2**-25:  # nearer to 1, float32 rounds it there
            raise ValueError(f"betas[{index}] is {value}, but must be at least 0 and below 1")
