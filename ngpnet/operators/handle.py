"""What the operators' handles share: a device, a stream, and a program for each kind of call."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ngpnet._runtime.call import Call
from ngpnet._runtime.device import Device, as_stream, get_device
from ngpnet._runtime.program import Program, load_kernels, workspace_bytes
from ngpnet._runtime.runner import claim_bytes
from ngpnet.passes import Passes, select_passes
from ngpnet.plan.program import Plan
from ngpnet.plan.request import Pass

if TYPE_CHECKING:
    from typing_extensions import Self

    from ngpnet._runtime.device import _StreamLike


class Handle(ABC):
    def __init__(self, device: Device | str | None, stream: _StreamLike) -> None:
        self._place = get_device(device)
        self.stream = as_stream(self._place, stream)
        self._plans: dict[Pass, Plan] = {}
        self._programs: dict[Pass, Program] = {}
        self._is_open = True

    @abstractmethod
    def _make_plan(self, request: Pass) -> Plan: ...

    @property
    def device(self) -> str:
        return self._place.name

    def prepare(self, passes: Passes = None) -> None:
        """Compiles now instead of at first use. `passes` is as for `Field.prepare`."""
        self._check_open()
        if plans := self._plans_for(passes):
            load_kernels(plans, self._place)

    def synchronize(self) -> None:
        """Returns when all work on `stream` has ended."""
        self._check_open()
        self.stream.synchronize()

    def close(self) -> None:
        """Refuses further calls. Work that is already enqueued still ends."""
        self._is_open = False
        self._plans, self._programs = {}, {}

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

    def _plan(self, request: Pass) -> Plan:
        if request not in self._plans:
            self._plans[request] = self._make_plan(request)
        return self._plans[request]

    def _plans_for(self, passes: Passes) -> list[Plan]:
        requests = select_passes(passes, can_save=False, has_params=True)
        return [self._plan(request) for request in requests if self._place.is_gpu]

    def _workspace_bytes(self, rows: int, passes: Passes) -> int:
        return max((workspace_bytes(plan, rows) for plan in self._plans_for(passes)), default=0)

    def _program(
        self, call: Call, request: Pass, rows: int, workspace: object
    ) -> tuple[Program, int]:
        """The loaded program, and the address of its workspace or 0."""
        plan = self._plan(request)
        if request not in self._programs:
            self._programs[request] = Program(plan, self._place)
        size = 0 if workspace is None else workspace_bytes(plan, rows)
        return self._programs[request], claim_bytes(call, "workspace", workspace, size)


def integer(name: str, value: Any, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not lowest <= operator.index(value) <= highest:
        raise ValueError(f"{name} is {value}, but must be from {lowest} to {highest}")
    return operator.index(value)


def integers(name: str, values: Any, lowest: int, highest: int) -> tuple[int, ...]:
    """`values` is a sequence, or an array of any library."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Iterable):
        raise TypeError(f"{name} must be a sequence of integers, not {type(listed).__name__}")
    return tuple(integer(f"{name}[{i}]", each, lowest, highest) for i, each in enumerate(listed))
