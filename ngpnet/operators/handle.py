"""What the operators' handles share: a device, a stream and a runner."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ngpnet._runtime.call import Call, integer_in
from ngpnet._runtime.device import Device, as_stream, get_device
from ngpnet._runtime.runner import Runner
from ngpnet.variants import Passes, select_variants

if TYPE_CHECKING:
    from typing_extensions import Self

    from ngpnet._runtime.device import _StreamLike


class Operator:
    _runner: Runner

    def __init__(self, device: Device | str | None, stream: _StreamLike) -> None:
        self._place = get_device(device)
        self.stream = as_stream(self._place, stream)
        self._is_open = True

    @property
    def device(self) -> str:
        """Its name: "cpu" or "cuda:N"."""
        return self._place.name

    def prepare(self, passes: Passes = None) -> None:
        """Compiles now instead of at first use. `passes` is as for `Field.prepare`."""
        self._check_open()
        self._runner.prepare(self._variants(passes))

    def synchronize(self) -> None:
        """Returns when all work on `stream` has ended."""
        self._check_open()
        self.stream.synchronize()

    def close(self) -> None:
        """Refuses further calls. Work that is already enqueued still ends."""
        self._is_open = False
        self._runner.forget()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if not self._is_open:
            raise ValueError(f"the {type(self).__name__} is closed")

    def _begin(self, stream: _StreamLike) -> Call:
        self._check_open()
        return Call(self._place, self.stream if stream is None else stream)

    def _variants(self, passes: Passes) -> Iterable[int]:
        return select_variants(passes, can_save=False, has_params=True)


def integers(name: str, values: Any, lowest: int, highest: int) -> tuple[int, ...]:
    """`values` is a sequence, or an array of any library."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Iterable):
        raise TypeError(f"{name} must be a sequence of integers, not {type(listed).__name__}")
    return tuple(integer_in(f"{name}[{i}]", each, lowest, highest) for i, each in enumerate(listed))
