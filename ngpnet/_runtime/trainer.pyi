from collections.abc import Callable
from typing import Any

from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.field import Field
from ngpnet._runtime.program import Program
from ngpnet._runtime.updater import Updater
from ngpnet.plan.program import Plan
from ngpnet.plan.request import DeviceLimits
from ngpnet.terms import LossTerms
from ngpnet.weights import Weights

class Stepper:
    def __init__(
        self,
        field: Field,
        weights: Weights,
        dparams: DeviceArray,
        updater: Updater,
        make_plan: Callable[[DeviceLimits, Any], Plan],
        make_cpu_program: Callable[[Any], Program],
    ) -> None: ...
    def run_batch(
        self,
        updates: bool,
        x: object,
        target: object,
        pdf: object,
        options: tuple[object, ...],
        n: int | None,
        batch_size: int | None,
        active_levels: int | None,
        stream: object,
    ) -> Loss: ...
    def apply(self, stream: object) -> None: ...

class Loss:
    def __float__(self) -> float: ...
    @property
    def terms(self) -> LossTerms: ...
    @property
    def laplacian(self) -> float: ...
    def __format__(self, specification: str) -> str: ...
