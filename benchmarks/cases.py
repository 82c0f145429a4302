"""What is timed. Each kind of row is one subclass of `Case`, listed in `KINDS`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

import ngpnet
from benchmarks.workloads import ADAM, N_BATCHES, Floats, Workload


class WrongResultError(Exception):
    """The device and the CPU back end disagree, so a time would mean nothing."""


class Case(ABC):
    """Making one compiles its kernels and has the CPU work out what `check` expects.

    That is the slow part, and it may run on any thread.
    """

    kind: ClassVar[str]

    @classmethod
    def suits(cls, workload: Workload) -> bool:
        return True

    @abstractmethod
    def __init__(self, workload: Workload, device: str, precision: str = "float16") -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Runs the timed call on batch 0, then resets the parameters to their initial values."""

    @abstractmethod
    def call(self, index: int) -> None:
        """Enqueues the timed work for one batch."""


class Inference(Case):
    """`Field.forward` on pointers, with float16 parameters and float32 outputs."""

    kind = "inference"

    def __init__(self, workload: Workload, device: str, precision: str = "float16") -> None:
        self.n = workload.batch
        self.field = ngpnet.Field(
            *workload.field_arguments, precision=precision, param_dtype="float16", device=device
        )
        self.initial = self.field.initial_params()
        self.probe = _probe_params(self.field, self.initial, 2500).astype(np.float16)
        self.params = ngpnet.DeviceArray.from_numpy(self.probe, device=device)
        self.x = _upload(workload.x, device)
        self.y = ngpnet.DeviceArray((self.n, workload.n_output_dims), "float32", device=device)
        self.call(0)

        self.expected = np.empty((self.n, workload.n_output_dims), np.float32)
        with ngpnet.Field(*workload.field_arguments, device="cpu") as twin:
            twin.forward(self.n, workload.x(0), self.probe.astype(np.float32), self.expected)

    def check(self) -> None:
        self.params.copy_from(self.probe)
        self.y.copy_from(np.full_like(self.expected, np.nan))
        self.call(0)
        expect_close("y", self.y.numpy(), self.expected, 5e-3)
        self.params.copy_from(self.initial.astype(np.float16))

    def call(self, index: int) -> None:
        self.field.forward(self.n, self.x[index].ptr, self.params.ptr, self.y.ptr)


class Step(Case):
    """`Trainer.step` on pointers: forward, L2 loss, backward and Adam."""

    kind = "step"
    table_gain: ClassVar[float] = 2500
    eikonal_weight: ClassVar[float | None] = None

    def __init__(self, workload: Workload, device: str, precision: str = "float16") -> None:
        self.n = workload.batch
        self.model = ngpnet.Model(*workload.field_arguments, precision=precision, device=device)
        self.initial = self.model.get_params()
        self.probe = _probe_params(self.model.field, self.initial, self.table_gain)
        self.x, self.target = _upload(workload.x, device), _upload(workload.target, device)
        self.trainer = _trainer(self.model, self.initial)
        self.call(0)

        twin = _trainer(ngpnet.Model(*workload.field_arguments, device="cpu"), self.probe)
        loss = twin.gradient(workload.x(0), workload.target(0), eikonal_weights=self.eikonal_weight)
        self.expected_terms = loss.terms
        self.expected_dparams = twin.dparams.numpy()
        twin.apply()
        self.expected_descent = self._descent(twin.model)
        # A pre-activation within rounding of a ReLU's kink may take either slope.
        self.gradient_tolerance = 0.1 if "ReLU" in workload.network["activation"] else 0.01

    def check(self) -> None:
        trainer = _trainer(self.model, self.probe)
        x, target, weight = self.x[0].ptr, self.target[0].ptr, self.eikonal_weight
        trainer.gradient(x, target, eikonal_weights=weight, n=self.n)
        dparams = trainer.dparams.numpy()
        for name, offset, shape in self.model.field.layout:
            block = slice(offset, offset + np.prod(shape))
            ours, expected = dparams[block], self.expected_dparams[block]
            expect_close(f"the gradient of {name}", ours, expected, self.gradient_tolerance)
        terms = trainer.step(x, target, eikonal_weights=weight, n=self.n).terms
        expect_close("the loss", terms.value, self.expected_terms.value, 1e-3)
        eikonal = terms.eikonal, self.expected_terms.eikonal
        expect_close("the eikonal loss", *eikonal, self.gradient_tolerance)  # it is made of slopes
        expect_close("the update", self._descent(self.model), self.expected_descent, 0.02)
        self.trainer = _trainer(self.model, self.initial)

    def call(self, index: int) -> None:
        x, target = self.x[index].ptr, self.target[index].ptr
        self.trainer.step(x, target, eikonal_weights=self.eikonal_weight, n=self.n)

    def _descent(self, model: ngpnet.Model) -> float:
        """The loss's first-order change. Single updates differ where a gradient is near zero."""
        change = model.get_params() - self.probe
        return float(np.sum(change * self.expected_dparams, dtype=np.float64))


class Eikonal(Step):
    """A step whose loss also has 0.1 (|grad y| - 1)^2, for the fields with one output."""

    kind = "eikonal"
    table_gain = 50  # makes |grad y| about 1, so that neither term hides the other
    eikonal_weight = 0.1

    @classmethod
    def suits(cls, workload: Workload) -> bool:
        return workload.n_output_dims == 1


KINDS: dict[str, type[Case]] = {case.kind: case for case in (Inference, Step, Eikonal)}


def expect_close(what: str, ours: ArrayLike, expected: ArrayLike, tolerance: float) -> None:
    error = np.sqrt(np.sum(np.square(np.subtract(ours, expected), dtype=np.float64)))
    size = np.sqrt(np.sum(np.square(expected, dtype=np.float64)))
    expect_small(what, error, size, tolerance)


def expect_small(what: str, error: float, size: float, tolerance: float) -> None:
    if not error <= tolerance * size:
        raise WrongResultError(
            f"{what} is {error:.3g} away from the CPU's, whose norm is {size:.3g}; "
            f"the relative tolerance is {tolerance:g}"
        )


def _probe_params(field: ngpnet.Field, initial: Floats, gain: float) -> Floats:
    """Tables start so small that a wrong lookup would hardly show, so checks enlarge them."""
    probe = initial.copy()
    tables = [offset for name, offset, _ in field.layout if name.startswith("grid")]
    probe[min(tables, default=len(probe)) :] *= gain
    return probe


def _upload(batch: Callable[[int], Floats], device: str) -> list[ngpnet.DeviceArray]:
    return [ngpnet.DeviceArray.from_numpy(batch(i), device=device) for i in range(N_BATCHES)]


def _trainer(model: ngpnet.Model, params: Floats) -> ngpnet.Trainer:
    model.set_params(params)
    return ngpnet.Trainer(model, {"otype": "L2"}, {"otype": "Adam", **ADAM})
