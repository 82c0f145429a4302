"""The passes on tensors, below autograd: PyTorch's memory and stream, for pyx/tensors.pyx."""

import json
from dataclasses import replace
from functools import cache, lru_cache, partial
from math import inf
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, float32

from ngpnet._runtime.field import Field, level_count
from ngpnet._runtime.tensors import TensorRunner
from ngpnet.plan.request import Pass
from ngpnet.plan.saved import goes_layer_by_layer
from ngpnet.plan.wiring import lone_identity
from ngpnet.torch.allocators import allocator_for
from ngpnet.torch.internals import inspector, is_zero_tensor, stream_getter

FEW_ROWS = 2**13
INPUT_DTYPES = (float32, torch.float16, torch.bfloat16)  # which the kernels read as they are

Shape = tuple[int, ...]
Tensors = tuple[Tensor | None, ...]  # None is an absent input, or a result that was not wanted
Wanted = tuple[bool, ...]  # which of a pass's results to compute


class TensorPasses(TensorRunner):
    """Runs fields of one kind on one device, and carries the settings of a call into its backward.

    `field` is a `Field` or a `HashSample`.
    """

    third_order = "raise"

    def __init__(
        self,
        field: Any,
        device: torch.device,
        params_name: str,
        params_shape: Shape,
        *,
        active_levels: int | None = None,
        has_gaps: bool = False,
    ) -> None:
        framework = SimpleNamespace(
            device=device,
            dtype=partial(getattr, torch),
            stream=stream_getter(device),
            allocator=allocator_for(device),
            inspector=inspector,
            dense=dense,
            draw_seed=_draw_seed,
        )
        levels = level_count(active_levels)
        super().__init__(
            field._runner, field.spec, framework, levels, params_name, params_shape, has_gaps
        )
        self.recent_nodes: dict[Any, int | None] = {}  # see sums.py
        self.saving_rows = cache(self.expect_backward)

    def expect_backward(self, dx: bool, dparams: bool) -> float:
        """Hears of a forward whose backward may want these. From how many rows should it save?"""
        return inf

    def expect_double_backward(self, wanted: Wanted) -> None:
        """Hears of a gradient by `x` that may be differentiated."""


class FieldPasses(TensorPasses):
    """Those of a module's field. What they hear of is compiled in the background."""

    def __init__(
        self,
        config: str,
        device: torch.device,
        active_levels: int | None,
        third_order: str,
        input_dtype: torch.dtype = float32,
    ) -> None:
        self.field = field = field_for(config, device, input_dtype)
        super().__init__(field, device, "params", (field.n_params,), active_levels=active_levels)
        self.config, self.active_levels, self.third_order = config, active_levels, third_order
        self._double_backwards: set[Wanted] = set()

    def expect_backward(self, dx: bool, dparams: bool) -> float:
        self.field.prepare(self._first_order(dx, dparams), wait=False)
        return self._fewest_rows_to_save(dx)

    def expect_double_backward(self, wanted: Wanted) -> None:
        if wanted not in self._double_backwards:
            self._double_backwards.add(wanted)
            (dx, dparams, ddy), saves = wanted, self._fewest_rows_to_save(dx=True) == 0
            request = Pass("double_backward", saves, ddx=True, dx=dx, dparams=dparams, ddy=ddy)
            self.field.prepare(request, wait=False)

    def expect_training(self) -> None:
        """A guess, before any call. A bare network's input is usually another module's output."""
        layout, requests = self.field.spec.layout, [Pass("forward")]
        if layout.n_params and not lone_identity(layout):
            requests += self._first_order(dx=False, dparams=True)
        if layout.encoding.grids or lone_identity(layout):
            requests += self._first_order(dx=True, dparams=True)
        self.field.prepare(requests, wait=False)

    def _fewest_rows_to_save(self, dx: bool) -> float:
        spec = self.field.spec
        # Without a network, the gradient of the tables does not read the features.
        if not ((spec.layout.layers or dx) and self.saved_bytes(0)):
            return inf
        # A few rows gather again in less time than the host takes for a tensor and a launch.
        return 0 if goes_layer_by_layer(spec.layout, spec.precision) else FEW_ROWS + 1

    def _first_order(self, dx: bool, dparams: bool) -> list[Pass]:
        """The variants of forward and backward for batches of any size."""
        rows, grids = self._fewest_rows_to_save(dx), self.field.spec.layout.encoding.grids
        requests = []
        for saves in dict.fromkeys((rows == 0, rows < inf)):
            forward = Pass("forward", saves, slopes=saves and dx and bool(grids))
            requests += [forward, replace(forward, name="backward", dx=dx, dparams=dparams)]
        return requests


passes_for = lru_cache(maxsize=1024)(FieldPasses)


class SharedField(Field):
    """A field that equal modules share, and with it the plans and the loaded kernels."""

    def close(self) -> None:
        """Has no effect, since other modules may be using the field."""


def field_for(config: str, device: torch.device, input_dtype: torch.dtype = float32) -> Field:
    """The field of a canonical config in JSON, which survives pickling and compile caches."""
    return _shared_field(config, device, input_dtype)


@cache
def _shared_field(config: str, device: torch.device, input_dtype: torch.dtype) -> Field:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f'params is on "{device}", but must be on "cpu" or "cuda"')
    return SharedField(**json.loads(config), input_dtype=input_dtype, device=str(device))


@cache
def device_of(gpu: int) -> torch.device:
    """The GPU of that ordinal, or the CPU for -1."""
    return torch.device("cpu" if gpu < 0 else f"cuda:{gpu}")


def dense(
    name: str, tensor: Tensor, shape: Shape, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`tensor` in the form that its pointer promises."""
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have {tuple(shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}")
    if is_zero_tensor(tensor):
        return torch.zeros(shape, dtype=dtype, device=device)
    if tensor.dtype is dtype and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.to_dense().resolve_neg().to(dtype).contiguous()


def _draw_seed(device: torch.device) -> Tensor:
    """On the device, so that each replay of a CUDA graph draws another."""
    return torch.randint(2**62, (), device=device)
