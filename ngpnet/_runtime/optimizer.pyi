from typing import Final, final

from ngpnet._runtime.call import Call
from ngpnet._runtime.device import Device
from ngpnet.layout import Layout
from ngpnet.optimizers import Stage
from ngpnet.optimizers.memory import OptimizerMemory

@final
class Optimizer:
    root: Final[Stage]
    memory: Final[OptimizerMemory]
    learning_rate: float
    def __init__(
        self, layout: Layout, root: Stage, seed: int, device: Device | str | None
    ) -> None: ...
    def step(self, call: Call, params: int, dparams: int, inference: int) -> None: ...
