"""An optimizer for weights that the caller owns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.device import as_stream, get_device
from ngpnet._runtime.field import Field, field_count
from ngpnet._runtime.optimizer_api import OptimizerApi
from ngpnet._runtime.updater import Updater
from ngpnet.checkpoints import FilePath, open_checkpoint, records, write_checkpoint
from ngpnet.config.keys import Keys
from ngpnet.optimizers import parse_optimizer
from ngpnet.optimizers.memory import Tensor
from ngpnet.weights import parameter_array

if TYPE_CHECKING:
    from ngpnet._runtime.device import _StreamLike


class Optimizer:
    """Moves a field's float32 weights by their gradient. It owns only its state.

    Parameters
    ----------
    field : Field
        Gives the layout of the weights, the device and the default stream.
    config : mapping, optional
        A tiny-cuda-nn config; by default Adam.
    n_fields : int
        For so many fields in one step. They share the learning rate, and nothing else.
    """

    _average: DeviceArray | None = None
    _api: OptimizerApi | None = None

    def __init__(
        self, field: Field, config: Mapping[str, Any] | None = None, n_fields: int = 1
    ) -> None:
        self._start(field, config, 0, field_count(n_fields, 1))
        if self._updater.root.averages:
            self._average = parameter_array(field, self.n_fields)
        self._state_is_written()

    @classmethod
    def _of_trainer(cls, field: Field, config: Mapping[str, Any] | None, seed: int) -> Optimizer:
        """Its state also holds the seed of the next batch, and the model holds its average."""
        optimizer = cls.__new__(cls)
        optimizer._start(field, config, seed, 1)
        return optimizer

    def _start(
        self, field: Field, config: Mapping[str, Any] | None, seed: int, n_fields: int
    ) -> None:
        if not isinstance(field, Field):
            raise TypeError(f"field must be an ngpnet.Field, not {type(field).__name__}")
        field._check_open()
        root = parse_optimizer({} if config is None else config)
        if field.n_params == 0:
            raise ValueError("the field has no parameters to train")
        self._layout, self._device, self._stream = field.spec.layout, field.device, field.stream
        self._updater = Updater(self._layout, root, seed, self._device, n_fields)

    def step(self, params: object, dparams: object, stream: _StreamLike = None) -> None:
        """Enqueues one update of `params`, unless `dparams` holds a NaN or an infinity.

        Both are float32 `[n_params]` or `[n_fields, n_params]`, as arrays or pointers. Of several
        fields, only those with such a gradient are left out.
        """
        self._updater.step(
            params, dparams, self._average, self._stream if stream is None else stream
        )

    def save(self, path: FilePath) -> None:
        """Writes its state, without the weights, atomically. Waits for the device."""
        described = records.describe_optimizer(self._updater.root, self.learning_rate, self._layout)
        self._wait()
        write_checkpoint(path, described, self._tensors())

    def load(self, path: FilePath) -> None:
        """Takes the state that an optimizer with this config and such a field has saved."""
        tensors = self._tensors()
        with open_checkpoint(path) as checkpoint:
            rate = records.read_optimizer_rate(checkpoint, self._updater.root, self._layout)
            for name, tensor in tensors.items():  # all first, so that a bad file changes nothing
                checkpoint.check_tensor(name, tensor.at.shape, tensor.at.dtype)
            self._wait()
            for name, tensor in tensors.items():
                checkpoint.read_into(name, tensor)
        self.learning_rate = rate
        self._state_is_written()

    @property
    def n_fields(self) -> int:
        """How many fields a step moves."""
        return self._updater.n_fields

    @property
    def learning_rate(self) -> float:
        """The rate before any ExponentialDecay; for a Composite, a factor on its children's.

        Setting it affects later steps, and later replays of captured ones.
        """
        return self._updater.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        keys = Keys({"learning_rate": rate}, "Optimizer")
        self._updater.learning_rate = keys.number("learning_rate", None, 0)

    @property
    def steps(self) -> Any:
        """The number of updates made; for several fields, an array. Waits for the device."""
        self._wait()
        return self._updater.memory.counter("steps")

    @property
    def skipped_steps(self) -> Any:
        """Likewise, the number of updates left out because their gradient was not finite."""
        self._wait()
        return self._updater.memory.counter("skipped_steps")

    @property
    def inference_params(self) -> DeviceArray | None:
        """The weights that Ema, Average or Lookahead keeps, from the first update on; else None.

        They are float32 `[n_params]`, or for several fields `[n_fields, n_params]`, and never move.
        """
        if self._average is None:
            return None
        fields = (self.n_fields,) if self.n_fields > 1 else ()
        return self._average._reshaped(*fields, self._layout.n_params)  # which the caller may close

    @property
    def c_api(self) -> int:
        """The address of its `NgpnetOptimizerApi`, which ngpnet.h declares. Compiles the step."""
        if self._api is None:
            self._api = OptimizerApi(self._updater, self._average)
        return self._api.address

    def _wait(self) -> None:
        """A step may be on any stream, in a graph, or from C."""
        get_device(self._device).synchronize()

    def _state_is_written(self) -> None:
        """That happened on the shared stream, which a step on pointers does not wait for."""
        as_stream(get_device(self._device), None).synchronize()

    def _tensors(self) -> dict[str, Tensor]:
        tensors = self._updater.memory.tensors()
        if self._average is not None:
            tensors["inference_params"] = Tensor.whole(self._average, self.n_fields)
        return tensors
