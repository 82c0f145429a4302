"""A gradient goes back through a chain of wide layers in one kernel, and thin ones are remade."""

import numpy as np
import pytest

import ngpnet
from ngpnet.config import parse_field
from ngpnet.layout import build_layout
from ngpnet.plan import plan_pass
from ngpnet.plan.request import FieldSpec, Pass
from tests.field.batches import random_batch
from tests.field.cases import Case, formula, grid, mlp, over
from tests.field.graphs import graph, layer
from tests.field.subject import assert_same_bits
from tests.plan.test_compiles import CARDS
from tests.plan.test_side_by_side import backward_plan
from tests.reference import ReferenceField

RAGGED = graph(layer(217, "LeakyReLU"), layer(130, "ReLU"), layer(250, "ReLU"), layer(9), bias=True)
SKIP = graph(
    layer(144, "ReLU"),
    layer(144, "ReLU", name="middle"),
    layer(144, "ReLU", inputs=["middle", "encoding"]),
    layer(144, "ReLU"),
    layer(3),
)
# bfloat16 keeps clear of only a few kinks.
FEW_KINKS = graph(*[layer(144), layer(16, "ReLU"), layer(144)] * 2, layer(144), layer(3))
KINKED = (
    Case("ragged", 39, None, RAGGED, card="sm_90"),
    Case("activated_output", 3, formula("Frequency"), mlp(240, 2, output="Sigmoid"), 4, "sm_86"),
    Case("thin_ends", 3, grid(), mlp(256, 2), 4, "sm_90"),
    Case("side_by_side", 3, None, mlp(144, 4), 4, "sm_90"),
    Case("skip", 20, None, SKIP, card="sm_90"),
    Case("two_chains", 3, grid(), mlp(144, 8), 3),
    Case("bfloat16", 3, grid(), FEW_KINKS, precision="bfloat16"),
)
SMOOTH = (
    Case("257_outputs", 131, None, mlp(256, 1, "Softplus", bias=True), 257, "sm_90"),
    Case("one_output", 5, None, mlp(192, 2, "Softplus"), 1, "sm_86"),
    Case("five_smooth", 39, None, mlp(256, 4, "Softplus", bias=True), 17),
)


@pytest.mark.parametrize("architecture", [86, 90, 120])
@pytest.mark.parametrize("case", KINKED, ids=lambda case: case.name)
def test_kinked_chains_descend(case, architecture):
    launches = backward_plan(case, architecture).large.launches
    assert "ngpnet_descent" in [launch.kernel.name for launch in launches]


@pytest.mark.parametrize("case", KINKED, ids=lambda case: case.name)
def test_rows_can_be_drawn_for_cases_that_only_a_gpu_runs(case):
    assert len(random_batch(case, ReferenceField(*case.config), 8).x) == 8


def test_dx_alone_takes_one_kernel_from_dy():
    spec = FieldSpec(build_layout(parse_field(*SMOOTH[0].config)), "float16", "float32", "float32")
    (launch,) = plan_pass(spec, CARDS[90], Pass("backward", saved=True, dx=True)).large.launches
    assert launch.kernel.name == "ngpnet_descent"


@pytest.mark.parametrize("saved", [False, True])
def test_thin_ends_leave_room_for_a_whole_batch_in_one_chunk(saved):
    case = Case("mlp256", 3, formula("Frequency", n_frequencies=10), mlp(256, 4), 4)
    assert backward_plan(case, 90, dx=False, saved=saved).large.chunk_rows == 2**18


@pytest.mark.backends("emulator", "cuda")
@over(*KINKED)
def test_both_gradients(subject):
    subject.check_first_order("large")


@pytest.mark.backends("emulator", "cuda")
@over(KINKED[0], KINKED[2])
def test_saved_changes_no_bit(subject):
    batch = subject.batch(257).rows(np.arange(subject.rows("large")) % 257)
    saved = subject.scratch(subject.field.saved_bytes(len(batch.x)))
    assert_same_bits(subject.first_order(batch, saved=saved), subject.first_order(batch))


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("factor", [2.0**-60, 2.0**60])
@over(KINKED[2])
def test_weight_gradients_of_any_size(subject, factor):
    batch = subject.batch(257).rows(np.arange(subject.rows("large")) % 257)
    scaled = subject.backward(batch.weighted(np.full(len(batch.x), factor)), ("dparams",))
    expected = subject.expected_first_order(batch)
    subject.assert_close({"dparams": scaled["dparams"] / factor}, expected)


@pytest.mark.backends("emulator", "cuda")
@over(*KINKED, *SMOOTH)
def test_dx_alone_from_rows_of_any_size(subject):
    few = subject.batch(257)
    source = np.arange(subject.rows("large")) % len(few.x)
    factors = 2.0 ** np.random.default_rng(0).integers(-60, 60, len(source))
    dx = subject.backward(few.rows(source).weighted(factors), ("dx",))["dx"]
    expected = subject.expected_first_order(few)["dx"][source]
    subject.assert_close({"dx": dx / factors[:, None]}, {"dx": expected})


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("limit", [0, 1, 70])
@over(KINKED[0], SMOOTH[0])
def test_teams_without_rows_keep_step_and_write_nothing(subject, limit):
    batch = subject.batch(70).rows(np.arange(subject.rows("large")) % 70)
    on_device = ngpnet.DeviceArray.from_numpy(np.array([limit], np.int32), subject.device)
    results = subject.backward(batch, row_limit=on_device.ptr)
    dx = subject.backward(batch, ("dx",), row_limit=on_device.ptr)["dx"]
    if limit:
        expected = subject.expected_first_order(batch.rows(np.arange(limit)))
        subject.assert_close({"dparams": results["dparams"]}, expected)
    else:
        assert not results["dparams"].any()
    assert (dx[limit:].view(np.int32) == -1).all()
    assert_same_bits({"dx": dx[:limit]}, {"dx": subject.backward(batch, ("dx",))["dx"][:limit]})


@pytest.mark.parametrize("depth", [4, 8])
def test_one_launch_packs_the_weights_for_both_ways(depth):
    launches = backward_plan(Case("wide", 3, None, mlp(256, depth), 4), 90).large.launches
    names = [launch.kernel.name for launch in launches]
    assert names.count("ngpnet_pack_panels") == 1
    assert names[0] == "ngpnet_pack_panels"
