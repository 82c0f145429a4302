"""The planner: from a field, a device's limits and a pass to a list of kernel launches."""

from ngpnet.plan.curvature import plan_hessian, plan_laplacian_gradient
from ngpnet.plan.passes import plan_gradient, plan_jacobian, plan_objective_gradient, plan_pass
from ngpnet.plan.saved import saved_bytes_per_tile, slope_bytes_per_tile

__all__ = [
    "plan_gradient",
    "plan_hessian",
    "plan_jacobian",
    "plan_laplacian_gradient",
    "plan_objective_gradient",
    "plan_pass",
    "saved_bytes_per_tile",
    "slope_bytes_per_tile",
]
