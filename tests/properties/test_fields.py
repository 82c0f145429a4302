"""Random valid configs give the reference's results on the CPU, and can be planned for any card."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from ngpnet._runtime.program import GpuProgram
from ngpnet.config import parse_field
from ngpnet.layout import build_layout
from ngpnet.plan import plan_gradient, plan_objective_gradient, plan_pass
from ngpnet.plan.request import DeviceLimits, FieldSpec, Pass, Terms
from tests.field.batches import between
from tests.field.subject import Subject
from tests.properties.configs import ANY_NETWORKS, PRECISIONS, among, cases, seeded

CARDS = (
    DeviceLimits(75, 40, 65536, 4 * 2**20),
    DeviceLimits(86, 82, 101376, 6 * 2**20),
    DeviceLimits(90, 132, 232448, 50 * 2**20),
)
PASSES = (
    Pass("forward"),
    Pass("backward", dx=True, dparams=True),
    Pass("double_backward", ddx=True, ddparams=True, dx=True, dparams=True, ddy=True),
    Pass("triple_backward", dx=True, dparams=True, ddy=True),
)


def is_well_conditioned(subject, batch, expect, expected):
    """Whether the reference itself keeps to the tolerance when its inputs move a little.

    Some random fields amplify float32's rounding past any tolerance. The code under test has no
    say in which are left out.
    """
    rng = np.random.default_rng(0)
    moved = {
        name: getattr(batch, name) * (1 + 1e-6 * rng.normal(size=getattr(batch, name).shape))
        for name in ("params", "dy", "ddx", "ddparams")
    }
    if any(key in str(subject.case.encoding) for key in ("domain", "contraction")):
        moved["x"] = batch.x + 3e-7 * rng.normal(size=batch.x.shape)  # a map rounds its results
    try:
        subject.assert_close(expect(replace(batch, **moved)), expected)
    except AssertionError:
        return False
    return True


@seeded(150)
@given(cases(), st.integers(17, 70), among(None, None, 1, 3))
def test_first_and_second_order_are_the_references(case, n, levels):
    subject = Subject(replace(case, precision="float32"), "cpu", "cpu")
    options = {"active_levels": levels}
    with subject.field:
        batch = subject.batch(n, draw=between(-0.1, 1.1), **options)
        for run, reference in (
            (subject.first_order, subject.expected_first_order),
            (subject.double_backward, subject.expected_second_order),
        ):
            expect = partial(reference, **options)
            expected = expect(batch)
            assume(is_well_conditioned(subject, batch, expect, expected))
            subject.assert_close(run(batch, **options), expected)


@seeded(100)
@given(cases(ANY_NETWORKS, 300), among(*PRECISIONS), among(*PRECISIONS))
def test_every_config_has_plans_that_fit_each_card(case, output_dtype, param_dtype):
    layout = build_layout(parse_field(*case.config))
    spec = FieldSpec(layout, case.precision, output_dtype, param_dtype)
    for card in CARDS:
        plans = [plan_pass(spec, card, request) for request in PASSES]
        if layout.n_params:
            training = replace(spec, output_dtype="float32", param_dtype="float32")
            plans.append(plan_gradient(training, card, "L2"))
            if layout.n_output_dims <= 4:  # its plan has a sweep for each output
                plans.append(plan_objective_gradient(training, card, "L2", Terms.ALL))
        for plan in plans:
            assert GpuProgram(plan, "cpu").workspace_bytes(2**32) < 2**30
            for schedule in plan.schedules:
                for launch in schedule.launches:
                    assert launch.kernel.shared_bytes <= card.shared_bytes
                    assert launch.kernel.threads in range(32, 1025, 32)


@seeded(100)
@given(cases(ANY_NETWORKS))
def test_a_config_survives_being_written_out(case):
    config = parse_field(*case.config)
    assert parse_field(**json.loads(json.dumps(config.to_dict()))) == config
