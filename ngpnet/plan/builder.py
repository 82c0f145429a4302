"""The state of one schedule while it is being planned: its job, its scratch and its launches."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ngpnet.config.graphs import ENCODING
from ngpnet.layout.parts import Encoding, Layout
from ngpnet.plan.program import TILE_ROWS, Argument, Binding, Blocks, Launch, Schedule
from ngpnet.plan.request import DeviceLimits, FieldSpec
from ngpnet.plan.source import TYPE_BYTES, TYPE_NAMES
from ngpnet.rounding import divide_up, floor_power_of_two, round_up

ALIGNMENT = 256
SCRATCH_LIMIT = 992 * 2**20  # a little under the 1 GiB that is promised
CROWDED_MULTIPROCESSORS = 8  # that one of many fields is planned for
CROWDED_BLOCKS = 4  # on a multiprocessor, of a kernel whose block would otherwise have it alone
REGISTERS = 65536  # of a multiprocessor
RESERVED_BYTES = 1024  # of shared memory, which the driver adds to each block's
CROWDED_ROWS = 1024  # the fewest that repay such a field's block for copying the weights

Arguments = dict[str, Argument]

BATCH: Arguments = {
    "batch.rows": Argument(Binding.ROWS),
    "batch.first_row": Argument(Binding.FIRST_ROW),
    "batch.limit": Argument(Binding.ROW_LIMIT),
}


class _Placeholder(Argument):
    """Stands for what `Builder.repeat_with` will put in its place."""


OUTPUT = _Placeholder(Binding.ZERO)  # that `Upstream::One` picks
# Of a job with `planes`: the axis of each tangent, and where each part lies.
AXES: Sequence[Argument] = tuple(_Placeholder(Binding.X, tangent) for tangent in range(3))
RESULT_PARTS: Sequence[Argument] = tuple(_Placeholder(Binding.Y, part) for part in range(5))
UPSTREAM_PARTS: Sequence[Argument] = tuple(_Placeholder(Binding.DY, part) for part in range(5))


def constant(value: int) -> Argument:
    return Argument(Binding.ZERO, value)


def prefixed(prefix: str, arguments: Mapping[str, Argument]) -> Arguments:
    return {f"{prefix}.{member}": argument for member, argument in arguments.items()}


def rows_of(binding: Binding, width: int, dtype: str = "float32") -> Argument:
    """The chunk's part of one of the caller's `[n, width]` arrays."""
    return Argument(binding, per_row=width * TYPE_BYTES[dtype])


class _Growing(Argument):
    """An offset from the end of the fixed part, which is known only once all is reserved."""


@dataclass
class Scratch:
    """First what has a fixed size, then what grows with the rows."""

    _fixed: int = 0
    _slack: int = 0
    per_tile: int = 0
    saved_per_tile: int = 0  # what `per_tile` would also hold, but for what the caller saves

    @property
    def fixed(self) -> int:
        return self._fixed + self._slack

    def floats(self, count: int) -> Argument:
        """Its offset does not depend on the rows, so kernels can have it compiled in."""
        argument = Argument(Binding.SCRATCH, self._fixed)
        self._fixed += round_up(4 * count, ALIGNMENT)
        return argument

    def per_group(self, size: int, group_rows: int = TILE_ROWS) -> Argument:
        """`size` bytes for each group of rows, a last partial one included."""
        argument = _Growing(Binding.SCRATCH, self._slack, self.per_tile)
        self.per_tile += round_up(divide_up(size * TILE_ROWS, group_rows), ALIGNMENT)
        if group_rows > TILE_ROWS:
            self._slack += round_up(size, ALIGNMENT)
        return argument

    def array(self, dtype: str, width: int, *, scaled: bool = False) -> Argument:
        return self.per_group(tile_bytes(dtype, width, scaled=scaled))

    def settled(self, argument: Argument) -> Argument:
        if not isinstance(argument, _Growing):
            return argument
        return Argument(Binding.SCRATCH, self._fixed + argument.offset, argument.per_tile)


def tile_bytes(dtype: str, width: int, *, scaled: bool = False) -> int:
    """The size of one tile of the kernels' `TiledArray` or `ScaledArray`."""
    exponents = divide_up(width, 64) if scaled and dtype == "float16" else 0
    return (divide_up(width * TYPE_BYTES[dtype], 4) + exponents) * 4 * TILE_ROWS


def feature_columns(encoding: Encoding) -> list[int]:
    """Where each grid starts among the gathered features, and last their width."""
    return [0, *itertools.accumulate(round_up(grid.width, 2) for grid in encoding.grids)]


