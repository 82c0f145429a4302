"""Fits a model's weights to data."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.cpu import CpuTraining, CpuUpdate
from ngpnet._runtime.device import get_device
from ngpnet._runtime.trainer import Loss, Stepper
from ngpnet.checkpoints import FilePath, open_checkpoint, records, write_checkpoint
from ngpnet.config import parse_loss
from ngpnet.config.keys import Keys
from ngpnet.config.losses import check_loss_fits
from ngpnet.model import Model, model_contents, read_model
from ngpnet.optimizer import Optimizer
from ngpnet.optimizers import Stage, plans
from ngpnet.optimizers.memory import Tensor
from ngpnet.optimizers.placement import Placement
from ngpnet.plan.program import Binding, Plan
from ngpnet.plan.request import DeviceLimits, FieldSpec, Terms
from ngpnet.weights import parameter_array

# Whether a call updates, its `Terms`, and the binding and width of each array whose rows are drawn.
StepVariant = tuple[bool, int, tuple[tuple[int, int], ...]]


class Trainer:
    """A loss and an optimizer for `model`. Its calls only enqueue work.

    Parameters
    ----------
    model : Model
    loss, optimizer : mapping, optional
        tiny-cuda-nn configs; by default L2 and Adam.
    seed : int, optional
        For drawn batches and stochastic interpolation; by default the model's.
    """

    def __init__(
        self,
        model: Model,
        loss: Mapping[str, Any] | None = None,
        optimizer: Mapping[str, Any] | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be an ngpnet.Model, not {type(model).__name__}")
        model.field._check_open()
        field, weights, device = model.field, model._weights, get_device(model.field.device)
        loss_name = "L2" if loss is None else parse_loss(loss)
        seed = Keys({"seed": model.seed if seed is None else seed}, "Trainer").integer(
            "seed", None, 0, 2**64 - 1
        )
        if field.n_params == 0:
            raise ValueError("the model has no parameters to train")
        check_loss_fits(loss_name, field.n_output_dims, on_gpu=device.is_gpu)

        self._model, self._loss_name = model, loss_name
        self._optimizer = Optimizer._of_trainer(field, optimizer, seed)
        self._updater = updater = self._optimizer._updater
        root = updater.root
        self._dparams = parameter_array(field)
        if root.averages:
            weights.start_averaging()
        for_gpu = partial(_make_plan, field.spec, loss_name, root)
        for_cpu = partial(_make_cpu_program, field.spec, loss_name, root)
        self._stepper = Stepper(field, weights, self._dparams, updater, for_gpu, for_cpu)

    def step(
        self,
        x: Any,
        target: Any = None,
        *,
        target_gradient: Any = None,
        target_laplacian: Any = None,
        value_weights: Any = None,
        gradient_weights: Any = None,
        eikonal_weights: Any = None,
        laplacian_weights: Any = None,
        n: int | None = None,
        batch_size: int | None = None,
        pdf: Any = None,
        stream: Any = None,
    ) -> Loss:
        """One update of the weights, which returns the loss before it.

        Parameters
        ----------
        x, target : array or pointer
            float32 `[n, n_input_dims]` and `[n, n_output_dims]`. NumPy arrays are converted and
            uploaded. `target` may be left out if there is a term on a derivative.
        target_gradient : array or pointer, optional
            `[n, n_output_dims, n_input_dims]`, or `[n, n_input_dims]` for one output. Adds the mean
            of `|grad y - target_gradient|^2`.
        value_weights, gradient_weights, eikonal_weights : number, array or pointer, optional
            Of the trainer's loss, of that term and of `(|grad y| - 1)^2`: one for all rows, or
            `[n]`. The first two are by default 1 if their target is given, and the last is 0. A
            weight of 0 ignores its target, even NaN.
        target_laplacian, laplacian_weights : optional
            `[n, n_output_dims]`, or `[n]` for one output, adds the mean of `(laplacian y -
            target_laplacian)^2`. Its weights are given like the others, and are by default 1.
        n : int, optional
            The number of rows; required if `x` is a pointer.
        batch_size : int, optional
            Train on this many rows, drawn on the device with replacement, instead of on all.
        pdf : array or pointer, optional
            Shaped like `target`. Each element's loss is divided by it.
        """
        weights = value_weights, gradient_weights, eikonal_weights, laplacian_weights
        terms = target_gradient, target_laplacian, *weights
        levels = self._model._active_levels
        return self._stepper.run_batch(True, x, target, pdf, terms, n, batch_size, levels, stream)

    def gradient(
        self,
        x: Any,
        target: Any = None,
        *,
        target_gradient: Any = None,
        target_laplacian: Any = None,
        value_weights: Any = None,
        gradient_weights: Any = None,
        eikonal_weights: Any = None,
        laplacian_weights: Any = None,
        n: int | None = None,
        batch_size: int | None = None,
        pdf: Any = None,
        stream: Any = None,
    ) -> Loss:
        """The first half of `step`: overwrites `dparams`, and leaves the weights alone."""
        weights = value_weights, gradient_weights, eikonal_weights, laplacian_weights
        terms = target_gradient, target_laplacian, *weights
        levels = self._model._active_levels
        return self._stepper.run_batch(False, x, target, pdf, terms, n, batch_size, levels, stream)

    def apply(self, *, stream: Any = None) -> None:
        """The second half of `step`: updates the weights from whatever `dparams` holds."""
        self._stepper.apply(stream)

    def save(self, path: FilePath) -> None:
        """Writes the model and all that training depends on, atomically. Waits for the steps."""
        described, tensors = model_contents(self._model)
        described["trainer"] = {
            "loss": {"otype": self._loss_name},
            "optimizer": self._updater.root.config,
            "learning_rate": self.learning_rate,
        }
        write_checkpoint(path, described, tensors | self._tensors())

    @classmethod
    def load(cls, path: FilePath, device: Any = None) -> "Trainer":
        """A trainer, with a model of its own, that continues where the saved one stopped."""
        device = get_device(device)  # first, because a bad one is no fault of the file's
        with open_checkpoint(path) as checkpoint:
            record = records.read_trainer_record(checkpoint)
            model = read_model(checkpoint, device)
            records.check_optimizer(checkpoint, record["optimizer"], model.field.spec.layout)
            trainer = cls(model, record["loss"], record["optimizer"])
            trainer.learning_rate = record["learning_rate"]
            for name, tensor in trainer._tensors().items():
                checkpoint.read_into(name, tensor)
        return trainer

    @property
    def model(self) -> Model:
        """The one whose weights it trains."""
        return self._model

    @property
    def dparams(self) -> DeviceArray:
        """The gradient between `gradient` and `apply`: float32 `[n_params]`, at a fixed address."""
        return self._dparams[:]  # so that closing it leaves ours open

    @property
    def learning_rate(self) -> float:
        """The rate before any ExponentialDecay; for a Composite, a factor on its children's.

        Setting it affects later updates, and later replays of captured ones.
        """
        return self._optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        rate = Keys({"learning_rate": rate}, "Trainer").number("learning_rate", None, 0)
        self._optimizer.learning_rate = rate

    @property
    def steps(self) -> int:
        """The number of updates made. Waits for them."""
        return self._counter("steps")

    @property
    def skipped_steps(self) -> int:
        """The number of updates left out because their gradient was not finite. Waits for them."""
        return self._counter("skipped_steps")

    def _counter(self, name: str) -> int:
        self._model.synchronize()
        return int(self._updater.memory.counter(name))

    def _tensors(self) -> dict[str, Tensor]:
        """What its checkpoint holds beyond a model's, whose `params` are the inference weights."""
        tensors = self._optimizer._tensors()
        if self._updater.root.averages:
            tensors["trainer.params"] = Tensor.whole(self._model._weights.training)
        return tensors


def _make_plan(
    spec: FieldSpec, loss: str, optimizer: Stage, limits: DeviceLimits, variant: StepVariant
) -> Plan:
    updates, terms, drawn = variant
    if updates:
        plan = plans.plan_step(spec, limits, loss, optimizer, Terms(terms))
    else:
        plan = plans.plan_gradient_half(plans.plan_terms(spec, limits, loss, Terms(terms)))
    widths = {Binding(binding): width for binding, width in drawn}
    return plans.with_drawn_rows(plan, widths) if widths else plan


def _make_cpu_program(
    spec: FieldSpec, loss: str, optimizer: Stage, variant: StepVariant
) -> CpuTraining:
    updates, terms, drawn = variant
    update = CpuUpdate(spec.layout, Placement(optimizer, spec.layout).root) if updates else None
    return CpuTraining(spec, loss, Terms(terms), dict(drawn), update)
