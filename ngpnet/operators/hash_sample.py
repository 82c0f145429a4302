"""StyleNeRF's hash grid: a bare grid encoding, with a field for each item."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ngpnet._runtime.call import integer_in
from ngpnet._runtime.device import Device
from ngpnet._runtime.runner import FieldRunner
from ngpnet.config.limits import MAX_LEVELS, MAX_PARAMS, MAX_RESOLUTION
from ngpnet.operators.handle import Operator, integers
from ngpnet.operators.hash_levels import hash_layout
from ngpnet.plan.program import Binding
from ngpnet.plan.request import FieldSpec
from ngpnet.variants import Passes

if TYPE_CHECKING:
    from ngpnet._runtime.device import _StreamLike

MOST_POINTS = 2**40  # in a call, so that no size in bytes overflows

_BUFFERS = ("x", "dx", "ddx", "h", "dh", "ddh", "y", "dy", "ddy")
_BINDINGS = {name: Binding[name.replace("h", "params").upper()] for name in _BUFFERS}


class HashSample(Operator):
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

    _runner: FieldRunner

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
        self.n_input_dims = integer_in("n_input_dims", n_input_dims, 2, 3)
        self.n_features = integer_in("n_features", n_features, 0, MAX_PARAMS)
        self.offsets = integers("offsets", offsets, 0, MAX_PARAMS)
        base_res = integer_in("base_res", base_res, 1, MAX_RESOLUTION)
        layout = hash_layout(self.n_input_dims, self.n_features, self.offsets, beta, base_res, mode)
        self.n_output_dims = layout.n_output_dims
        self.spec = FieldSpec(layout, "float32", "float32", "float32")
        super().__init__(device, stream)
        self._runner = FieldRunner(self._place, self.spec)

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

    def workspace_bytes(self, n: int, passes: Passes = None, *, batch: int = MAX_PARAMS) -> int:
        """The size of a `workspace` that serves up to `batch` items of up to `n` points."""
        n = integer_in("n", n, 0, MOST_POINTS)
        batch = integer_in("batch", batch, 0, MAX_PARAMS)
        return self._runner.workspace_bytes(self._variants(passes), n, batch)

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
        batch = integer_in("batch", batch, 0, MAX_PARAMS)
        n = integer_in("n", n, 0, MOST_POINTS // max(batch, 1))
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
            bindings = {_BINDINGS[key]: address for key, address in found.items()}
            bindings |= {Binding.N: n, Binding.N_FIELDS: batch, Binding.ACTIVE_LEVELS: MAX_LEVELS}
            bindings[Binding.ACCUMULATE] = bool(accumulate)
            # No level owns the rows before offsets[0]. A pass on no points zeroes their gradient.
            if self.offsets[0] > 0 and found.get("dh") and not accumulate:
                gradient = {Binding.DPARAMS: found["dh"], Binding.N_FIELDS: batch}
                self._runner.run_named(call, name, gradient, None)
            self._runner.run_named(call, name, bindings, workspace)