def working_precision(spec: FieldSpec, limits: DeviceLimits) -> str:
    """Cards before sm_80 cannot multiply bfloat16, and use float32 in its place."""
    lacks_type = spec.precision == "bfloat16" and limits.architecture < 80
    return "float32" if lacks_type else spec.precision


@dataclass(frozen=True)
class Sink:
    """Where finished gradients go; see kernels/sinks.cuh."""

    header: str  # only a kernel that needs it parses it
    type_name: str
    arguments: Mapping[str, Argument]
    found_inf: Argument | None = None  # a word to set beforehand if a gradient is not finite

    @property
    def is_optimizer(self) -> bool:
        return self.found_inf is not None

    @property
    def table_arguments(self) -> Arguments:
        """For a kernel that delivers only tables, and so needs no code for a network's weights."""
        return {k: v for k, v in self.arguments.items() if k != "optimizer.n_network_params"}

    @property
    def include(self) -> str:
        return f'#include "kernels/{self.header}.cuh"\n'


def gradient_sink() -> Sink:
    arguments = {
        "dparams": Argument(Binding.DPARAMS),
        "accumulate": Argument(Binding.ACCUMULATE),
        "is_later_chunk": Argument(Binding.FIRST_ROW),
    }
    return Sink("sinks", "GradientSink", arguments)


def optimizer_sink(root: str, optimizer: Mapping[str, Argument], found_inf: Argument) -> Sink:
    arguments = {
        "dparams": Argument(Binding.DPARAMS),
        "first_row": Argument(Binding.FIRST_ROW),
        "rows": Argument(Binding.ROWS),
        "batch_rows": Argument(Binding.N),
    }
    return Sink(
        "optimizer/optimizer_sink", f"OptimizerSink<{root}>", {**optimizer, **arguments}, found_inf
    )


def can_feed_optimizer(layout: Layout) -> bool:
    """It takes aligned groups of four, and relies on the network's kernels to set `found_inf`."""
    offsets = [level.offset for grid in layout.encoding.grids for level in grid.levels]
    for layer in layout.layers:
        offsets += [layer.weight_offset, layer.bias_offset or 0]
    only_layers = all(output.source.layer != ENCODING for output in layout.outputs)
    return only_layers and all(offset % 4 == 0 for offset in [*offsets, layout.n_params])


@dataclass(frozen=True)
class Job:
    """What a schedule computes. `upstream` and `loss` are enumerators of the kernels' `Head`."""

    result: Binding | None = None  # receives the outputs, or with tangents the outputs' tangents
    upstream: str = "None"
    loss: str = "L2"
    weighs: bool = False  # whether the loss has value weights
    ddx: bool = False
    ddparams: bool = False
    dx: bool = False
    dparams: bool = False
    saved: bool = False
    saved_slopes: bool = False
    sink: Sink = field(default_factory=gradient_sink)
    curved_tangents: int = 0  # see math/curved.cuh; they are U and V, unless there are `planes`
    # In a row of the heads' results and upstream, which then have all parts; see plan/curvature.py.
    planes: int = 0
    # Plans what makes the upstream from the results, between the two sweeps of a network.
    turn: Callable[[], None] | None = None

    @property
    def is_curved(self) -> bool:
        return self.curved_tangents > 0

    @property
    def parts(self) -> int:
        if self.is_curved:
            return self.curved_tangents + 2
        return 2 if self.ddx or self.ddparams else 1

    @property
    def reverses(self) -> bool:
        return self.dx or self.dparams


@dataclass(frozen=True)
class Partials:
    """Sums that a kernel's blocks leave for the join kernel; see `Run` in kernels/join.cuh."""

    first_param: int
    n_params: int
    at: int  # in floats, from the start of scratch
    stride: int
    shares: Blocks  # there is one for each of these
    n_features: int = 1
    level: int = -1


@dataclass
class Packing:
    """The launch that cuts the weights of all kernels that stream them; see plan/panels.py."""

    position: int = 0  # among the launches
    blocks: int = 0
    layers: list[str] = field(default_factory=list)  # their definitions


