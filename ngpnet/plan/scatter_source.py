"""What the plans of a table gradient's kernels have in common; see scatter.cuh."""

from dataclasses import dataclass

from ngpnet.layout.parts import Grid
from ngpnet.plan.builder import BATCH, Arguments, Builder
from ngpnet.plan.encoding import describe_encoding, gradient_arguments, input_arguments, step_name
from ngpnet.plan.program import Argument, Binding
from ngpnet.plan.source import Constant, struct

EXCHANGE_BYTES = 128  # of shared memory, ahead of the sums, for the block's reductions
VAST_ENTRIES = 2**22  # of a level, far more than a batch touches


@dataclass(frozen=True)
class Scatter:
    builder: Builder
    grid: Grid
    gradients: list[Argument]

    @property
    def floating(self) -> bool:
        """Whether each slot has a unit of its own; see tile/integer_sums.cuh."""
        return self.builder.spec.precision == "float32"

    @property
    def is_updated(self) -> bool:
        """Not by the sink: sizes set the rounding, and a step's halves must have its bits."""
        return self.builder.job.upstream != "Given"

    @property
    def arguments(self) -> Arguments:
        arguments = BATCH | input_arguments(self.builder) | gradient_arguments(self.gradients)
        if self.grid.stochastic:
            arguments |= {"seed": Argument(Binding.SEED), "seed_offset": Argument(Binding.STATE)}
        return arguments

    def config(self, types: dict[str, str], functions: dict[str, str], **more: Constant) -> str:
        grid = step_name(self.builder.layout.encoding, self.grid)
        types = types | {"Encoding": "EncodingConfig", "Grid": grid}
        config = struct("Config", types, functions, floating=self.floating, **more)
        return f"{describe_encoding(self.builder, [self.grid])}\n{config}"
