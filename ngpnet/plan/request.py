"""What a plan is a function of."""

from dataclasses import dataclass
from enum import IntEnum

from ngpnet.layout.parts import Layout


@dataclass(frozen=True)
class DeviceLimits:
    architecture: int  # 75 for sm_75
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    l2_bytes: int
    chunk_rows: int = 2**20  # the longest chunk that a plan may choose

    @property
    def may_start_early(self) -> bool:
        """Whether a kernel's blocks may start while its predecessor runs."""
        return self.architecture >= 90


@dataclass(frozen=True)
class FieldSpec:
    """The four types are each "float16", "bfloat16" or "float32"."""

    layout: Layout
    precision: str
    output_dtype: str
    param_dtype: str
    input_dtype: str = "float32"


@dataclass(frozen=True)
class Pass:
    """A call, and which of its optional buffers are present."""

    name: str  # forward, backward, double_backward, triple_backward
    saved: bool = False
    ddx: bool = False
    ddparams: bool = False
    dx: bool = False
    dparams: bool = False
    ddy: bool = False
    slopes: bool = False  # the grids', which only the PyTorch adapter keeps beside `saved`


TERM_NAMES = ("value", "gradient", "eikonal", "laplacian")


class Terms(IntEnum):
    """Which parts of math/objective.cuh a training step has."""

    VALUE = 0
    WEIGHTED_VALUE = 1
    ALL = 2  # of those on values and gradients
    LAPLACIAN = 3  # and those
