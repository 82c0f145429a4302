"""Wide arrays beside thin layers, which no kernel need store.

A weight gradient makes them again (network/remade.cuh), or takes them as they are made.
"""

from ngpnet.config.graphs import ENCODING
from ngpnet.layout.parts import Layer
from ngpnet.plan.builder import Arguments, Builder, prefixed
from ngpnet.plan.descents import Chain
from ngpnet.plan.layers import Endpoint, activation_constants, describe_layer, padded
from ngpnet.plan.program import Argument, Binding
from ngpnet.plan.saved import goes_layer_by_layer
from ngpnet.plan.segments import LayerGroup, Mode, fit_segment
from ngpnet.plan.source import TYPE_NAMES
from ngpnet.plan.wiring import Run, pieces

THIN_INPUTS, THIN_OUTPUTS = 64, 16


def remade_gradients(builder: Builder, chains: list[Chain]) -> set[int]:
    """The layers whose gradient follows from that of a thin one, with which a descent starts."""
    layers = builder.layout.layers
    thin = (chain for chain in chains if padded(layers[chain[0]])[1] <= THIN_OUTPUTS)
    return {chain[1] for chain in thin} if builder.job.dparams else set()


def remakes_first_output(builder: Builder, chains: list[Chain], first: LayerGroup) -> bool:
    """Whether the first layer is thin, and only the second's weight gradient needs its output."""
    if not builder.job.dparams or first.shape or not any(1 in chain for chain in chains):
        return False
    pair = Run(builder.layout, (0, 1))
    is_chain = pair.is_whole_input(ENCODING, 0) and pair.feeds_next(0)
    is_fused = fit_segment(builder, pair.indices, Mode(encodes=first.mode.encodes))
    return is_chain and bool(is_fused) and padded(pair.layers[0])[0] <= THIN_INPUTS


def summing_sweep(builder: Builder, remade: set[int], first: LayerGroup) -> LayerGroup | None:
    """The whole way forward as one segment that also sums a thin last layer's weight gradient.

    That takes a loss. A backward must have the same bits with `saved`, which leaves no such sweep.
    `remade` has the `remade_gradients`.
    """
    indices = tuple(range(len(builder.layout.layers)))
    is_thin = len(indices) - 2 in remade
    is_wide = goes_layer_by_layer(builder.layout, builder.precision)
    would_spill = builder.limits.architecture > 90
    if builder.job.upstream != "Loss" or not (is_thin and is_wide) or would_spill:
        return None
    mode = Mode(encodes=first.mode.encodes, sums_last=True)
    shape = fit_segment(builder, indices, mode)
    return LayerGroup(indices, mode, shape) if shape else None


def remade_output(builder: Builder, thin: Layer, source: Endpoint) -> Endpoint:
    """`source` is the boundary that it reads."""
    return _remade(builder, thin, source, thin, {}, reverses=False)


def remade_gradient(builder: Builder, thin: Layer, source: Endpoint, before: Endpoint) -> Endpoint:
    """Stands for the boundary `before` the thin layer, whose own endpoint is `source`."""
    signs = {key: value for key, value in before.arguments.items() if key.startswith("signs.")}
    activated = builder.layout.layers[thin.sources[0].layer]
    return _remade(builder, thin, source, activated, signs, reverses=True)


def _remade(
    builder: Builder,
    thin: Layer,
    source: Endpoint,
    activated: Layer,
    signs: Arguments,
    *,
    reverses: bool,
) -> Endpoint:
    name = "Last" if reverses else "First"
    types = {
        "Engine": builder.engine(),
        "Param": TYPE_NAMES[builder.spec.param_dtype],
        "Layer": f"{name}Layer",
        "Source": f"{name}SourceEndpoint",
    }
    column_bytes = 2 * padded(thin)[reverses] + 4
    return Endpoint(
        "Remade",
        types,
        activation_constants(activated) | {"reverses": reverses, "column_bytes": column_bytes},
        {"params": Argument(Binding.PARAMS)} | prefixed("source", source.arguments) | signs,
        needs=(source.define(f"{name}Source"), describe_layer(f"{name}Layer", thin, pieces(thin))),
    )
