import pytest

import ngpnet
from ngpnet.jit import Target, compile_kernel
from ngpnet.optimizers import parse_optimizer, plans
from ngpnet.plan.program import Binding
from ngpnet.plan.request import DeviceLimits
from tests.training.setups import FIELD


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])
def test_nvrtc_compiles_the_trainers_kernels(architecture):
    spec = ngpnet.Field(**FIELD, device="cpu").spec
    limits = DeviceLimits(architecture, multiprocessors=100, shared_bytes=65536, l2_bytes=2**22)
    apply = plans.plan_apply_half(spec.layout, limits, parse_optimizer({"beta2": 0.99999}))
    halves = plans.with_drawn_rows(
        plans.plan_gradient_half(apply), {Binding.X: 2, Binding.TARGET: 7}
    )
    step = plans.plan_step(spec, limits, "L2", parse_optimizer({}))
    kernels = {launch.kernel for launch in [*halves.large.launches, step.large.launches[-1]]}
    assert len(kernels) == 5
    for kernel in kernels:
        assert kernel.name.encode() in compile_kernel(kernel, Target(architecture))
