from typing import final

from ngpnet._runtime.device import Device, _StreamLike
from ngpnet.plan.program import Binding, Plan

class Program:
    def run(
        self, values: dict[Binding, int], stream: _StreamLike = None, workspace: int = 0
    ) -> None: ...
    def workspace_bytes(self, n: int, n_fields: int = 1) -> int: ...

@final
class GpuProgram(Program):
    def __init__(self, plan: Plan, device: Device | str | None) -> None: ...
