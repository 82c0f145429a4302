"""The counterpart of tiny-cuda-nn's compiled extension, which the shim offers as `_C`."""

import enum
import gc
import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ngpnet._runtime.field import Field
from ngpnet.config.keys import Keys
from ngpnet.config.networks import DEFAULT_SHARPNESS, OTYPES
from ngpnet.layout.initial import fill_initial
from ngpnet.rounding import to_float32
from ngpnet.torch.allocators import forget_sizes
from ngpnet.torch.derivatives import Backward, evaluate, float32_params
from ngpnet.torch.flushing import FlushWatch
from ngpnet.torch.internals import apply, never_compiled
from ngpnet.torch.options import Options, resolve
from ngpnet.torch.tensors import FieldPasses, Tensors, field_for, passes_for

Config = Mapping[str, Any]
_CPU = torch.device("cpu")
_STAGED_PARAMS = 2**22

_PLACEMENT = ("reduction", "dims_to_encode_begin", "n_dims_to_encode")
# Keys that `hyperparams` does not report. They appear only where they change the function.
_QUIET_DEFAULTS = {
    "stochastic_interpolation": False,
    "boundary": "wrap",
    "legacy_indexing": False,
    "bias": False,
    "softplus_sharpness": DEFAULT_SHARPNESS,
    "sine_frequency": 1,
}


class Precision(enum.IntEnum):
    Fp32 = 0
    Fp16 = 1  # also stands for bfloat16


class LogSeverity(enum.IntEnum):
    Info = 0
    Debug = 1
    Warning = 2
    Error = 3
    Success = 4


class Context:
    """What `fwd` hands to `bwd`. Our backward recomputes, so there is nothing to hold."""

    def __init__(self, is_valid: bool) -> None:
        self.is_valid = is_valid


class Module:
    """A field's description, and its passes, with outputs padded as stored.

    It is plain data, so it can be pickled and belongs to no device.
    """

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int | None,
        encoding: Config | None,
        network: Config | None,
        options: Options,
    ) -> None:
        field = Field(
            n_input_dims,
            n_output_dims,
            _with_legacy_indexing(encoding) if options.legacy_indexing else encoding,
            network,
            precision=options.precision,
            output_dtype=options.output_dtype,
            device="cpu",
        )
        layers = field.spec.layout.layers
        otype = Keys(network or {}, "network").choice("otype", "MLP", (*OTYPES, "Graph"))
        padded = {"n_output_dims": layers[-1].n_out} if layers and otype != "Graph" else {}
        self.config, self._padded = json.dumps(field.config), json.dumps(field.config | padded)
        self.options = options
        self.jit_fusion = False  # has no effect: kernels are always compiled for their config
        # Which of its two implementations tiny-cuda-nn would have picked.
        is_fused = otype in ("FullyFusedMLP", "MegakernelMLP")
        self._network_otype = "FullyFusedMLP" if is_fused else "CutlassMLP"

    def fwd(self, input: Tensor, params: Tensor) -> tuple[Context, Tensor]:
        y, _ = self._passes(params).forward(input, params, (True, False))
        return Context(input.requires_grad or params.requires_grad), y

    def bwd(
        self, ctx: Context, input: Tensor, params: Tensor, output: Tensor, dL_doutput: Tensor
    ) -> Tensors:
        """The gradients of `input` and `params`; None for one that does not require grad."""
        _check_context(ctx)
        wanted = (input.requires_grad, params.requires_grad)
        dx, dparams = self._passes(params).backward(input, params, dL_doutput, None, wanted)
        return dx, _like(params, dparams)

    def bwd_bwd_input(
        self, ctx: Context, input: Tensor, params: Tensor, dL_ddLdinput: Tensor, dL_doutput: Tensor
    ) -> Tensors:
        """The gradients of `<dL_ddLdinput, bwd's first>` for `dL_doutput`, `params` and `input`."""
        _check_context(ctx)
        wanted = (input.requires_grad, params.requires_grad, dL_doutput.requires_grad)
        tensors = input, params, dL_doutput, dL_ddLdinput, None, None
        dx, dparams, ddy = self._passes(params).double_backward(*tensors, wanted)
        return ddy, _like(params, dparams), dx

    @never_compiled
    def differentiable_fwd(self, input: Tensor, params: Tensor, /) -> Any:
        """`fwd`'s output, recorded by autograd."""
        y = evaluate(input.float(), float32_params(params), self._passes(params))
        if self.flush_watch.calls_left:
            self.flush_watch.attach(y)
        return y

    @never_compiled
    def differentiable_bwd(self, input: Tensor, params: Tensor, dL_doutput: Tensor, /) -> Tensors:
        """`bwd`'s results, recorded by autograd."""
        tensors = input.float(), float32_params(params), dL_doutput, None
        wanted = (input.requires_grad, params.requires_grad)
        dx, dparams = apply(Backward, *tensors, self._passes(params), wanted)
        return dx, _like(params, dparams)

    @cached_property
    def flush_watch(self) -> FlushWatch:
        return FlushWatch(self.options.output_dtype)

    def initial_params(self, seed: int) -> Tensor:
        device = self.options.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        description = self._description()
        if device.type != "cuda" or description.n_params <= _STAGED_PARAMS:
            return torch.from_numpy(description.initial_params(seed)).to(device)
        # Fresh pages for all of it, and a copy from pageable memory, take longer than the draws.
        # PyTorch hands a piece's pinned memory out again once its copy has ended.
        params = torch.empty(description.n_params, dtype=torch.float32, device=device)
        for first in range(0, len(params), _STAGED_PARAMS):
            piece = params[first : first + _STAGED_PARAMS]
            staged = torch.empty(len(piece), dtype=torch.float32, device=_CPU, pin_memory=True)
            fill_initial(staged.numpy(), first, description.spec.layout, seed)
            piece.copy_(staged, non_blocking=True)
        torch.cuda.current_stream(device).synchronize()
        return params

    def n_input_dims(self) -> int:
        return self._description().n_input_dims

    def n_output_dims(self) -> int:
        return self._description().n_output_dims

    def n_params(self) -> int:
        return self._description().n_params

    def param_precision(self) -> Precision:
        return _precision_of(self.options.precision)

    def output_precision(self) -> Precision:
        return _precision_of(self.options.output_dtype)

    def hyperparams(self) -> dict[str, Any]:
        """The config as tiny-cuda-nn spells it."""
        config = json.loads(self.config)
        identity = {"otype": "Identity", "scale": 1.0, "offset": 0.0}
        encoding = _reported(config["encoding"] or identity)
        if config["network"] is None:
            return encoding
        network = config["network"]
        if network["otype"] != "Graph":
            network = _reported(network) | {"otype": self._network_otype}
        return {"otype": "NetworkWithInputEncoding", "encoding": encoding, "network": network}

    def name(self) -> str:
        return str(self.hyperparams()["otype"])

    def _description(self) -> Field:
        return field_for(self._padded, _CPU)

    def _passes(self, params: Tensor) -> FieldPasses:
        return passes_for(self._padded, params.device, None, self.options.third_order)


