"""AdamW for hash tables, of which one batch touches few entries."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, float32, strided

from ngpnet.optimizers import lazy_adam
from ngpnet.torch.internals import (
    accept_loss_scaling,
    is_profiled,
    mark_written,
    never_compiled,
    stream_getter,
    with_short_steps,
)
from ngpnet.torch.modules import live_modules

Group = dict[str, Any]

_STATE = ("exp_avg", "exp_avg_sq", "step")  # AdamW's names, so that its checkpoints load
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
        self._steppers: dict[int, _Stepper | None] = {}  # by the parameter's `id`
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
        self._steppers = {}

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
        batches: dict[str, _Batch] = {}  # by device
        earlier, self._steppers = self._steppers, {}  # lets go of parameters that were taken out
        for group in self.param_groups:
            for param in group["params"]:
                stepper = self._steppers[id(param)] = earlier.get(id(param))
                if (gradient := param.grad) is None:
                    continue
                state = self.state[param]
                if stepper is None or not stepper.serves(param, state):
                    stepper = self._steppers[id(param)] = _Stepper(param, state)
                if stepper.device_name not in batches:
                    batches[stepper.device_name] = _Batch(stepper)
                batches[stepper.device_name].add(stepper, gradient, group)
        for batch in batches.values():
            # `GradScaler` sets these two around its call.
            batch.run(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        return loss


class _Stepper:
    """A parameter and its state, checked once for as long as they stay where they are."""

    def __init__(self, param: Tensor, state: dict[str, Tensor]) -> None:
        _check_parameter(param)
        self.param, self.device, self.device_name = param, param.device, str(param.device)
        self.stream = stream_getter(param.device)
        self.shape, self.strides = param.shape, param.stride()
        dense = torch.empty_like(param, device="meta")  # in the same order, as the state is
        self.dense_strides, self.is_row_major = dense.stride(), dense.is_contiguous()
        self.has_gaps = self.strides != self.dense_strides
        for name in _STATE:
            state[name] = self._conformed(name, state.get(name))
        # While these are held, nothing else can come to lie at their addresses.
        self.weights, *self.state = param.detach(), *(state[name].detach() for name in _STATE)
        self.addresses = tuple(each.data_ptr() for each in (self.weights, *self.state))
        module = _module_of(param)
        n_network = 0 if module is None else module.field.spec.layout.n_network_params
        self.sizes = param.numel(), n_network

    def serves(self, param: Tensor, state: dict[str, Tensor]) -> bool:
        try:
            m, v, counts = state["exp_avg"], state["exp_avg_sq"], state["step"]
        except KeyError:
            return False
        if (param.data_ptr(), m.data_ptr(), v.data_ptr(), counts.data_ptr()) != self.addresses:
            return False
        return param.shape == self.shape and param.stride() == self.strides

    def is_like(self, tensor: Tensor) -> bool:
        """Whether its floats pair up with the state's by address."""
        if tensor.layout is not strided or tensor.dtype is not float32 or tensor.is_neg():
            return False
        if tensor.shape != self.shape or tensor.device != self.device:
            return False
        return (
            tensor.is_contiguous() if self.is_row_major else tensor.stride() == self.dense_strides
        )

    def copy_of(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(self.param).copy_(tensor.detach().to_dense())

    def _conformed(self, name: str, value: Tensor | None) -> Tensor:
        if value is not None and self.is_like(value):
            return value
        if self.param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "LazyAdam makes its state in a parameter's first step, and a CUDA graph would do "
                "so at every replay: take one step before the capture"
            )
        if value is None:
            return torch.zeros_like(self.param)
        if value.shape != self.shape and (name != "step" or value.dim()):  # AdamW has one count
            found, wanted = tuple(value.shape), tuple(self.shape)
            raise ValueError(f"{name} has shape {found}, but its parameter has {wanted}")
        return self.copy_of(value)


class _Batch:
    """One step's work on the device of its `first` parameter."""

    def __init__(self, first: _Stepper) -> None:
        self.device, self.device_name, self.stream = first.device, first.device_name, first.stream
        self.tensors: list[lazy_adam.Tensor] = []
        self.params: list[Tensor] = []
        self.stand_ins: list[tuple[Tensor, Tensor]] = []  # weights with gaps, and dense copies
        self.kept: list[Tensor] = []  # other copies, which must last until the work is enqueued
        self.group: Group | None = None
        self.settings = b""

    def add(self, stepper: _Stepper, gradient: Tensor, group: Group) -> None:
        if group is not self.group:
            self.group, self.settings = group, self._settings_of(group)
        weights, m, v, counts = stepper.addresses
        if stepper.has_gaps:
            self.stand_ins.append((stepper.weights, dense := stepper.copy_of(stepper.weights)))
            weights = dense.data_ptr()
        if not stepper.is_like(gradient):
            self.kept.append(gradient := stepper.copy_of(gradient))
        size, n_network = stepper.sizes
        listed = weights, gradient.data_ptr(), m, v, counts, size, n_network, self.settings
        self.tensors.append(listed)
        self.params.append(stepper.param)

    def run(self, scale: Tensor | None, found_inf: Tensor | None) -> None:
        scaling = self._address(scale), self._address(found_inf)
        lazy_adam.update(self.device_name, self.stream(), self.tensors, *scaling)
        for weights, dense in self.stand_ins:
            weights.copy_(dense)
        mark_written(self.params)

    def _settings_of(self, group: Group) -> bytes:
        (rate, rate_at), (beta1, beta1_at) = map(self._scheduled, (group["lr"], group["betas"][0]))
        decay, network_decay = group["weight_decay"], group["network_weight_decay"]
        network = group["network_lr_factor"], decay if network_decay is None else network_decay
        betas = beta1, float(group["betas"][1])
        return lazy_adam.pack_settings(
            rate, betas, group["eps"], decay, *network, rate_at, beta1_at
        )

    def _scheduled(self, value: float | Tensor) -> tuple[float, int]:
        """A number, or else the address of one that only a wait could read."""
        if isinstance(value, Tensor) and not value.is_cpu:
            return 0.0, self._address(value)
        return float(value), 0

    def _address(self, number: Tensor | None) -> int:
        if number is None:
            return 0
        self.kept.append(number.to(self.device, float32, non_blocking=self.device.type == "cuda"))
        return self.kept[-1].data_ptr()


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
