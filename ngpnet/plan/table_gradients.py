"""Plans a grid's table gradient: small levels are summed directly, and large ones binned first."""

from ngpnet.layout.parts import Grid
from ngpnet.plan.binned_sums import binned_sums
from ngpnet.plan.builder import Builder
from ngpnet.plan.direct_sums import direct_sums, most_direct_entries
from ngpnet.plan.program import Argument
from ngpnet.plan.scatter_source import Scatter


def plan_table_gradient(builder: Builder, grid: Grid, gradients: list[Argument]) -> bool:
    """Returns whether its last launch is a binned sum, which leaves the join nothing to do."""
    scatter = Scatter(builder, grid, gradients)
    limit = most_direct_entries(scatter)
    direct = [i for i, level in enumerate(grid.levels) if level.size <= limit]
    binned = [i for i, level in enumerate(grid.levels) if level.size > limit]
    if direct and binned and builder.may_share_card:
        # Direct sums are bound by arithmetic and binned ones by memory, so they run side by side.
        first_bin, *others = binned_sums(scatter, binned, shares_card=True)
        rounds = (1 + len(others)) // 2
        beside = direct_sums(scatter, direct, levels_beside=len(binned) / rounds)
        builder.launches += [first_bin, beside, *others]
        return True
    if direct:
        builder.launches.append(direct_sums(scatter, direct))
    if binned:
        builder.launches += binned_sums(scatter, binned)
    return bool(binned)
