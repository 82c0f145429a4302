"""An encoding, a network, or one followed by the other."""

from dataclasses import dataclass

import numpy as np

from tests.reference.encodings import build_encoding, evaluate_padded, named_parts, shifted
from tests.reference.network import Network

IMAGINARY_STEP = 1e-40
REAL_STEP = 1e-8


@dataclass(frozen=True)
class Options:
    active_levels: int | None
    round_positions: bool
    cells: dict | None = None  # evaluations that share it keep the first one's cells and roundings


class ReferenceField:
    """Takes `Field`'s four config arguments, and returns results rather than filling buffers.

    Positions within a grid are rounded to float32, as the format defines them. Finite differences
    need `round_positions=False`. `blocks` lists (name, slice) for each part of the parameters.
    """

    def __init__(
        self, n_input_dims, n_output_dims=None, encoding=None, network=None, round_positions=True
    ):
        self.n_input_dims, self.round_positions = n_input_dims, round_positions
        self.encoding = build_encoding(
            n_input_dims, {"otype": "Identity"} if encoding is None else encoding
        )
        if network is None:
            self.network, self.n_network_params, self.blocks = None, 0, []
            self.n_output_dims = self._encoded_width = self.encoding.width
        else:
            parts = named_parts(self.encoding)
            self.network = Network(self.encoding.width, n_output_dims, network, parts)
            self.n_network_params, self.blocks = self.network.n_params, list(self.network.blocks)
            self.n_output_dims, self._encoded_width = self.network.n_outputs, self.network.n_inputs
        self.blocks += [(k, shifted(s, self.n_network_params)) for k, s in self.encoding.blocks]
        self.n_params = self.n_network_params + self.encoding.n_params

    def forward(self, x, params, *, active_levels=None):
        return self._evaluate(x, params, active_levels)[0]

    def backward(self, x, params, dy, *, active_levels=None):
        """`dx` and `dparams`."""
        return self._evaluate(x, params, active_levels)[1](dy)

    def double_backward(self, x, params, dy, *, ddx=None, ddparams=None, active_levels=None):
        """`dx`, `dparams` and `ddy`: by symmetry, the derivatives of `backward` and `forward`."""
        y, pull_back = self._evaluate(_step(x, ddx), _step(params, ddparams), active_levels)
        return tuple(result.imag / IMAGINARY_STEP for result in (*pull_back(dy), y))

    def triple_backward(self, x, params, dy, u, v, *, active_levels=None):
        """`dx`, `dparams` and `ddy`: the central difference along `v` of the exact one along `u`.

        That is good to about 1e-8 of the latter, and a result that is all below this is zero.
        """
        x, v, cells = _widen(x), _widen(v), {}
        step = REAL_STEP / max(abs(v).max(initial=0), 1e-300)

        def along_u(offset):
            y, pull_back = self._evaluate(_step(x + offset * v, u), params, active_levels, cells)
            return [result.imag / IMAGINARY_STEP for result in (*pull_back(dy), y)]

        def slope(after, before):
            is_rounding = np.linalg.norm(after - before) <= 1e-14 * np.linalg.norm(after)
            return (after - before) / (2 * step) * (not is_rounding)

        self._evaluate(x, params, active_levels, cells)
        return tuple(map(slope, along_u(step), along_u(-step)))

    def kink_clearance(self, x, params, noise, *, active_levels=None):
        """How far each row is from a jump in the gradient; see `Network.kink_clearance`."""
        if not self.network or not self.network.has_kinks:
            return np.full(len(x), np.inf)
        encoded, _ = self._encode(_widen(x), params, active_levels)
        return self.network.kink_clearance(encoded, _widen(params[: self.n_network_params]), noise)

    def _encode(self, x, params, active_levels, cells=None):
        options = Options(active_levels, self.round_positions, cells)
        tables = params[self.n_network_params :]
        return evaluate_padded(self.encoding, self._encoded_width, x, tables, options)

    def _evaluate(self, x, params, active_levels, cells=None):
        x, params = _widen(x), _widen(params)
        params = params.astype(np.result_type(x, params))
        assert x.shape[1:] == (self.n_input_dims,) and params.shape == (self.n_params,)
        y, pull_encoding = self._encode(x, params, active_levels, cells)
        if self.network:
            y, pull_network = self.network.evaluate(y, params)

        def pull_back(dy):
            dparams, gradient = np.zeros_like(params), np.asarray(dy, x.dtype)
            if self.network:
                gradient = pull_network(gradient, dparams)
            return pull_encoding(gradient, dparams[self.n_network_params :]), dparams

        return y, pull_back


def _widen(values):
    return np.asarray(values, complex if np.iscomplexobj(values) else float)


def _step(values, direction):
    return _widen(values) + 1j * IMAGINARY_STEP * _widen(0 if direction is None else direction)
