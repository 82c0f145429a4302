from ngpnet._runtime.call import Call
from ngpnet._runtime.cpu import CpuField
from ngpnet._runtime.program import Program
from ngpnet.plan.program import Binding

def claim_bytes(call: Call, name: str, buffer: object, size: int) -> int: ...
def write_zeros(call: Call, address: int, size: int) -> None: ...
def run_items(
    call: Call,
    runner: Program | CpuField,
    name: str,
    n_items: int,
    first: dict[Binding, int],
    strides: dict[Binding, int],
    workspace: int,
) -> None: ...
