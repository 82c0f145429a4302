from collections.abc import Mapping
from typing import Any, Final, TypedDict

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from ngpnet._runtime.device import Device, Stream, _StreamLike
from ngpnet.layout import Block
from ngpnet.plan.request import FieldSpec
from ngpnet.variants import Passes

class _Options(TypedDict, total=False):
    n_fields: int
    row_limit: object
    saved: object
    workspace: object
    active_levels: int | None
    seed: int
    stream: _StreamLike

def field_count(n_fields: int, least: int = 0) -> int: ...
def level_count(active_levels: int | None) -> int: ...

class Field:
    n_input_dims: Final[int]
    n_output_dims: Final[int]
    n_params: Final[int]
    precision: Final[str]
    output_dtype: Final[str]
    param_dtype: Final[str]
    input_dtype: Final[str]
    device: Final[str]
    stream: Final[Stream]
    layout: Final[tuple[Block, ...]]
    spec: Final[FieldSpec]
    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int | None = None,
        encoding: Mapping[str, Any] | None = None,
        network: Mapping[str, Any] | None = None,
        *,
        precision: str = "float16",
        output_dtype: str = "float32",
        param_dtype: str = "float32",
        input_dtype: str = "float32",
        device: Device | str | None = None,
        stream: _StreamLike = None,
    ) -> None: ...
    def forward(
        self, n: int, x: object, params: object, y: object, **options: Unpack[_Options]
    ) -> None: ...
    def backward(
        self,
        n: int,
        x: object,
        params: object,
        dy: object,
        *,
        dx: object = None,
        dparams: object = None,
        accumulate: bool = False,
        **options: Unpack[_Options],
    ) -> None: ...
    def double_backward(
        self,
        n: int,
        x: object,
        params: object,
        dy: object,
        *,
        ddx: object = None,
        ddparams: object = None,
        dx: object = None,
        dparams: object = None,
        ddy: object = None,
        accumulate: bool = False,
        **options: Unpack[_Options],
    ) -> None: ...
    def triple_backward(
        self,
        n: int,
        x: object,
        params: object,
        dy: object,
        u: object,
        v: object,
        *,
        dx: object = None,
        dparams: object = None,
        ddy: object = None,
        accumulate: bool = False,
        **options: Unpack[_Options],
    ) -> None: ...
    def saved_bytes(self, n: int, n_fields: int = 1) -> int: ...
    def workspace_bytes(self, n: int, passes: Passes = None, *, n_fields: int = 1) -> int: ...
    def prepare(self, passes: Passes = None, *, wait: bool = True) -> None: ...
    def device_source(self, name: str) -> str: ...
    def device_shared_bytes(self, warps: int, *, ddparams: bool = False) -> int: ...
    def initial_params(self, seed: int = 1337) -> NDArray[np.float32]: ...
    def synchronize(self) -> None: ...
    def close(self) -> None: ...
    def _check_open(self) -> int: ...
    def __enter__(self) -> Field: ...
    def __exit__(self, *exception: object) -> None: ...
    @property
    def config(self) -> dict[str, Any]: ...
    @property
    def c_api(self) -> int: ...
