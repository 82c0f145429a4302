"""NVRTC compiles every kernel family for every supported architecture. No GPU is needed."""

from functools import partial

import pytest

import ngpnet.plan
from ngpnet import jit
from ngpnet.config import parse_field
from ngpnet.layout import build_layout
from ngpnet.plan.request import DeviceLimits, FieldSpec, Pass, Terms
from tests.field.cases import Case, grid, mlp
from tests.field.vocabulary import MIXTURE

KIB, MIB = 2**10, 2**20
CARDS = {
    75: DeviceLimits(75, 40, 64 * KIB, 4 * MIB),  # T4
    80: DeviceLimits(80, 108, 163 * KIB, 40 * MIB),  # A100
    86: DeviceLimits(86, 82, 99 * KIB, 6 * MIB),  # RTX 3090
    89: DeviceLimits(89, 128, 99 * KIB, 72 * MIB),  # RTX 4090
    90: DeviceLimits(90, 132, 227 * KIB, 50 * MIB),  # H100
    120: DeviceLimits(120, 170, 99 * KIB, 96 * MIB),  # RTX 5090
}

VOLUME = Case("volume", 3, grid(16, 2, 19, 16, 1.3819), mlp(64, 2), 1)
WIDE = Case("wide", 3, None, mlp(256, 2), 4)
SMOOTH_WIDE = Case("smooth_wide", 3, None, mlp(256, 2, "Softplus"), 4)
MIXED = Case("mixed", 8, MIXTURE, mlp(32, 1, "Softplus", bias=True), 3)
GRIDLESS = Case("gridless", 3, None, mlp(16, 1, "Sine"), 1)
BFLOAT16 = Case("bfloat16", 2, grid(), mlp(32, 1), 3, precision="bfloat16")
FLOAT32 = Case("float32", 3, grid(3, 2, 19, 16, 4), mlp(32, 1), 3, precision="float32")

PASSES = {
    "forward": Pass("forward"),
    "backward": Pass("backward", dx=True, dparams=True),
    "double_backward": Pass("double_backward", False, True, True, True, True, True),
    "triple_backward": Pass("triple_backward", dx=True, dparams=True, ddy=True),
}

# The first three hold every family. The other variants are shared out, to save compiling time.
PLANS = [
    (VOLUME, "backward", CARDS),
    (WIDE, "backward", CARDS),
    (SMOOTH_WIDE, "backward", CARDS),
    (VOLUME, "forward", (75, 90)),
    (VOLUME, "gradient", (89, 90)),
    (VOLUME, "eikonal", (75, 90)),
    (MIXED, "eikonal", (86,)),
    (GRIDLESS, "eikonal", (90,)),
    (MIXED, "double_backward", (90,)),
    (BFLOAT16, "backward", (75, 80)),
    (FLOAT32, "backward", (120,)),
    (GRIDLESS, "laplacian", (90,)),
]


def kernels_of(case, name, limits, schedule=None):
    layout = build_layout(parse_field(*case.config))
    spec = FieldSpec(layout, case.precision, case.output_dtype, case.param_dtype)
    if name == "gradient":
        plan = ngpnet.plan.plan_gradient(spec, limits, "L2")
    elif name == "eikonal":
        plan = ngpnet.plan.plan_objective_gradient(spec, limits, "L2", Terms.ALL)
    elif name == "laplacian":
        plan = ngpnet.plan.plan_laplacian_gradient(spec, limits, "L2")
    else:
        plan = ngpnet.plan.plan_pass(spec, limits, PASSES[name])
    schedules = [getattr(plan, schedule)] if schedule else plan.schedules
    return [launch.kernel for each in schedules for launch in each.launches]


@pytest.mark.parametrize(
    ("case", "name", "architecture"),
    [
        pytest.param(case, name, architecture, id=f"{case.name}-{name}-sm_{architecture}")
        for case, name, architectures in PLANS
        for architecture in architectures
    ],
)
def test_each_family_compiles(case, name, architecture):
    families = {kernel.name: kernel for kernel in kernels_of(case, name, CARDS[architecture])}
    assert families
    compile_one = partial(jit.compile_kernel, target=jit.Target(architecture))
    images = jit.compile_all(compile_one, list(families.values()))
    for family, image in zip(families, images, strict=True):
        assert image.startswith(b"\x7fELF") and family.encode() in image


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize(
    "case", [VOLUME, WIDE, SMOOTH_WIDE, MIXED, BFLOAT16, FLOAT32], ids=lambda c: c.name
)
def test_every_kernel_fits_the_card(case, architecture):
    limits = CARDS[architecture]
    for name in (*PASSES, "gradient", "eikonal", "laplacian"):
        for kernel in kernels_of(case, name, limits):
            assert kernel.shared_bytes <= limits.shared_bytes, kernel.name
            assert 0 < kernel.threads <= 1024, kernel.name
