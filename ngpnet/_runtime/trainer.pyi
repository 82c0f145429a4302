from collections.abc import Callable, Mapping

from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.cpu import CpuTrainer
from ngpnet.model import Model
from ngpnet.plan.program import Binding, Plan
from ngpnet.plan.request import Terms
from ngpnet.terms import LossTerms

class Stepper:
    def __init__(
        self,
        model: Model,
        dparams: DeviceArray,
        averages: bool,
        state: DeviceArray,
        arrays: DeviceArray,
        make_plan: Callable[[bool, bool, Terms, Mapping[Binding, int]], Plan],
        cpu: CpuTrainer | None,
    ) -> None: ...
    def run_batch(
        self,
        updates: bool,
        x: object,
        target: object,
        pdf: object,
        options: tuple[object, object, object, object],
        n: int | None,
        batch_size: int | None,
        active_levels: int | None,
        stream: object,
    ) -> Loss: ...
    def apply(self, stream: object) -> None: ...
    def set_learning_rate(self, rate: float) -> None: ...

class Loss:
    def __float__(self) -> float: ...
    @property
    def terms(self) -> LossTerms: ...
    def __format__(self, specification: str) -> str: ...