@dataclass
class Builder:
    spec: FieldSpec
    limits: DeviceLimits
    job: Job
    is_small: bool
    is_crowded: bool = False  # many fields fill the card together, so each needs few blocks
    scratch: Scratch = field(default_factory=Scratch)
    launches: list[Launch] = field(default_factory=list)
    partials: list[Partials] = field(default_factory=list)
    packing: Packing = field(default_factory=Packing)
    row_limits: list[int] = field(default_factory=list)  # that kernels set for a chunk
    layer_launches: Iterator[int] = field(default_factory=itertools.count)
    # For each head with a loss: a float for each warp, and their count, as if they were blocks.
    losses: list[tuple[Argument, Blocks]] = field(default_factory=list)

    @property
    def layout(self) -> Layout:
        return self.spec.layout

    @property
    def precision(self) -> str:
        return working_precision(self.spec, self.limits)

    @property
    def type_name(self) -> str:
        return TYPE_NAMES[self.precision]

    @property
    def type_bytes(self) -> int:
        return TYPE_BYTES[self.precision]

    @property
    def multiprocessors(self) -> int:
        """How many a launch should fill with one field's blocks."""
        return CROWDED_MULTIPROCESSORS if self.is_crowded else self.limits.multiprocessors

    def side_by_side(self, shared_bytes: int) -> int:
        """Into how many blocks to divide the threads of a multiprocessor.

        A field with few rows leaves a large block mostly waiting, so several fields share one.
        """
        fits = CROWDED_BLOCKS * (shared_bytes + RESERVED_BYTES) <= self.limits.shared_bytes
        return CROWDED_BLOCKS if self.is_crowded and fits else 1

    @property
    def has_wgmma(self) -> bool:
        """Without it, a product's weights pass through registers."""
        return self.limits.architecture == 90

    @property
    def may_share_card(self) -> bool:
        """Whether two launches can run side by side; see `make_launch`."""
        return self.limits.architecture == 90 and not self.is_small

    @property
    def may_stream(self) -> bool:
        """Whether weights can stream through shared memory, and there are rows to repay that."""
        fills_card = not (self.is_small or self.is_crowded)
        return self.limits.architecture >= 80 and self.type_bytes == 2 and fills_card

    def engine(self, *, whole_warpgroups: bool = True, teams: int = 1) -> str:
        return self.engine_for(self.precision, whole_warpgroups=whole_warpgroups, teams=teams)

    def engine_for(self, dtype: str, *, whole_warpgroups: bool = True, teams: int = 1) -> str:
        if dtype == "float32":
            return "SplitEngine" if self.limits.architecture >= 80 else "FloatEngine"
        if self.has_wgmma and whole_warpgroups:
            return f"WarpgroupEngine<{TYPE_NAMES[dtype]}>"
        return f"WarpEngine<{TYPE_NAMES[dtype]}{', true' if teams > 1 else ''}>"

    def doing(self, job: Job) -> "Builder":
        """A builder that adds another job's launches to the same schedule."""
        return replace(self, job=job)

    def keep_in_scratch(self, widths: Mapping[Binding, int]) -> None:
        """Makes private float32 arrays of these bindings, for all the launches so far."""
        places = {key: self.scratch.array("float32", width) for key, width in widths.items()}
        self.launches[:] = [
            _with_arguments(launch, lambda argument: places.get(argument.binding, argument))
            for launch in self.launches
        ]

    def repeat_for_each_output(self, first_launch: int) -> None:
        """The repeats share their kernels and their scratch, and differ only in `OUTPUT`."""
        outputs = range(self.layout.n_output_dims)
        self.repeat_with(first_launch, [{OUTPUT: constant(output)} for output in outputs])

    def repeat_with(
        self, first_launch: int, changes: Sequence[Mapping[Argument, Argument]]
    ) -> None:
        """Repeats the launches from that one on for each mapping, which replaces arguments."""

        def changed(launch: Launch, change: Mapping[Argument, Argument]) -> Launch:
            return _with_arguments(launch, lambda argument: change.get(argument, argument))

        launches = self.launches[first_launch:]
        self.launches[first_launch:] = [changed(e, change) for change in changes for e in launches]

    def schedule(self) -> Schedule:
        scratch, dims = self.scratch, (self.layout.n_input_dims, self.layout.n_output_dims)
        # Kernels index a chunk's elements with 32-bit integers.
        indexable = 2**30 // (math.prod(dims) if self.job.upstream == "One" else max(dims))
        room = max(SCRATCH_LIMIT - scratch.fixed, SCRATCH_LIMIT // 4)
        # `saved` counts, as it is indexed likewise, and as other chunks would round sums otherwise.
        affordable = room // max(scratch.per_tile + scratch.saved_per_tile, 1) * TILE_ROWS
        rows = floor_power_of_two(min(indexable, affordable, *self.row_limits))
        rows = min(self.limits.chunk_rows, rows)
        launches = tuple(_with_arguments(launch, scratch.settled) for launch in self.launches)
        return Schedule(launches, max(rows, TILE_ROWS), scratch.fixed, scratch.per_tile)


def _with_arguments(launch: Launch, change: Callable[[Argument], Argument]) -> Launch:
    return replace(launch, arguments=tuple(map(change, launch.arguments)))
