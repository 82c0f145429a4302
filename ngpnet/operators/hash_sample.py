"""StyleNeRF's hash grid: a bare grid encoding, run once for each item with that item's table."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ngpnet._runtime.call import Call
from ngpnet._runtime.cpu import CpuField
from ngpnet._runtime.device import Device
from ngpnet._runtime.program import Program
from ngpnet._runtime.runner import run_items, write_zeros
from ngpnet.config.limits import MAX_LEVELS, MAX_PARAMS, MAX_RESOLUTION
from ngpnet.operators.handle import Handle, integer, integers
from ngpnet.operators.hash_levels import hash_layout
from ngpnet.passes import Passes
from ngpnet.plan import plan_pass
from ngpnet.plan.program import Binding, Plan
from ngpnet.plan.request import FieldSpec, Pass

if TYPE_CHECKING:
    from ngpnet._runtime.device import _StreamLike

MOST_POINTS = 2**40  # in a call, so that no size in bytes overflows

_BINDINGS = {
    "x": Binding.X,
    "dx": Binding.DX,
    "ddx": Binding.DDX,
    "h": Binding.PARAMS,
    "dh": Binding.DPARAMS,
    "ddh": Binding.DDPARAMS,
    "y": Binding.Y,
    "dy": Binding.DY,
    "ddy": Binding.DDY,
}


class HashSample(Handle):
    """A multiresolution hash grid with a table for each item of a batch. It holds no tables.

    Each buffer of a pass is an integer pointer or an array, dense, row-major and float32:

    ==========  ==================================
    x, dx, ddx  [batch, n, n_input_dims]
    h, dh, ddh  [batch, offsets[-1], n_features]
    y, dy, ddy  [batch, n, n_levels * n_features]
    ==========  ==================================

    Results are overwritten; one that is None or 0 is not computed.

    Parameters
    ----------
    n_input_dims : {2, 3}
    n_features : {1, 2, 4, 8, 32}
    offsets : sequence of int
        Level `l` owns the rows of a table from `offsets[l]` up to `offsets[l + 1]`.
    beta, base_res : float, int
        Level `l` has the resolution `base_res * beta ** l`.
    mode : {"fast_hash", "grid_hash"}
    device, stream
        As for `Field`.
    """

    def __init__(
        self,
        n_input_dims: int,
        n_features: int,
        offsets: object,
        beta: float = 2,
        base_res: int = 16,
        mode: str = "fast_hash",
        *,
        device: Device | str | None = None,
        stream: _StreamLike = None,
    ) -> None:
        self.n_input_dims = integer("n_input_dims", n_input_dims, 2, 3)
        self.n_features = integer("n_features", n_features, 0, MAX_PARAMS)
        self.offsets = integers("offsets", offsets, 0, MAX_PARAMS)
        base_res = integer("base_res", base_res, 1, MAX_RESOLUTION)
        layout = hash_layout(self.n_input_dims, self.n_features, self.offsets, beta, base_res, mode)
        self.n_output_dims = layout.n_output_dims
        self.spec = FieldSpec(layout, "float32", "float32", "float32")
        super().__init__(device, stream)
        self._cpu = None if self._place.is_gpu else CpuField(self.spec)

    def forward(
        self,
        batch: int,
        n: int,
        x: object,
        h: object,
        y: object,
        *,
        workspace: object = None,
        stream: _StreamLike = None,
    ) -> None:
        """Writes the features at each item's points `x`, from that item's table `h`, to `y`."""
        self._run("forward", batch, n, {"x": x, "h": h}, {"y": y}, False, workspace, stream)

    def backward(
        self,
        batch: int,
        n: int,
        x: object,
        h: object,
        dy: object,
        *,
        dx: object = None,
        dh: object = None,
        accumulate: bool = False,
        workspace: object = None,
        stream: _StreamLike = None,
    ) -> None:
        """Writes the gradients of `<dy, y>` to `dx` and `dh`, or adds to `dh`."""
        inputs, results = {"x": x, "h": h, "dy": dy}, {"dx": dx, "dh": dh}
        self._run("backward", batch, n, inputs, results, accumulate, workspace, stream)

    def double_backward(
        self,
        batch: int,
        n: int,
        x: object,
        h: object,
        dy: object,
        *,
        ddx: object = None,
        ddh: object = None,
        dx: object = None,
        dh: object = None,
        ddy: object = None,
        accumulate: bool = False,
        workspace: object = None,
        stream: _StreamLike = None,
    ) -> None:
        """Differentiates `S = <ddx, backward's dx> + <ddh, backward's dh>`.

        Writes dS/dx to `dx`, dS/dh to `dh` and dS/d(dy) to `ddy`. `ddy` alone is the forward-mode
        derivative, and needs no `dy`.
        """
        inputs = {"x": x, "h": h, "dy": dy, "ddx": ddx, "ddh": ddh}
        results = {"dx": dx, "dh": dh, "ddy": ddy}
        self._run("double_backward", batch, n, inputs, results, accumulate, workspace, stream)

    def workspace_bytes(self, n: int, passes: Passes = None) -> int:
        """The size of a `workspace` that serves any batch of items of up to `n` points."""
        return self._workspace_bytes(integer("n", n, 0, MOST_POINTS), passes)

    def _make_plan(self, request: Pass) -> Plan:
        return plan_pass(self.spec, self._place.limits, request)

    def _run(
        self,
        name: str,
        batch: int,
        n: int,
        inputs: dict[str, object],
        results: dict[str, object],
        accumulate: bool,
        workspace: object,
        stream: _StreamLike,
    ) -> None:
        batch = integer("batch", batch, 0, MAX_PARAMS)
        n = integer("n", n, 0, MOST_POINTS // max(batch, 1))
        shapes = {  # by a buffer's last letter
            "x": (batch, n, self.n_input_dims),
            "h": (batch, self.offsets[-1], self.n_features),
            "y": (batch, n, self.n_output_dims),
        }
        with self._begin(stream) as call:
            found = {k: call.write(k, v, shapes[k[-1]], "float32") for k, v in results.items()}
            required = {"x", "h", "dy"} if found.get("dx") or found.get("dh") else {"x", "h"}
            for key, buffer in inputs.items():
                is_absent = buffer is None or (isinstance(buffer, int) and buffer == 0)
                if key in required or not is_absent:
                    found[key] = call.read(key, buffer, shapes[key[-1]], "float32")
            found = {key: address for key, address in found.items() if address}
            strides = {key: 4 * math.prod(shapes[key[-1]][1:]) for key in found}

            wanted = [key for key in results if key in found]
            has_direction = name != "double_backward" or "ddx" in found or "ddh" in found
            runs = bool(wanted) and n > 0 and has_direction
            for key in wanted:
                # No level owns the rows before offsets[0], so no kernel writes their gradient.
                is_unwritten = not runs or (key == "dh" and self.offsets[0] > 0)
                if is_unwritten and not (key == "dh" and accumulate):
                    write_zeros(call, found[key], batch * strides[key])
            if runs:
                request = Pass(
                    name, False, *(k in found for k in ("ddx", "ddh", "dx", "dh", "ddy"))
                )
                runner, scratch = self._runner(call, request, n, workspace)
                bindings = {
                    Binding.N: n,
                    Binding.ACCUMULATE: bool(accumulate),
                    Binding.ACTIVE_LEVELS: MAX_LEVELS,
                }
                bindings |= {_BINDINGS[key]: address for key, address in found.items()}
                steps = {_BINDINGS[key]: stride for key, stride in strides.items()}
                run_items(call, runner, name, batch, bindings, steps, scratch)

    def _runner(
        self, call: Call, request: Pass, n: int, workspace: object
    ) -> tuple[Program | CpuField, int]:
        return (self._cpu, 0) if self._cpu else self._program(call, request, n, workspace)
