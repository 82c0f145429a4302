"""A field together with its weights."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.call import Call, is_array, is_on_host
from ngpnet._runtime.device import get_device
from ngpnet._runtime.field import Field, level_count
from ngpnet.batches import batch_rows, real_numbers, upload
from ngpnet.checkpoints import FilePath, load_model, read_snapshot, save_model
from ngpnet.jacobian import Jacobian
from ngpnet.optimizers.state import capacity


class Model:
    """A `Field` and float32 weights for it, for use without a framework.

    Parameters
    ----------
    n_input_dims, n_output_dims, encoding, network, precision, device
        As for `Field`.
    seed : int
        For the initial weights, and by default for a trainer's batches.
    """

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int | None = None,
        encoding: Mapping[str, Any] | None = None,
        network: Mapping[str, Any] | None = None,
        *,
        seed: int = 1337,
        precision: str = "float16",
        device: Any = None,
    ) -> None:
        field = Field(
            n_input_dims, n_output_dims, encoding, network, precision=precision, device=device
        )
        initial_params = field.initial_params(seed)
        self._field, self._seed = field, int(seed)
        self._params = parameter_array(field)
        self._params.copy_from(initial_params)
        self._inference_params = self._params  # until there is an average
        # Whether anyone else may know each one's address.
        self._has_lent_params = self._has_lent_inference_params = False
        self._active_levels: int | None = None
        self._jacobian = Jacobian(field)
        # Set by a trainer that has put work where the device's shared stream does not wait for it.
        self._has_unordered_work = False

    @property
    def field(self) -> Field:
        return self._field

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def params(self) -> DeviceArray:
        """The training weights: live and at a fixed address, so writes count."""
        self._has_lent_params = True
        return self._params[:]  # so that closing it leaves ours open

    @property
    def inference_params(self) -> DeviceArray:
        """The weights that a call uses: the optimizer's average if it keeps one, else `params`.

        Live and at a fixed address. To hold both these and `params` while training with an average,
        make the trainer first: until then they are the same memory.
        """
        self._has_lent_inference_params = True
        return self._inference_params[:]

    @property
    def active_levels(self) -> int | None:
        """How many of each grid's coarsest levels count, in calls and in training; None is all."""
        return self._active_levels

    @active_levels.setter
    def active_levels(self, count: int | None) -> None:
        self._active_levels = None if count is None else level_count(count)

    def __call__(self, x: Any, out: Any = None, stream: Any = None) -> Any:
        """The values at `x`, `[n, n_input_dims]`, as float32 `[n, n_output_dims]`.

        A NumPy array gives a NumPy array, and waits for it. Any other array must be float32 and on
        the model's device; it gives a `DeviceArray`, and the work is only enqueued. With `out`, the
        result is written there and `out` is returned.
        """
        field = self._field
        wants_numpy = isinstance(x if out is None else out, np.ndarray)
        x = self._placed(x, wants_numpy)
        with Call(field.device, stream) as call:
            x = call.view("x", x)
            n = batch_rows(x.shape, field.n_input_dims)
            shape = (n, field.n_output_dims)
            if wants_numpy and out is not None:
                _check_host_result(out, shape)
            y = out
            if wants_numpy or out is None:
                y = DeviceArray(shape, "float32", field.device, pooled=True)
            field.forward(
                n,
                call.read("x", x, x.shape, "float32"),
                call.read("params", self._inference_params, (field.n_params,), "float32"),
                call.write("out", y, shape, "float32"),
                active_levels=self._active_levels,
                stream=call.stream,
            )
        if not wants_numpy:
            return y
        if out is None:
            return y.numpy()
        out[...] = y.numpy()
        return out

    def jacobian(self, x: Any, stream: Any = None) -> tuple[Any, Any]:
        """The values at `x` and their derivatives by it: `[n, outputs]` and `[n, outputs, inputs]`.

        `x` is as for a call, and likewise decides between NumPy arrays and `DeviceArray`s.
        """
        wants_numpy = isinstance(x, np.ndarray)
        x = self._placed(x, wants_numpy)
        y, dy_dx = self._jacobian(x, self._inference_params, self._active_levels, stream)
        return (y.numpy(), dy_dx.numpy()) if wants_numpy else (y, dy_dx)

    def get_params(self) -> NDArray[np.float32]:
        """A copy of the training weights, once the steps so far have ended."""
        self.synchronize()
        return self._params.numpy()

    def set_params(self, array: Any) -> None:
        """Overwrites the weights and their average with `[n_params]` from the host or the GPU."""
        shape = self._params.shape
        if is_on_host(array):
            array, is_own = real_numbers("params", array), False
            _check_shape("params", array, shape)
        else:
            with Call(self._field.device) as call:
                is_own = call.read("params", array, shape, "float32") == self._params.ptr
        self.synchronize()
        if not is_own:
            self._params.copy_from(array)
        if self._inference_params is not self._params:
            self._inference_params.copy_from(self._params)
        self.synchronize()

    def save(self, path: FilePath) -> None:
        """Writes the config and the inference weights, atomically, for `ngpnet.load`."""
        save_model(self, path)

    def load_snapshot(self, path: FilePath) -> None:
        """Sets the weights from a tiny-cuda-nn snapshot: MessagePack or JSON, compressed or not."""
        self.set_params(read_snapshot(path, self._field.n_params))

    def synchronize(self) -> None:
        """Returns when all work on the weights has ended, on whichever stream."""
        if self._has_unordered_work:
            get_device(self._field.device).synchronize()
        self._field.stream.synchronize()  # which outlives a closed field, as the weights do

    def __repr__(self) -> str:
        return repr(self._field).replace("Field", "Model", 1)

    def _placed(self, x: Any, wants_numpy: bool) -> Any:
        """`x` on the model's device. A result for the host first waits for all steps."""
        if not is_array(x):
            raise TypeError(f"x must be an array, not {type(x).__name__}")
        if wants_numpy:
            self.synchronize()
        return upload("x", x, self._field.device) if isinstance(x, np.ndarray) else x

    def _start_averaging(self) -> None:
        """Parts the two sets of weights, by moving one whose address nobody knows."""
        if self._inference_params is not self._params:
            return
        if self._has_lent_params and self._has_lent_inference_params:
            warnings.warn(
                "model.inference_params moves, as it shared its memory with model.params and this "
                "optimizer keeps an average. Arrays and pointers taken from it earlier now give "
                "the training weights: take it again, or make the trainer first",
                RuntimeWarning,
                stacklevel=3,
            )
        copy = parameter_array(self._field)
        self.synchronize()
        copy.copy_from(self._params)
        self.synchronize()
        if self._has_lent_params:
            self._inference_params = copy
        else:
            self._params = copy


def load(path: FilePath, device: Any = None) -> Model:
    """The model in a file that `Model.save` or `Trainer.save` wrote, with its inference weights."""
    return load_model(Model, path, device)


def parameter_array(field: Field) -> DeviceArray:
    """Zeros, one for each parameter. The optimizer's kernels use some padding behind them."""
    return DeviceArray.zeros(capacity(field.n_params), "float32", field.device)[: field.n_params]


def _check_shape(name: str, array: NDArray[Any], shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have {shape}")


def _check_host_result(out: NDArray[Any], shape: tuple[int, int]) -> None:
    if out.dtype != np.float32:
        raise TypeError(f"out has dtype {out.dtype}, but must have float32")
    _check_shape("out", out, shape)
    if not out.flags.writeable:
        raise ValueError("out is read-only, but receives a result")
