"""A layer's numbers stay in registers. A few spills are cheap, but a whole tile's are not."""

import re

import pytest

from ngpnet import jit
from ngpnet.config import parse_field
from ngpnet.layout import build_layout
from ngpnet.optimizers.lazy_adam import FEW_TENSORS, TENSORS_PER_LAUNCH, plan_lazy_update
from ngpnet.plan import plan_pass
from ngpnet.plan.request import FieldSpec, Pass
from tests.field.cases import mlp
from tests.plan.test_compiles import CARDS

TILE_BYTES = 256  # a thread's share of 16 rows by 128 floats


@pytest.mark.parametrize(
    ("network", "precision", "saved"),
    [
        pytest.param(mlp(64, 3, "Sine"), "float16", False, id="sines"),
        pytest.param(mlp(128, 2, "SiLU"), "float16", False, id="activation_and_slope"),
        pytest.param(mlp(256, 1, "Softplus"), "float32", True, id="fetched_operands"),
    ],
)
def test_no_tile_lies_in_local_memory_at_second_order(network, precision, saved):
    layout = build_layout(parse_field(3, 1, None, network))
    spec = FieldSpec(layout, precision, "float32", "float32")
    plan = plan_pass(spec, CARDS[90], Pass("double_backward", saved, ddx=True, dparams=True))
    kernels = {launch.kernel for launch in plan.large.launches}
    products = [kernel for kernel in kernels if kernel.name in ("ngpnet_segment", "ngpnet_gemm")]
    reports = [jit.resource_report(kernel, jit.Target(90)) for kernel in products]
    stacks = re.findall(r"(\d+) bytes stack frame", "".join(reports))
    assert max(map(int, stacks)) < TILE_BYTES


@pytest.mark.parametrize("architecture", [75, 90, 120])
@pytest.mark.parametrize("n_tensors", [FEW_TENSORS, TENSORS_PER_LAUNCH])
def test_lazy_adams_list_stays_among_the_kernels_parameters(architecture, n_tensors):
    (launch,) = plan_lazy_update(n_tensors).large.launches
    report = jit.resource_report(launch.kernel, jit.Target(architecture))
    assert re.search(r"\b0 bytes stack frame", report), report
