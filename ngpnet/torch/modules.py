"""The modules, with tiny-cuda-nn's constructors, attributes and `state_dict`."""

import math
import warnings
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ngpnet._runtime.field import Field
from ngpnet.errors import CudaError
from ngpnet.model import Model
from ngpnet.torch import native
from ngpnet.torch.derivatives import eager, evaluate, float32_params
from ngpnet.torch.internals import is_eager, params_of
from ngpnet.torch.native import Config
from ngpnet.torch.options import check_active_levels, check_third_order, lists_options, resolve
from ngpnet.torch.tensors import INPUT_DTYPES, field_for, passes_for

_live: "weakref.WeakValueDictionary[int, Module]" = weakref.WeakValueDictionary()


def live_modules() -> "list[Module]":
    """All that exist. Another thread may be making one."""
    return [module for reference in _live.valuerefs() if (module := reference()) is not None]


class Module(torch.nn.Module):
    """A field and its weights, the flat float32 `params`. It runs wherever they are.

    A subclass describes the field in `_native_tcnn_module`.
    """

    n_input_dims: int
    n_output_dims: int

    @lists_options
    def __init__(self, seed: int = 1337, **options: Any) -> None:
        """`seed` draws the weights. An option left at None comes from `set_defaults`, or else:

        device : torch.device or str
            By default the current GPU if there is one, else the CPU.
        precision : {"float16", "bfloat16", "float32"} or torch.dtype
            The type of the MLP's operands on a GPU; by default float16.
        output_dtype : the same three
            By default `precision`.
        third_order : {"raise", "detach"}
            By default a third derivative is exact, or raises if ngpnet cannot give it. "detach"
            makes second derivatives constants.
        legacy_indexing : bool, by default False
            For grids whose config does not say: index as tiny-cuda-nn did before 2.0.
        """
        super().__init__()
        self._options = resolve(options)
        self._describe()
        self.seed = seed
        self.params = torch.nn.Parameter(self.native_tcnn_module.initial_params(seed))
        _live[id(self)] = self
        if self.params.is_cuda and is_eager():
            with suppress(CudaError):  # as without NVRTC; a call on the GPU will report it
                settings = self._config, self.params.device, None, self._third_order, torch.float32
                passes_for(*settings).expect_training()

    def _native_tcnn_module(self) -> native.Module:
        raise NotImplementedError("use Encoding, Network or NetworkWithInputEncoding")

    def _describe(self) -> None:
        self.native_tcnn_module = described = self._native_tcnn_module()
        self._config = described.config
        field = field_for(self._config, torch.device("cpu"))
        self.n_input_dims, self.n_output_dims = field.n_input_dims, field.n_output_dims
        self.dtype = getattr(torch, field.output_dtype)
        self.loss_scale = native.default_loss_scale(described.param_precision())
        self._third_order = self._options.third_order
        self._active_levels: int | None = None

    def forward(self, x: Tensor, *, params: Tensor | None = None) -> Tensor:
        """Maps `[..., n_input_dims]` to `[..., n_output_dims]`, by default with its own weights."""
        params = params_of(self) if params is None else params
        y: Tensor | None = None
        if not is_dynamo_compiling():
            y = eager.call_module(x, params, self._config, self._active_levels, self._third_order)
        if y is None:
            return self._convert_and_evaluate(x, params)
        if (watch := self.native_tcnn_module.flush_watch).calls_left:
            watch.attach(y)
        return y

    def _convert_and_evaluate(self, x: Tensor, params: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, not {type(x).__name__}")
        shape, device = x.shape, params.device
        if not shape or shape[-1] != self.n_input_dims:
            raise ValueError(
                f"x has shape {tuple(shape)}, but its last axis must be {self.n_input_dims} long"
            )
        if x.dtype not in INPUT_DTYPES or x.device != device:
            x = _converted(x, device)
        if len(shape) != 2:
            x = x.unsqueeze(0).flatten(0, -2)  # the new axis makes a row of a lone point
        x = x.contiguous()
        if is_dynamo_compiling():
            from ngpnet.torch.compiling import evaluate_in_graph

            y = evaluate_in_graph(x, params, self._config, self._active_levels, self._third_order)
        else:
            if params.dtype is not torch.float32:
                params = float32_params(params)
            passes = passes_for(
                self._config, device, self._active_levels, self._third_order, x.dtype
            )
            y = evaluate(x, params, passes)
            if (watch := self.native_tcnn_module.flush_watch).calls_left:
                watch.attach(y)
        return y if len(shape) == 2 else y.view(*shape[:-1], self.n_output_dims)

    @property
    def field(self) -> Field:
        """The `Field` on the device of `params`. Equal modules share it, so it cannot be closed."""
        return field_for(self._config, self.params.device)

    @property
    def active_levels(self) -> int | None:
        """How many of each grid's coarsest levels count from the next call on; None is all."""
        return self._active_levels

    @active_levels.setter
    def active_levels(self, count: int | None) -> None:
        self._active_levels = check_active_levels(count)

    @property
    def third_order(self) -> str:
        """The option of that name, for calls from now on."""
        return self._third_order

    @third_order.setter
    def third_order(self, value: str) -> None:
        self._third_order = check_third_order(value)

    @property
    def jit_fusion(self) -> bool:
        """Has no effect: kernels are always compiled for their config."""
        return self.native_tcnn_module.jit_fusion

    @jit_fusion.setter
    def jit_fusion(self, value: bool) -> None:
        self.native_tcnn_module.jit_fusion = bool(value)

    def named_views(self, flat: Tensor | None = None) -> dict[str, Tensor]:
        """Each matrix, bias and grid level, as in `layer0.weight` and `grid0.level3`.

        The views are of `params`, detached so that they can be written, or of a tensor with the
        same layout: `params.grad`, or `params` itself for a differentiable penalty.
        """
        field = self.field
        flat = self.params.detach() if flat is None else flat
        if not isinstance(flat, Tensor):
            raise TypeError(f"flat must be a tensor, not {type(flat).__name__}")
        if flat.shape != (field.n_params,):
            raise ValueError(f"flat has shape {(*flat.shape,)}, but must have {(field.n_params,)}")
        return {
            name: flat[offset : offset + math.prod(shape)].view(shape)
            for name, offset, shape in field.layout
        }

    def to_model(self) -> Model:
        """An `ngpnet.Model` on the same device, with a copy of the weights."""
        config = self.field.config
        del config["output_dtype"], config["param_dtype"]
        model = Model(**config, seed=self.seed, device=self.field.device)
        model.set_params(self.params.detach().float().cpu().numpy())
        model.active_levels = self._active_levels
        return model

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "native_tcnn_module" not in state:  # pickled by tiny-cuda-nn
            self._options = resolve({"output_dtype": self.dtype})
            self._describe()
        _live[id(self)] = self

    def extra_repr(self) -> str:
        shown = {name: getattr(self, name) for name in ("n_input_dims", "n_output_dims", "seed")}
        shown |= {"dtype": self.dtype, "hyperparams": self.native_tcnn_module.hyperparams()}
        return ", ".join(f"{name}={value}" for name, value in shown.items())


class NetworkWithInputEncoding(Module):
    """An encoding followed by an MLP, in fewer kernels than the two take apart."""

    @lists_options
    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        encoding_config: Config,
        network_config: Config,
        seed: int = 1337,
        **options: Any,
    ) -> None:
        self.n_input_dims, self.n_output_dims = n_input_dims, n_output_dims
        self.encoding_config, self.network_config = encoding_config, network_config
        super().__init__(seed, **options)

    def _native_tcnn_module(self) -> native.Module:
        configs = self.encoding_config, self.network_config
        return native.Module(self.n_input_dims, self.n_output_dims, *configs, self._options)


