"""What the kernels that evaluate math/objective.cuh share. `terms` are some of `TERM_NAMES`."""

from collections.abc import Sequence

from ngpnet.layout.parts import Layout
from ngpnet.plan.builder import BATCH, Arguments, Builder, prefixed, rows_of
from ngpnet.plan.encoding import ROW_THREADS
from ngpnet.plan.layers import weight_arguments
from ngpnet.plan.program import Argument, Binding, Blocks
from ngpnet.plan.source import make_launch, struct

SUM_THREADS = 1024


def objective_arguments(layout: Layout, terms: Sequence[str]) -> Arguments:
    n_inputs, n_outputs = layout.n_input_dims, layout.n_output_dims
    objective = {
        "target": rows_of(Binding.TARGET, n_outputs),
        "pdf": rows_of(Binding.PDF, n_outputs),
        "target_gradient": rows_of(Binding.TARGET_GRADIENT, n_outputs * n_inputs),
        "batch_rows": Argument(Binding.N),
    }
    if "laplacian" in terms:
        objective["target_laplacian"] = rows_of(Binding.TARGET_LAPLACIAN, n_outputs)
    for term in terms:
        objective |= prefixed(f"{term}_weights", weight_arguments(term))
    return prefixed("objective", objective)


def reserve_shares(builder: Builder, terms: Sequence[str]) -> Argument:
    """For a kernel with a thread for each row."""
    return builder.scratch.per_group(4 * len(terms), ROW_THREADS)


def plan_sum_of_shares(builder: Builder, terms: Sequence[str], shares: Arguments) -> None:
    config = struct("Config", threads=SUM_THREADS, rows_per_share=ROW_THREADS, n_terms=len(terms))
    builder.launches.append(
        make_launch(
            "terms",
            "SumTerms",
            config,
            BATCH | shares | {"terms": Argument(Binding.LOSS)},
            threads=SUM_THREADS,
            blocks=Blocks(fixed=1),
            shared_bytes=128,
        )
    )
