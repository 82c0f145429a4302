from collections.abc import Callable, Hashable, Iterable
from typing import Any, final

from ngpnet._runtime.call import Call
from ngpnet._runtime.device import Device
from ngpnet._runtime.program import Program
from ngpnet.plan.program import Binding, Plan
from ngpnet.plan.request import DeviceLimits, FieldSpec
from ngpnet.variants import Buffer

class Runner:
    def __init__(
        self,
        device: Device | str | None,
        make_plan: Callable[[DeviceLimits, Any], Plan],
        make_cpu_program: Callable[[Any], Program],
        buffers: dict[Binding, Buffer],
    ) -> None: ...
    def prepare(self, variants: Iterable[Hashable]) -> list[Program]: ...
    def compile_ahead(self, variants: Iterable[Hashable]) -> None: ...
    def workspace_bytes(self, variants: Iterable[Hashable], n: int, n_fields: int = 1) -> int: ...
    def forget(self) -> None: ...
    def run_variant(
        self, call: Call, variant: Hashable, values: dict[Binding, int], workspace: object = None
    ) -> None: ...

@final
class FieldRunner(Runner):
    def __init__(self, device: Device | str | None, spec: FieldSpec) -> None: ...
    def run_named(
        self, call: Call, name: str, values: dict[Binding, int], workspace: object
    ) -> None: ...
