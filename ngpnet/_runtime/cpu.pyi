from collections.abc import Sequence

from ngpnet._runtime.program import Program
from ngpnet.layout import Layout
from ngpnet.optimizers.placement import Node
from ngpnet.plan.program import Binding
from ngpnet.plan.request import FieldSpec, Terms

class CpuPass(Program):
    def __init__(self, spec: FieldSpec, name: str) -> None: ...

class CpuUpdate(Program):
    def __init__(self, layout: Layout, root: Node) -> None: ...

class CpuLazyUpdate(Program):
    def __init__(self, n_tensors: int, buffers: Sequence[Binding]) -> None: ...

class CpuTraining(Program):
    def __init__(
        self,
        spec: FieldSpec,
        loss: str,
        terms: Terms,
        drawn_widths: dict[int, int],
        update: CpuUpdate | None,
    ) -> None: ...

class CpuStencil(Program):
    def __init__(
        self, shape: Sequence[int], dtype: str, adjoint: bool, buffers: Sequence[Binding]
    ) -> None: ...
