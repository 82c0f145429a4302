"""The matrix-free finite-element stencil of a voxel grid."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ngpnet._runtime.call import integer_in, is_array
from ngpnet._runtime.cpu import CpuStencil
from ngpnet._runtime.device import Device
from ngpnet._runtime.runner import Runner
from ngpnet.dtypes import dtype_name
from ngpnet.operators.handle import Operator, integers
from ngpnet.plan import feconv as plans
from ngpnet.plan.feconv import CHANNELS, MOST_ROWS, NODE_TYPES, STENCIL_POINTS
from ngpnet.plan.program import Binding
from ngpnet.variants import Buffer, Passes, pass_of

if TYPE_CHECKING:
    from ngpnet._runtime.device import _StreamLike

MOST_NODES = 2**31 - 1
DTYPES = ("float32", "float64")
FILTER_SHAPES = ((NODE_TYPES, 3, 3, STENCIL_POINTS), (NODE_TYPES, 9, STENCIL_POINTS))

_BINDINGS = (plans.INPUT, plans.TYPES, plans.COORDINATES, plans.FILTERS, plans.OUTPUT)
_FORWARD, _ADJOINT = False, True  # its two variants


class FeConv(Operator):
    """`V = K U` for six load cases, where K is given by a 27-point stencil at each node.

    Each buffer of a pass is an integer pointer or an array, dense and row-major:

    ======================  ================================  =======
    U, V, dU, dV, ddU, ddV  [batch, 18, *shape]               `dtype`
    H8types                 [batch, 1, *shape]                int32
    nodIdx                  [*shape, 27, 3]                   int32
    filters                 [256, 3, 3, 27] or [256, 9, 27]   `dtype`
    ======================  ================================  =======

    A neighbour outside the grid is skipped, and a node whose type is not from 0 to 255 has a row
    of zeros in K. `feconv_tables` builds the three tables.

    Parameters
    ----------
    shape : three ints
        The nodes along each axis, which is one more than the voxels.
    dtype : {"float32", "float64"}
    device, stream
        As for `Field`.
    """

    def __init__(
        self,
        shape: object,
        dtype: object = "float32",
        *,
        device: Device | str | None = None,
        stream: _StreamLike = None,
    ) -> None:
        self.shape = integers("shape", shape, 0, MOST_NODES)
        self.n_nodes = math.prod(self.shape)
        if len(self.shape) != 3 or self.n_nodes > MOST_NODES:
            raise ValueError(f"shape is {self.shape}, but needs three axes and under 2^31 nodes")
        self.dtype = dtype_name(dtype, "dtype", DTYPES)
        super().__init__(device, stream)
        sizes, real = self.shape, self.dtype
        self._runner = Runner(
            self._place,
            lambda limits, is_adjoint: plans.plan_feconv(
                sizes, real, limits.architecture, adjoint=is_adjoint
            ),
            lambda is_adjoint: CpuStencil(sizes, real, is_adjoint, _BINDINGS),
            {plans.OUTPUT: Buffer(CHANNELS, real, is_result=True)},
        )

    def forward(
        self,
        batch: int,
        U: object,
        H8types: object,
        nodIdx: object,
        filters: object,
        V: object,
        *,
        workspace: object = None,
        stream: _StreamLike = None,
    ) -> None:
        """Writes `K U` to `V`."""
        tables = H8types, nodIdx, filters
        self._run(_FORWARD, batch, ("U", U), tables, ("V", V), workspace, stream)

    def backward(
        self,
        batch: int,
        dV: object,
        H8types: object,
        nodIdx: object,
        filters: object,
        dU: object,
        *,
        workspace: object = None,
        stream: _StreamLike = None,
    ) -> None:
        """Writes the gradient of `<dV, V>` to `dU`: K's transpose times `dV`, for any tables."""
        tables = H8types, nodIdx, filters
        self._run(_ADJOINT, batch, ("dV", dV), tables, ("dU", dU), workspace, stream)

    def double_backward(
        self,
        batch: int,
        ddU: object,
        H8types: object,
        nodIdx: object,
        filters: object,
        ddV: object,
        *,
        workspace: object = None,
        stream: _StreamLike = None,
    ) -> None:
        """Writes the derivative of `<ddU, backward's dU>` by `dV` to `ddV`, which is `K ddU`."""
        tables = H8types, nodIdx, filters
        self._run(_FORWARD, batch, ("ddU", ddU), tables, ("ddV", ddV), workspace, stream)

    def workspace_bytes(self, passes: Passes = None) -> int:
        """The size of a `workspace` that serves any batch."""
        return self._runner.workspace_bytes(self._variants(passes), 0)

    def _variants(self, passes: Passes) -> set[bool]:
        return {pass_of(variant).name == "backward" for variant in super()._variants(passes)}

    def _run(
        self,
        is_adjoint: bool,
        batch: int,
        source: tuple[str, object],
        tables: tuple[object, object, object],
        result: tuple[str, object],
        workspace: object,
        stream: _StreamLike,
    ) -> None:
        batch = integer_in("batch", batch, 0, MOST_ROWS // max(self.n_nodes, 1))
        types, coordinates, filters = tables
        with self._begin(stream) as call:
            filter_shape: tuple[int, ...] = FILTER_SHAPES[0]
            if is_array(filters):
                filters = call.view("filters", filters)
                filter_shape = FILTER_SHAPES[len(filters.shape) == 3]
            addresses = (
                call.read(*source, (batch, CHANNELS, *self.shape), self.dtype),
                call.read("H8types", types, (batch, 1, *self.shape), "int32"),
                call.read("nodIdx", coordinates, (*self.shape, STENCIL_POINTS, 3), "int32"),
                call.read("filters", filters, filter_shape, self.dtype),
                call.write(*result, (batch, CHANNELS, *self.shape), self.dtype),
            )
            bindings = dict(zip(_BINDINGS, addresses, strict=True))
            bindings[Binding.N] = batch * self.n_nodes
            self._runner.run_variant(call, is_adjoint, bindings, workspace)
