from ngpnet._runtime.field import Field
from ngpnet.optimizers.placement import Node
from ngpnet.plan.program import Binding
from ngpnet.plan.request import FieldSpec

ACTIVATIONS: tuple[str, ...]
DTYPES: tuple[str, ...]
FORMULA_KINDS: tuple[str, ...]
HASHES: tuple[str, ...]
INTERPOLATIONS: tuple[str, ...]
LOSSES: tuple[str, ...]

class CpuField:
    def __init__(self, spec: FieldSpec) -> None: ...
    def jacobian(self, bindings: dict[Binding, int]) -> None: ...

class CpuTrainer:
    def __init__(self, field: Field, loss: str, optimizer: Node) -> None: ...

def apply_stencil(
    dtype: str, adjoint: bool, shape: tuple[int, ...], n_items: int, addresses: tuple[int, ...]
) -> None: ...
