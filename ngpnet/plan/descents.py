"""Finds the chains of wide layers that a gradient passes in one kernel; see network/descent.cuh."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from ngpnet.config.graphs import ENCODING
from ngpnet.layout.parts import Layer, Layout
from ngpnet.plan.builder import Builder, prefixed
from ngpnet.plan.layers import Endpoint, describe_layer, head, padded, row_order
from ngpnet.plan.panels import Ring, plan_packing, rings_for
from ngpnet.plan.program import Argument, Binding, Blocks
from ngpnet.plan.saved import OUTPUT_TELLS_SLOPE, PIECEWISE_LINEAR
from ngpnet.plan.segments import EXCHANGE_BYTES, MOST_LAYERS, MOST_SMOOTH_LAYERS, wants_gradient
from ngpnet.plan.source import TYPE_NAMES, make_launch, numbered_types, struct
from ngpnet.plan.wiring import Run, outputs_of, pieces

Chain = tuple[int, ...]  # of layers, by falling indices

THREADS = 256
MOST_INPUTS, MOST_OUTPUTS = 256, 272  # whose sums and operand fill a thread's registers


def find_chains(builder: Builder, wide: Sequence[int]) -> list[Chain]:
    layout = builder.layout
    if not builder.may_stream or builder.job.parts > 1:
        return []
    network = Run(layout, tuple(range(len(layout.layers))))
    chains: list[Chain] = []
    for index in reversed(wide):
        if not _is_link(builder, network, index):
            continue
        is_next = chains and chains[-1][-1] == index + 1 and network.feeds_next(index)
        if is_next and _fits(builder, (*chains[-1], index)):
            chains[-1] += (index,)
        else:
            chains.append((index,))
    return [chain for chain in chains if len(chain) > 1]


def _is_link(builder: Builder, network: Run, index: int) -> bool:
    """Whether the layer alone gives a node its gradient, and a descent should make that."""
    layer = builder.layout.layers[index]
    node, (n_in, n_out) = layer.sources[0].layer, padded(layer)
    is_alone = network.readers[node] == [index] and not outputs_of(builder.layout, node)
    # A weight gradient reads the same outputs as a smooth slope, so those two stay together.
    suitable = PIECEWISE_LINEAR + (() if builder.job.dparams else OUTPUT_TELLS_SLOPE)
    return (
        is_alone
        and network.is_whole_input(node, index)
        and wants_gradient(builder, node)
        and _activation_before(builder.layout, layer) in suitable
        and n_in <= MOST_INPUTS
        and n_out <= MOST_OUTPUTS
    )


def _activation_before(layout: Layout, layer: Layer) -> str:
    node = layer.sources[0].layer
    return "None" if node == ENCODING else layout.layers[node].activation


def _fits(builder: Builder, chain: Chain) -> bool:
    """As in a segment, only layers with cheap slopes stream their weights."""
    layers = [builder.layout.layers[index] for index in chain]
    is_cheap = all(_activation_before(builder.layout, each) in PIECEWISE_LINEAR for each in layers)
    if is_cheap:
        return len(chain) <= MOST_LAYERS
    return len(chain) <= MOST_SMOOTH_LAYERS and not _ring(builder, layers)


def _weights_at(layers: Sequence[Layer]) -> list[int]:
    """Where each layer's would stay in shared memory, and last their end."""
    sizes = (2 * n_in * n_out for n_in, n_out in map(padded, layers))
    return list(accumulate(sizes, initial=EXCHANGE_BYTES))


def _ring(builder: Builder, layers: Sequence[Layer]) -> Ring | None:
    limit = builder.limits.shared_bytes
    if _weights_at(layers)[-1] <= limit:
        return None
    rings = rings_for(layers, EXCHANGE_BYTES, reverses=True)
    return next(ring for ring in rings if ring.end <= limit)


def reads_dy(builder: Builder, chain: Chain) -> bool:
    """Whether its first layer's head would only pass dy on, so that it can do that itself."""
    is_last = chain[0] == len(builder.layout.layers) - 1
    is_one_run = len(outputs_of(builder.layout, chain[0])) == 1
    return is_last and is_one_run and not head(builder, chain[0], []).needs_values


def plan_descent(builder: Builder, chain: Chain, ends: Sequence[Endpoint]) -> None:
    """`ends` has the first layer's own endpoint, and then the boundary that each layer reads."""
    layers = [replace(builder.layout.layers[index], bias_offset=None) for index in chain]
    (source, *targets), ring, weights_at = ends, _ring(builder, layers), _weights_at(layers)
    arguments = row_order(builder) | {"params": Argument(Binding.PARAMS)}
    arguments |= prefixed("source", source.arguments)
    if ring:
        arguments["panels"] = plan_packing(builder, ring)
    definitions, starts_from_dy = [source.define("Source")], reads_dy(builder, chain)
    for i, (layer, target) in enumerate(zip(layers, targets, strict=True)):
        is_new = i > 0 or starts_from_dy
        stores = builder.job.dparams and is_new and ends[i].holds_gradient
        place = {"depth": ring.depth(layer)} if ring else {"weights_at": weights_at[i]}
        types = {"Target": f"Target{i}Endpoint"}
        arguments |= prefixed(f"targets.at<{i}>()", target.arguments)
        definitions.append(target.define(f"Target{i}"))
        definitions.append(
            describe_layer(
                f"Layer{i}", layer, pieces(layer), types, stores_gradient=stores, **place
            )
        )
    types = {
        "Engine": builder.engine(teams=THREADS // 128),
        "Param": TYPE_NAMES[builder.spec.param_dtype],
        "Source": "SourceEndpoint",
        "Layers": numbered_types("Layer", len(layers)),
    }
    config = struct(
        "Config",
        types,
        parts=1,
        has_ddparams=False,
        reverses=True,
        threads=THREADS,
        reads_dy=starts_from_dy,
        streams=bool(ring),
        takes_turns=True,
        **(ring.constants if ring else {}),
    )
    builder.launches.append(
        make_launch(
            "network/descent",
            "Descent",
            "\n".join([*definitions, config]),
            arguments,
            threads=THREADS,
            blocks=Blocks(per_group=1, most=builder.multiprocessors),
            shared_bytes=ring.end if ring else weights_at[-1],
        )
    )
