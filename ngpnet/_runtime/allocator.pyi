from collections.abc import Callable
from typing import Any

MOST_SMALL_BYTES: int

class Allocator:
    def __init__(
        self,
        gpu: int,
        empty_strided: Callable[[tuple[int, ...], tuple[int, ...], Any], Any],
        allocate: Callable[[int, int], int],
        deallocate: Callable[[int], None],
        enter_device: Callable[[int], int],
        leave_device: Callable[[int], int],
    ) -> None: ...
    @property
    def gpu(self) -> int: ...
