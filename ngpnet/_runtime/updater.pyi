from typing import Final, final

from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.device import Device, _StreamLike
from ngpnet.layout import Layout
from ngpnet.optimizers import Stage
from ngpnet.optimizers.memory import OptimizerMemory

@final
class Updater:
    root: Final[Stage]
    memory: Final[OptimizerMemory]
    n_params: Final[int]
    n_fields: Final[int]
    learning_rate: float
    def __init__(
        self, layout: Layout, root: Stage, seed: int, device: Device | str | None, n_fields: int = 1
    ) -> None: ...
    def step(
        self, params: object, dparams: object, average: DeviceArray | None, stream: _StreamLike
    ) -> None: ...
