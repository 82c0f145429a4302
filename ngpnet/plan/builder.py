"""The state of one schedule while it is being planned: its job, its scratch and its launches."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ngpnet.layout.parts import Layout
from ngpnet.plan.program import TILE_ROWS, Argument, Blocks, Launch, Schedule, Slot
from ngpnet.plan.request import DeviceLimits, FieldSpec
from ngpnet.plan.scratch import Scratch
from ngpnet.plan.sinks import Sink, gradient_sink
from ngpnet.plan.source import TYPE_BYTES, TYPE_NAMES
from ngpnet.rounding import floor_power_of_two

SCRATCH_LIMIT = 992 * 2**20  # a little under the 1 GiB that is promised

Arguments = dict[str, Argument]

BATCH: Arguments = {
    "batch.rows": Argument(Slot.ROWS),
    "batch.first_row": Argument(Slot.FIRST_ROW),
    "batch.limit": Argument(Slot.ROW_LIMIT),
}


# Stands for the output that `Seed::One` picks, until `Builder.repeat_for_each_output` replaces it.
OUTPUT = Argument(Slot.ZERO)


def constant(value: int) -> Argument:
    return Argument(Slot.ZERO, value)


def prefixed(prefix: str, arguments: Mapping[str, Argument]) -> Arguments:
    return {f"{prefix}.{member}": argument for member, argument in arguments.items()}


def rows_of(slot: Slot, width: int, dtype: str = "float32") -> Argument:
    """The chunk's part of one of the caller's `[n, width]` arrays."""
    return Argument(slot, per_row=width * TYPE_BYTES[dtype])


@dataclass(frozen=True)
class Job:
    """What a schedule computes. `seed` and `loss` are enumerators of the kernels' `Head`."""

    result: Slot | None = None  # receives the outputs, or with tangents the outputs' tangents
    seed: str = "None"
    loss: str = "L2"
    weighs: bool = False  # whether the loss has value weights
    ddx: bool = False
    ddparams: bool = False
    dx: bool = False
    dparams: bool = False
    saved: bool = False
    sink: Sink = field(default_factory=gradient_sink)

    @property
    def parts(self) -> int:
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
class Builder:
    spec: FieldSpec
    limits: DeviceLimits
    job: Job
    is_small: bool
    scratch: Scratch = field(default_factory=Scratch)
    launches: list[Launch] = field(default_factory=list)
    partials: list[Partials] = field(default_factory=list)
    row_limits: list[int] = field(default_factory=list)  # that kernels set for a chunk
    layer_launches: Iterator[int] = field(default_factory=itertools.count)
    losses: tuple[Argument, Blocks] | None = None  # a float for each warp, counted like blocks

    @property
    def layout(self) -> Layout:
        return self.spec.layout

    @property
    def precision(self) -> str:
        """Cards before sm_80 cannot multiply bfloat16, and use float32 in its place."""
        lacks_type = self.spec.precision == "bfloat16" and self.limits.architecture < 80
        return "float32" if lacks_type else self.spec.precision

    @property
    def type_name(self) -> str:
        return TYPE_NAMES[self.precision]

    @property
    def type_bytes(self) -> int:
        return TYPE_BYTES[self.precision]

    @property
    def may_share_card(self) -> bool:
        """Whether two launches can run side by side; see `make_launch`."""
        return self.limits.architecture == 90 and not self.is_small

    def engine(self, *, whole_warpgroups: bool = True) -> str:
        if self.precision == "float32":
            return "FloatEngine"
        is_hopper = self.limits.architecture == 90 and whole_warpgroups
        return f"{'WarpgroupEngine' if is_hopper else 'WarpEngine'}<{self.type_name}>"

    def doing(self, job: Job) -> "Builder":
        """A builder that adds another job's launches to the same schedule."""
        return replace(self, job=job)

    def keep_in_scratch(self, widths: Mapping[Slot, int]) -> None:
        """Makes private float32 arrays of these slots, for all the launches so far."""
        places = {slot: self.scratch.planes("float32", width) for slot, width in widths.items()}
        self.launches[:] = [
            _with_arguments(launch, lambda argument: places.get(argument.slot, argument))
            for launch in self.launches
        ]

    def repeat_for_each_output(self, first_launch: int) -> None:
        """The repeats share their kernels and their scratch, and differ only in `OUTPUT`."""

        def for_output(launch: Launch, output: int) -> Launch:
            return _with_arguments(launch, lambda a: constant(output) if a is OUTPUT else a)

        self.launches[first_launch:] = [
            for_output(launch, output)
            for output in range(self.layout.n_output_dims)
            for launch in self.launches[first_launch:]
        ]

    def schedule(self) -> Schedule:
        scratch, dims = self.scratch, (self.layout.n_input_dims, self.layout.n_output_dims)
        # Kernels index a chunk's elements with 32-bit integers.
        indexable = 2**30 // (math.prod(dims) if self.job.seed == "One" else max(dims))
        room = max(SCRATCH_LIMIT - scratch.fixed, SCRATCH_LIMIT // 4)
        # `saved` counts, as it is indexed likewise, and as other chunks would round sums otherwise.
        affordable = room // max(scratch.per_tile + scratch.saved_per_tile, 1) * TILE_ROWS
        rows = floor_power_of_two(min(indexable, affordable, *self.row_limits))
        rows = min(self.limits.chunk_rows, rows)
        launches = tuple(_with_arguments(launch, scratch.settled) for launch in self.launches)
        return Schedule(launches, max(rows, TILE_ROWS), scratch.fixed, scratch.per_tile)


def _with_arguments(launch: Launch, change: Callable[[Argument], Argument]) -> Launch:
    return replace(launch, arguments=tuple(map(change, launch.arguments)))
