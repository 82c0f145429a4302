"""A field's passes on tensors, below autograd: PyTorch's memory and stream, our pointer calls."""

import json
from functools import cache, lru_cache

import torch
from torch import Tensor, float32

from ngpnet._runtime.field import Field
from ngpnet.plan.request import Pass
from ngpnet.torch.buffers import address, dense, scratch, stream_getter

Wanted = tuple[bool, ...]  # which of a pass's results to compute
Results = tuple[Tensor | None, ...]


class SharedField(Field):
    """A field that equal modules share, and with it the plans and the loaded kernels."""

    def close(self) -> None:
        """Has no effect, since other modules may be using the field."""


@cache
def field_for(config: str, device: torch.device) -> Field:
    """The field of a canonical config in JSON, which survives pickling and compile caches."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f'params is on "{device}", but must be on "cpu" or "cuda"')
    return SharedField(**json.loads(config), device=str(device))


class Passes:
    """Runs one field on one device. It also carries the settings of a call into its backward."""

    def __init__(
        self, config: str, device: torch.device, active_levels: int | None, third_order: str
    ) -> None:
        self.config, self.device = config, device
        self.active_levels, self.third_order = active_levels, third_order
        self.field = field = field_for(config, device)
        self.output_dtype: torch.dtype = getattr(torch, field.output_dtype)
        self.n_input_dims, self.n_output_dims = field.n_input_dims, field.n_output_dims
        self.params_shape = (field.n_params,)
        self._stream = stream_getter(device)
        self._is_stochastic = any(grid.stochastic for grid in field.spec.layout.encoding.grids)
        # A bound on the size of `saved`, without the rounding to tiles that a tracer would record.
        self._saved_fixed = field.saved_bytes(1)
        self._saved_per_row = field.saved_bytes(2**20 + 1) - self._saved_fixed >> 20
        # Without a network, the gradient of the tables does not read the features.
        self.gains_from_saved = bool(field.spec.layout.layers and self._saved_fixed)

    def forward(self, x: Tensor, params: Tensor, wanted: Wanted) -> Results:
        """`y`, and `saved` if it is wanted."""
        n, x, params = self._point(x, params)
        y, saved = self.new_outputs(n), self.new_saved(n) if wanted[1] else None
        workspace = scratch(_workspace_bytes(self.field, n, "forward", wanted[1]), self.device)
        self.field.forward(
            n,
            x.data_ptr(),
            params.data_ptr(),
            y.data_ptr(),
            saved=address(saved),
            workspace=address(workspace),
            active_levels=self.active_levels,
            stream=self._stream(),
        )
        return y, saved

    def backward(
        self, x: Tensor, params: Tensor, dy: Tensor, saved: Tensor | None, wanted: Wanted
    ) -> Results:
        """`dx` and `dparams`."""
        n, x, params = self._point(x, params)
        dy = dense("dy", dy, (n, self.n_output_dims), self.output_dtype, self.device)
        if saved is not None:
            size = self._saved_fixed + n * self._saved_per_row
            saved = dense("saved", saved, (size,), torch.uint8, self.device)
        dx, dparams = new_gradients(x, params, wanted)
        at_saved, at_dx, at_dparams = address(saved), address(dx), address(dparams)
        size = _workspace_bytes(
            self.field, n, "backward", at_saved != 0, False, False, at_dx != 0, at_dparams != 0
        )
        workspace = scratch(size, self.device)
        self.field.backward(
            n,
            x.data_ptr(),
            params.data_ptr(),
            dy.data_ptr(),
            dx=at_dx,
            dparams=at_dparams,
            saved=at_saved,
            workspace=address(workspace),
            active_levels=self.active_levels,
            seed=_draw_seed() if self._is_stochastic and at_dparams else 0,
            stream=self._stream(),
        )
        return dx, dparams

    def double_backward(
        self,
        x: Tensor,
        params: Tensor,
        dy: Tensor | None,
        ddx: Tensor | None,
        ddparams: Tensor | None,
        wanted: Wanted,
    ) -> Results:
        """`dx`, `dparams` and `ddy`."""
        n, x, params = self._point(x, params)
        if dy is not None:
            dy = dense("dy", dy, (n, self.n_output_dims), self.output_dtype, self.device)
        if ddx is not None:
            ddx = dense("ddx", ddx, x.shape, float32, self.device)
        if ddparams is not None:
            ddparams = dense("ddparams", ddparams, self.params_shape, float32, self.device)
        dx, dparams = new_gradients(x, params, wanted)
        ddy = self.new_outputs(n) if wanted[2] else None
        at_ddx, at_ddparams = address(ddx), address(ddparams)
        at_dx, at_dparams, at_ddy = address(dx), address(dparams), address(ddy)
        present = at_ddx != 0, at_ddparams != 0, at_dx != 0, at_dparams != 0, at_ddy != 0
        size = _workspace_bytes(self.field, n, "double_backward", False, *present)
        workspace = scratch(size, self.device)
        self.field.double_backward(
            n,
            x.data_ptr(),
            params.data_ptr(),
            address(dy),
            ddx=at_ddx,
            ddparams=at_ddparams,
            dx=at_dx,
            dparams=at_dparams,
            ddy=at_ddy,
            workspace=address(workspace),
            active_levels=self.active_levels,
            seed=_draw_seed() if self._is_stochastic and at_dparams else 0,
            stream=self._stream(),
        )
        return dx, dparams, ddy

    # A tracer calls these two as well, with a symbolic `n`.

    def new_outputs(self, n: int) -> Tensor:
        return torch.empty(n, self.n_output_dims, dtype=self.output_dtype, device=self.device)

    def new_saved(self, n: int) -> Tensor:
        size = self._saved_fixed + n * self._saved_per_row
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _point(self, x: Tensor, params: Tensor) -> tuple[int, Tensor, Tensor]:
        n = x.shape[0]
        x = dense("x", x, (n, self.n_input_dims), float32, self.device)
        return n, x, dense("params", params, self.params_shape, float32, self.device)


passes_for = lru_cache(maxsize=1024)(Passes)


def new_gradients(x: Tensor, params: Tensor, wanted: Wanted) -> Results:
    """For a dense `x` and `params`."""
    dx = torch.empty_like(x) if wanted[0] else None
    return dx, torch.empty_like(params) if wanted[1] else None


@lru_cache(maxsize=4096)
def _workspace_bytes(field: Field, n: int, *request: str | bool) -> int:
    """For the `Pass` with those members."""
    # Batches of rays differ at every step; eight sizes an octave keep them in the caches.
    coarseness = max(n.bit_length() - 4, 0)
    if (rounded := -(-n >> coarseness) << coarseness) != n:
        return _workspace_bytes(field, rounded, *request)
    return field.workspace_bytes(n, Pass(*request))  # type: ignore[arg-type]


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