class Network(Module):
    """An MLP."""

    @lists_options
    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        network_config: Config,
        seed: int = 1337,
        **options: Any,
    ) -> None:
        self.n_input_dims, self.n_output_dims = n_input_dims, n_output_dims
        self.network_config = network_config
        super().__init__(seed, **options)

    def _native_tcnn_module(self) -> native.Module:
        dims = self.n_input_dims, self.n_output_dims
        return native.Module(*dims, None, self.network_config, self._options)


class Encoding(Module):
    """An input encoding. `dtype` sets `precision` and `output_dtype`, unless they are given."""

    @lists_options
    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Config,
        seed: int = 1337,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        if dtype not in (None, torch.float16, torch.float32):
            raise ValueError(f"dtype is {dtype!r}, but must be torch.float16 or torch.float32")
        types = {name: options.get(name) or dtype for name in ("precision", "output_dtype")}
        self.n_input_dims, self.encoding_config = n_input_dims, encoding_config
        super().__init__(seed, **options | types)
        self.precision = self.native_tcnn_module.param_precision()

    def _native_tcnn_module(self) -> native.Module:
        return native.Module(self.n_input_dims, None, self.encoding_config, None, self._options)


def from_model(model: Model, **options: Any) -> Module:
    """A module that computes what `model` does, from a copy of its inference weights.

    `options` are a module's. By default it has the model's device and precision, and gives float32.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be an ngpnet.Model, not {type(model).__name__}")
    field = model.field
    encoding, network = field.config["encoding"], field.config["network"]
    dims = field.n_input_dims, field.n_output_dims
    same = {"device": field.device, "precision": field.precision, "output_dtype": "float32"}
    options = same | options
    module: Module
    if network is None:
        module = Encoding(field.n_input_dims, encoding, model.seed, **options)
    elif encoding is None:
        module = Network(*dims, network, model.seed, **options)
    else:
        module = NetworkWithInputEncoding(*dims, encoding, network, model.seed, **options)
    model.synchronize()
    module.params.detach().copy_(torch.from_numpy(model._weights.inference.numpy()))
    module.active_levels = model.active_levels
    return module


def _converted(x: Tensor, device: torch.device) -> Tensor:
    if x.is_complex():
        raise TypeError(f"x has dtype {x.dtype}, but must be real")
    if x.device != device:
        if x.device.type != "cpu":
            raise RuntimeError(f"x is on {x.device}, but the module is on {device}")
        if not torch.compiler.is_compiling():
            warnings.warn(f"x is on the CPU, and each call copies it to {device}", stacklevel=6)
    return x.to(device, x.dtype if x.dtype in INPUT_DTYPES else torch.float32)
