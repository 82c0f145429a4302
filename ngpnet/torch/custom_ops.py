"""The passes as PyTorch custom ops, for tracers, which cannot see through a pointer.

An op costs several microseconds more than a direct call, so eager code never uses one.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ngpnet.torch.tensors import FieldPasses, Tensors, Wanted, passes_for

_RESULTS_LIKE = {
    "forward": ("y", "saved"),
    "backward": ("x", "params"),
    "double_backward": ("x", "params", "y"),
    "triple_backward": ("x", "params", "y"),
}


def call_op(name: str, passes: FieldPasses, inputs: Tensors, wanted: Wanted) -> Tensors:
    """The same as the method `name` of `passes`. The op returns only the wanted results."""
    results = iter(_OPS[name](*inputs, passes.config, passes.active_levels, wanted))
    return tuple(next(results) if each else None for each in wanted[: len(_RESULTS_LIKE[name])])


def _register(name: str, further_inputs: str) -> Any:
    """Exported programs hold the op's name and its schema."""

    def compute(*arguments: Any) -> list[Tensor]:
        *tensors, config, active_levels, wanted = arguments
        passes = passes_for(config, tensors[1].device, active_levels, "raise", tensors[0].dtype)
        if name == "double_backward":
            tensors.append(None)  # the op has no `saved`
        results = getattr(passes, name)(*tensors, tuple(wanted))
        return [each for each in results if each is not None]

    def describe(x: Tensor, params: Tensor, *arguments: Any) -> list[Tensor]:
        *_, config, _, wanted = arguments
        passes, (*fields, n, _) = passes_for(config, params.device, None, "raise", x.dtype), x.shape
        forms = {
            "x": ((*fields, n, passes.n_input_dims), x.dtype),
            "params": ((*fields, *passes.params_shape), torch.float32),
            "y": ((*fields, n, passes.n_output_dims), passes.output_dtype),
            "saved": ((passes.saved_bytes(n, any(wanted[2:])),), torch.uint8),
        }
        chosen = (forms[like] for like in compress(_RESULTS_LIKE[name], wanted))
        return [torch.empty(shape, dtype=dtype, device=params.device) for shape, dtype in chosen]

    settings = "str config, int? active_levels, bool[] wanted"
    schema = f"(Tensor x, Tensor params, {further_inputs}{settings}) -> Tensor[]"
    op = torch.library.custom_op(f"ngpnet::{name}", compute, mutates_args=(), schema=schema)
    op.register_fake(describe)
    return op


_OPS = {
    "forward": _register("forward", ""),
    "backward": _register("backward", "Tensor dy, Tensor? saved, "),
    "double_backward": _register("double_backward", "Tensor? dy, Tensor? ddx, Tensor? ddparams, "),
    "triple_backward": _register("triple_backward", "Tensor dy, Tensor u, Tensor v, "),
}