def create_network_with_input_encoding(
    n_input_dims: int, n_output_dims: int, encoding: Config, network: Config
) -> Module:
    return Module(n_input_dims, n_output_dims, encoding, network, resolve({}))


def create_network(n_input_dims: int, n_output_dims: int, network: Config) -> Module:
    return Module(n_input_dims, n_output_dims, None, network, resolve({}))


def create_encoding(n_input_dims: int, encoding: Config, precision: Precision) -> Module:
    dtype = "float32" if Precision(precision) is Precision.Fp32 else "float16"
    options = resolve({"precision": dtype, "output_dtype": dtype})
    return Module(n_input_dims, None, encoding, None, options)


def batch_size_granularity() -> int:
    """tiny-cuda-nn's, for code that pads by it. Any batch size works."""
    return 256


def default_loss_scale(precision: Precision) -> float:
    """tiny-cuda-nn's, for code that scales by it. Gradients here scale themselves."""
    return 1.0 if precision == Precision.Fp32 else 128.0


def preferred_precision() -> Precision:
    return _precision_of(resolve({}).precision)


def has_networks() -> bool:
    return True


def supports_jit_fusion(device: int = -1) -> bool:
    """Whether there is a GPU, on which kernels are always compiled for their config."""
    return bool(max(device, 0) < torch.cuda.device_count())


def free_temporary_memory() -> None:
    """Returns unused scratch to the driver. All of it is in PyTorch's caching allocator."""
    gc.collect()
    forget_sizes()
    torch.cuda.empty_cache()


def rtc_set_cache_dir(dir: str | os.PathLike[str] | None) -> None:
    """Moves the kernel cache to an existing directory. An empty name means the default one."""
    if not dir:
        os.environ.pop("NGPNET_CACHE_DIR", None)
    elif Path(dir).is_dir() and os.access(dir, os.W_OK):
        os.environ["NGPNET_CACHE_DIR"] = os.fspath(dir)
    else:
        raise OSError(f"the kernel cache must be a writable directory, but {dir} is not")


def rtc_set_include_dir(dir: str) -> None:
    """Has no effect: the kernels' headers are part of the package."""


def set_log_callback(callback: Callable[[LogSeverity, str], None]) -> None:
    """Has no effect: ngpnet keeps no log, and reports through exceptions and `warnings`."""


def _with_legacy_indexing(encoding: Any) -> Any:
    """Sets the key throughout, unless it is given. Only grids read it."""
    if not isinstance(encoding, Mapping):
        return encoding
    marked = {"legacy_indexing": True, **encoding}
    if isinstance(nested := marked.get("nested"), Sequence):
        marked["nested"] = list(map(_with_legacy_indexing, nested))
    return marked


def _reported(config: Mapping[str, Any]) -> dict[str, Any]:
    reported = {
        key: to_float32(value) if isinstance(value, float) else value
        for key, value in config.items()
        if key not in _PLACEMENT and (key, value) not in _QUIET_DEFAULTS.items()
    }
    if "nested" in reported:
        reported["nested"] = list(map(_reported, config["nested"]))
    return reported


def _precision_of(dtype: str) -> Precision:
    return Precision.Fp32 if dtype == "float32" else Precision.Fp16


def _check_context(ctx: Context) -> None:
    if not ctx.is_valid:
        raise RuntimeError("ctx is from a fwd in which neither input nor params required grad")


def _like(params: Tensor, dparams: Tensor | None) -> Tensor | None:
    return None if dparams is None else dparams.to(params.dtype)
