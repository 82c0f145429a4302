"""What the planner hands to the executor: launches, as plain data.

Nothing here depends on the batch size. The executor cuts a batch into chunks of
`Schedule.chunk_rows` rows, and works out grids and addresses for each from the rules below.

Nor does it depend on the number of fields. A launch has its blocks once for each field, along the
grid's second axis, and each field has its own scratch and its own part of the caller's buffers.
"""

from dataclasses import dataclass
from enum import IntEnum

TILE_ROWS = 64


class Binding(IntEnum):
    """The 64-bit values from which kernel arguments are made."""

    # Set by the executor, for each chunk.
    ZERO = 0
    ROWS = 1  # in this chunk
    FIRST_ROW = 2  # of this chunk
    SCRATCH = 3  # 256-byte aligned
    # Set by the caller; 0 where absent.
    N = 4
    ROW_LIMIT = 5  # address of an int32 on the device: rows from there on are left out
    ACCUMULATE = 6
    ACTIVE_LEVELS = 7
    SEED = 8
    X = 9
    PARAMS = 10
    Y = 11
    DY = 12
    DDX = 13
    DDPARAMS = 14
    DX = 15
    DPARAMS = 16
    DDY = 17
    SAVED = 18  # 256-byte aligned
    TARGET = 19
    PDF = 20
    LOSS = 21
    STATE = 22  # the trainer's counters, rate and random state
    OPTIMIZER = 23  # the optimizer's per-parameter state
    INFERENCE_PARAMS = 24
    DATASET_ROWS = 25
    TARGET_GRADIENT = 26
    VALUE_WEIGHTS = 27
    GRADIENT_WEIGHTS = 28
    EIKONAL_WEIGHTS = 29
    VALUE_WEIGHT_BITS = 30  # of a float32 for all rows, where the binding of an array holds 0
    GRADIENT_WEIGHT_BITS = 31
    EIKONAL_WEIGHT_BITS = 32
    DY_TANGENT = 33  # adds `backward` of it to a `double_backward`, at no further cost
    N_FIELDS = 34  # a program takes 0 for 1
    LEARNING_RATE = 35  # address of the float32 that all fields' optimizers share
    U = 36
    V = 37
    HESSIAN = 38
    TARGET_LAPLACIAN = 39
    LAPLACIAN_WEIGHTS = 40
    LAPLACIAN_WEIGHT_BITS = 41
    SLOPES = 42  # goes with SAVED; 256-byte aligned


@dataclass(frozen=True)
class Argument:
    """`binding + offset + per_tile * (the chunk's tiles) + per_row * (the chunk's first row)`.

    A caller's binding that holds 0 gives 0, so that an absent buffer stays null. If it
    `is_on_host`, that sum is an address in the host's memory, and the argument is the word there.
    """

    binding: Binding
    offset: int = 0
    per_tile: int = 0
    per_row: int = 0
    is_on_host: bool = False


@dataclass(frozen=True)
class Kernel:
    """A translation unit with one entry point, which takes its arguments as one `Words<N>`."""

    name: str
    source: str
    threads: int
    shared_bytes: int = 0


@dataclass(frozen=True)
class Blocks:
    """`min(most, fixed + per_group * ceil(rows / group_rows))` blocks; none skips the launch.

    With `doubles_from`, the number of groups is that, doubled until they hold the rows.
    """

    fixed: int = 0
    per_group: int = 0
    group_rows: int = TILE_ROWS
    most: int = 2**31 - 1
    doubles_from: int = 0


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: Blocks
    arguments: tuple[Argument, ...]
    last_chunk_only: bool = False
    # The kernel itself waits for its predecessor where it must, so it may start before that ends.
    # Not if that was skipped: it might then run beside another call's kernel.
    starts_early: bool = False


@dataclass(frozen=True)
class Schedule:
    """The launches for one chunk. A batch of no rows is one chunk of no rows."""

    launches: tuple[Launch, ...]
    chunk_rows: int  # a multiple of TILE_ROWS
    scratch_fixed: int = 0
    scratch_per_tile: int = 0


@dataclass(frozen=True)
class Plan:
    """A batch of up to `small_rows` rows runs `small`, and any other `large`.

    Small batches of `crowd` fields or more run `crowded`, if there is one.
    """

    large: Schedule
    small: Schedule | None = None
    small_rows: int = 0
    crowded: Schedule | None = None
    crowd: int = 0

    @property
    def schedules(self) -> list[Schedule]:
        return [each for each in (self.small, self.large, self.crowded) if each]
