"""A field together with its weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.call import Call, is_array, is_on_host
from ngpnet._runtime.cpu import CpuPass
from ngpnet._runtime.device import Device, get_device
from ngpnet._runtime.field import Field, level_count
from ngpnet._runtime.runner import Runner
from ngpnet.batches import batch_rows, real_numbers, upload
from ngpnet.checkpoints import (
    Checkpoint,
    FilePath,
    open_checkpoint,
    open_snapshot,
    records,
    write_checkpoint,
)
from ngpnet.config import parse_field
from ngpnet.instant_ngp.snapshots import is_from_instant_ngp, params_for
from ngpnet.optimizers.memory import Tensor
from ngpnet.plan import plan_hessian, plan_jacobian
from ngpnet.plan.program import Binding
from ngpnet.variants import Buffer
from ngpnet.weights import Weights

# The plan of each, and its results. Each result has one more axis of inputs than the one before.
_FIRST_ORDER = {"y": Binding.Y, "dy_dx": Binding.DX}
_DERIVATIVES = {
    "jacobian": (plan_jacobian, _FIRST_ORDER),
    "hessian": (plan_hessian, _FIRST_ORDER | {"d2y_dx2": Binding.HESSIAN}),
}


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
        self._weights = Weights(field)
        self._weights.training.copy_from(initial_params)
        self._active_levels: int | None = None
        self._runner = Runner(
            field.device,
            lambda limits, name: _DERIVATIVES[name][0](field.spec, limits),
            lambda name: CpuPass(field.spec, name),
            {Binding.Y: Buffer(field.n_output_dims, is_result=True)},
        )

    @property
    def field(self) -> Field:
        """What it computes, as passes on pointers."""
        return self._field

    @property
    def seed(self) -> int:
        """That of the initial weights."""
        return self._seed

    @property
    def params(self) -> DeviceArray:
        """The training weights: live and at a fixed address, so writes count."""
        return self._weights.lend_training()

    @property
    def inference_params(self) -> DeviceArray:
        """The weights that a call uses: the optimizer's average if it keeps one, else `params`.

        Live and at a fixed address. To hold both these and `params` while training with an average,
        make the trainer first: until then they are the same memory.
        """
        return self._weights.lend_inference()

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
                call.read("params", self._weights.inference, (field.n_params,), "float32"),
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

    def jacobian(self, x: Any, stream: Any = None) -> tuple[Any, ...]:
        """The values at `x` and their derivatives by it: `[n, outputs]` and `[n, outputs, inputs]`.

        `x` is as for a call, and likewise decides between NumPy arrays and `DeviceArray`s.
        """
        return self._derivatives("jacobian", x, stream)

    def hessian(self, x: Any, stream: Any = None) -> tuple[Any, ...]:
        """As `jacobian`, and then the second derivatives: `[n, outputs, inputs, inputs]`."""
        return self._derivatives("hessian", x, stream)

    def get_params(self) -> NDArray[np.float32]:
        """A copy of the training weights, once the steps so far have ended."""
        self.synchronize()
        return self._weights.training.numpy()

    def set_params(self, array: Any) -> None:
        """Overwrites the weights and their average with `[n_params]` from the host or the GPU."""
        training, inference = self._weights.training, self._weights.inference
        if is_on_host(array):
            array, is_own = real_numbers("params", array), False
            _check_shape("params", array, training.shape)
        else:
            with Call(self._field.device) as call:
                is_own = call.read("params", array, training.shape, "float32") == training.ptr
        self.synchronize()
        if not is_own:
            training.copy_from(array)
        if inference is not training:
            inference.copy_from(training)
        self.synchronize()

    def save(self, path: FilePath) -> None:
        """Writes the config and the inference weights, atomically, for `ngpnet.load`."""
        write_checkpoint(path, *model_contents(self))

    def load_snapshot(self, path: FilePath) -> None:
        """Sets the weights from a tiny-cuda-nn snapshot: MessagePack or JSON, compressed or not.

        One of instant-ngp's holds a config too, and the model must agree with it.
        """
        config, n_params = self._field.config, self._field.n_params
        with open_snapshot(path, n_params) as snapshot:
            if is_from_instant_ngp(snapshot):
                params = params_for(snapshot, parse_field(*map(config.get, records.FIELD_KEYS)))
            else:
                params = snapshot.weights(n_params)
        self.set_params(params)

    def synchronize(self) -> None:
        """Returns when all work on the weights has ended, on whichever stream."""
        self._weights.synchronize()

    def __repr__(self) -> str:
        return repr(self._field).replace("Field", "Model", 1)

    def _derivatives(self, name: str, x: Any, stream: Any) -> tuple[Any, ...]:
        field, wants_numpy = self._field, isinstance(x, np.ndarray)
        x = self._placed(x, wants_numpy)
        field._check_open()
        with Call(field.device, stream) as call:
            x = call.view("x", x)
            n, params = batch_rows(x.shape, field.n_input_dims), self._weights.inference
            bindings = {
                Binding.N: n,
                Binding.ACTIVE_LEVELS: level_count(self._active_levels),
                Binding.X: call.read("x", x, x.shape, "float32"),
                Binding.PARAMS: call.read("params", params, (field.n_params,), "float32"),
            }
            results = []
            for order, (result, binding) in enumerate(_DERIVATIVES[name][1].items()):
                shape = (n, field.n_output_dims, *[field.n_input_dims] * order)
                results.append(DeviceArray(shape, "float32", field.device, pooled=True))
                bindings[binding] = call.write(result, results[-1], shape, "float32")
            self._runner.run_variant(call, name, bindings)
        return tuple(each.numpy() if wants_numpy else each for each in results)

    def _placed(self, x: Any, wants_numpy: bool) -> Any:
        """`x` on the model's device. A result for the host first waits for all steps."""
        if not is_array(x):
            raise TypeError(f"x must be an array, not {type(x).__name__}")
        if wants_numpy:
            self.synchronize()
        return upload("x", x, self._field.device) if isinstance(x, np.ndarray) else x


def load(path: FilePath, device: Any = None) -> Model:
    """The model in a file that `Model.save` or `Trainer.save` wrote, with its inference weights."""
    device = get_device(device)  # first, because a bad one is no fault of the file's
    with open_checkpoint(path) as checkpoint:
        return read_model(checkpoint, device)


def model_contents(model: Model) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The records and the tensors of its checkpoint, once the steps so far have ended."""
    model.synchronize()
    described = records.describe_model(model.field, model.seed, model.active_levels)
    return described, {"params": Tensor.whole(model._weights.inference)}


def read_model(checkpoint: Checkpoint, device: Device) -> Model:
    arguments, active_levels = records.read_model_arguments(checkpoint)
    model = Model(**arguments, device=device)
    model.active_levels = active_levels
    checkpoint.read_into("params", Tensor.whole(model._weights.training))
    return model


def _check_shape(name: str, array: NDArray[Any], shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have {shape}")


def _check_host_result(out: NDArray[Any], shape: tuple[int, int]) -> None:
    if out.dtype != np.float32:
        raise TypeError(f"out has dtype {out.dtype}, but must have float32")
    _check_shape("out", out, shape)
    if not out.flags.writeable:
        raise ValueError("out is read-only, but receives a result")
