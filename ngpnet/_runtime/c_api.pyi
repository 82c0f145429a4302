from ngpnet._runtime.cpu import CpuField
from ngpnet._runtime.device import Device
from ngpnet.plan.request import FieldSpec

class CApi:
    def __init__(
        self, spec: FieldSpec, place: Device, cpu: CpuField | None, saved_per_tile: int
    ) -> None: ...
