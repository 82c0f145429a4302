from collections.abc import Callable
from typing import Any, Final

from ngpnet._runtime.runner import FieldRunner
from ngpnet.plan.request import FieldSpec

class TensorRunner:
    params_shape: Final[tuple[int, ...]]
    device: Final[Any]
    n_input_dims: Final[int]
    n_output_dims: Final[int]
    output_dtype: Final[Any]
    stream: Final[Callable[[], int | None]]
    def __init__(
        self,
        runner: FieldRunner,
        spec: FieldSpec,
        framework: Any,
        level_count: int,
        params_name: str,
        params_shape: tuple[int, ...],
        has_gaps: bool,
    ) -> None: ...
    def saved_bytes(self, n: int, has_slopes: bool = False) -> int: ...
    def forward(self, x: Any, params: Any, wanted: tuple[bool, ...]) -> tuple[Any, ...]: ...
    def backward(
        self,
        x: Any,
        params: Any,
        dy: Any,
        saved: Any,
        wanted: tuple[bool, ...],
        dparams: Any = None,
    ) -> tuple[Any, ...]: ...
    def double_backward(
        self,
        x: Any,
        params: Any,
        dy: Any,
        ddx: Any,
        ddparams: Any,
        saved: Any,
        wanted: tuple[bool, ...],
        dparams: Any = None,
        dy_tangent: Any = None,
    ) -> tuple[Any, ...]: ...
    def triple_backward(
        self, x: Any, params: Any, dy: Any, u: Any, v: Any, wanted: tuple[bool, ...]
    ) -> tuple[Any, ...]: ...
