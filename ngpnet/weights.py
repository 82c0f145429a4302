"""A model's weights on the device, which it shares with its trainers."""

import warnings

from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.device import get_device
from ngpnet._runtime.field import Field
from ngpnet.optimizers.state import capacity


class Weights:
    """Those that training moves, and those that calls use: one array, until there is an average."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self.training = self.inference = parameter_array(field)
        # Whether anyone else may know each one's address.
        self._has_lent_training = self._has_lent_inference = False
        # Set by a trainer that has put work where the device's shared stream does not wait for it.
        self.has_unordered_work = False

    def lend_training(self) -> DeviceArray:
        self._has_lent_training = True
        return self.training[:]  # so that closing it leaves ours open

    def lend_inference(self) -> DeviceArray:
        self._has_lent_inference = True
        return self.inference[:]

    def synchronize(self) -> None:
        if self.has_unordered_work:
            get_device(self._field.device).synchronize()
        self._field.stream.synchronize()  # which outlives a closed field, as the weights do

    def start_averaging(self) -> None:
        """Parts the two sets of weights, by moving one whose address nobody knows."""
        if self.inference is not self.training:
            return
        if self._has_lent_training and self._has_lent_inference:
            warnings.warn(
                "model.inference_params moves, as it shared its memory with model.params and this "
                "optimizer keeps an average. Arrays and pointers taken from it earlier now give "
                "the training weights: take it again, or make the trainer first",
                RuntimeWarning,
                stacklevel=3,
            )
        copy = parameter_array(self._field)
        self.synchronize()
        copy.copy_from(self.training)
        self.synchronize()
        if self._has_lent_training:
            self.inference = copy
        else:
            self.training = copy


def parameter_array(field: Field, n_fields: int = 1) -> DeviceArray:
    """Zeros, one for each parameter. The optimizer's kernels use some padding behind them."""
    size = n_fields * field.n_params
    return DeviceArray.zeros(capacity(size), "float32", field.device)[:size]
