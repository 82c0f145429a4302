from collections.abc import Sequence
from typing import Any, Final

from numpy.typing import ArrayLike, NDArray

from ngpnet._runtime.call import View
from ngpnet._runtime.device import Device, _StreamLike

class DeviceArray(View):
    dtype: Final[Any]
    ndim: Final[int]
    size: Final[int]
    def __init__(
        self,
        shape: int | Sequence[int],
        dtype: Any = "float32",
        device: Device | str | None = None,
        *,
        pooled: bool = False,
    ) -> None: ...
    @staticmethod
    def from_numpy(
        array: ArrayLike, device: Device | str | None = None, *, dtype: Any = None
    ) -> DeviceArray: ...
    @staticmethod
    def zeros(
        shape: int | Sequence[int], dtype: Any = "float32", device: Device | str | None = None
    ) -> DeviceArray: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice) -> DeviceArray: ...
    def copy_from(self, source: object, *, stream: _StreamLike = None) -> None: ...
    def numpy(self) -> NDArray[Any]: ...
    def close(self) -> None: ...
    def __enter__(self) -> DeviceArray: ...
    def __exit__(self, *exception: object) -> None: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
