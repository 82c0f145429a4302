from collections.abc import Callable

SMALL_BYTES: int

class Scratch:
    def __init__(
        self,
        gpu: int,
        allocate: Callable[[int, int], int],
        deallocate: Callable[[int], None],
        enter_device: Callable[[int], int],
        leave_device: Callable[[int], int],
    ) -> None: ...
