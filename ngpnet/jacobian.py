"""A field's values together with their derivatives by the input."""

from functools import cached_property
from typing import Any

from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.call import Call
from ngpnet._runtime.device import get_device
from ngpnet._runtime.field import Field, level_count
from ngpnet._runtime.program import Program
from ngpnet.batches import batch_rows
from ngpnet.plan import plan_jacobian
from ngpnet.plan.program import Binding


class Jacobian:
    """The pass behind `Model.jacobian`, for a field whose outputs and parameters are float32."""

    def __init__(self, field: Field) -> None:
        self._field = field

    def __call__(
        self, x: Any, params: DeviceArray, active_levels: int | None, stream: Any
    ) -> tuple[DeviceArray, DeviceArray]:
        field = self._field
        field._check_open()
        with Call(field.device, stream) as call:
            x = call.view("x", x)
            n = batch_rows(x.shape, field.n_input_dims)
            shape = (n, field.n_output_dims, field.n_input_dims)
            y = DeviceArray(shape[:2], "float32", field.device, pooled=True)
            dy_dx = DeviceArray(shape, "float32", field.device, pooled=True)
            bindings = {
                Binding.N: n,
                Binding.ACTIVE_LEVELS: level_count(active_levels),
                Binding.X: call.read("x", x, x.shape, "float32"),
                Binding.PARAMS: call.read("params", params, (field.n_params,), "float32"),
                Binding.Y: call.write("y", y, shape[:2], "float32"),
                Binding.DX: call.write("dy_dx", dy_dx, shape, "float32"),
            }
            if field.cpu is not None:
                field.cpu.jacobian(bindings)
            elif bindings[Binding.Y]:
                self._program.run(bindings, call.stream)
        return y, dy_dx

    @cached_property
    def _program(self) -> Program:
        device = get_device(self._field.device)
        return Program(plan_jacobian(self._field.spec, device.limits), device)
