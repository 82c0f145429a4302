"""Launches that share a card leave each other room, and the next launch follows both."""

from itertools import pairwise

import pytest

from ngpnet.config import parse_field
from ngpnet.layout import build_layout
from ngpnet.plan import plan_pass
from ngpnet.plan.builder import constant
from ngpnet.plan.request import FieldSpec, Pass
from tests.field.cases import Case, grid, mlp
from tests.plan.test_compiles import CARDS, SMOOTH_WIDE, VOLUME, WIDE


def backward_plan(case, architecture, dx=True, saved=False):
    spec = FieldSpec(build_layout(parse_field(*case.config)), "float16", "float32", "float32")
    return plan_pass(spec, CARDS[architecture], Pass("backward", saved, dx=dx, dparams=True))


def argument(launch, member):
    word = launch.kernel.source.split(f"bind(kernel.{member}, words.at[")[1].split("]")[0]
    return launch.arguments[int(word)]


def neighbours(schedule):
    """The pairs of launches whose second does its work before it waits."""

    def runs_first(source):
        return source.index("kernel.run()") < source.index("wait_for_previous_kernel()")

    return [pair for pair in pairwise(schedule.launches) if runs_first(pair[1].kernel.source)]


@pytest.mark.parametrize(
    "case",
    [
        SMOOTH_WIDE,
        Case("kinked_outside_a_chain", 300, None, mlp(256, 1), 256),
        Case("257_outputs", 3, None, mlp(256, 1, "Softplus"), 257),
        Case("131_inputs", 131, None, mlp(256, 1, "Softplus"), 1),
    ],
    ids=lambda case: case.name,
)
def test_a_wide_layers_gradients_fill_the_card_and_take_rows_in_one_order(case):
    ((weights, inputs),) = neighbours(backward_plan(case, 90).large)
    assert (weights.kernel.name, inputs.kernel.name) == ("ngpnet_gemm_weights", "ngpnet_gemm")
    assert weights.blocks.most + inputs.blocks.most == CARDS[90].multiprocessors
    assert inputs.starts_early
    assert argument(weights, "backwards") == argument(inputs, "backwards")


def test_a_descents_weight_gradients_fill_the_card_in_pairs():
    pairs = neighbours(backward_plan(Case("deep", 3, None, mlp(256, 4), 4), 90, dx=False).large)
    assert [each.kernel.name for pair in pairs for each in pair] == ["ngpnet_gemm_weights"] * 4
    (first, second), (remaking, thin) = ([each.blocks.most for each in pair] for pair in pairs)
    assert first == second == CARDS[90].multiprocessors // 2
    assert 0 <= CARDS[90].multiprocessors - remaking - thin // 2 <= 1


@pytest.mark.parametrize("architecture", [86, 90])
def test_the_257th_output_has_no_blocks_of_its_own(architecture):
    launches = backward_plan(Case("257", 3, None, mlp(256, 1), 257), architecture).large.launches
    last_layers = next(each for each in launches if each.kernel.name == "ngpnet_gemm_weights")
    assert last_layers.blocks.per_group == (256 // 128) ** 2


def test_direct_sums_leave_most_of_the_card_to_binned_ones():
    (direct, binned), _ = neighbours(backward_plan(VOLUME, 90).large)
    assert (direct.kernel.name, binned.kernel.name) == ("ngpnet_sum_direct", "ngpnet_sum_binned")
    assert direct.blocks.most < CARDS[90].multiprocessors / 2
    assert binned.starts_early


@pytest.mark.parametrize(
    ("features", "log2_size", "is_binned"),
    [(2, 15, False), (2, 16, True), (1, 16, False), (1, 17, True)],
)
def test_a_level_of_a_few_pieces_is_binned_where_that_is_cheaper(features, log2_size, is_binned):
    case = Case("pieces", 3, grid(8, features, log2_size, 16, 2), mlp(64, 1), 1)
    plan = backward_plan(case, 90)
    for schedule, expected in (plan.large, is_binned), (plan.small, False), (plan.crowded, False):
        assert any(each.kernel.name == "ngpnet_bin" for each in schedule.launches) == expected


def test_small_levels_are_staged_beside_the_gather_of_the_others():
    (staged, cached), _, _ = neighbours(backward_plan(VOLUME, 90, dx=False).large)
    assert (staged.kernel.name, cached.kernel.name) == ("ngpnet_gather_staged", "ngpnet_gather")
    assert staged.blocks.most < CARDS[90].multiprocessors / 2
    assert cached.starts_early


@pytest.mark.parametrize("saved", [False, True])
def test_a_segment_reads_its_weights_early_only_behind_a_kernel_of_its_own_pass(saved):
    """The caller's kernel before a pass may still be writing them."""
    launches = backward_plan(VOLUME, 90, dx=False, saved=saved).large.launches
    (segment,) = (each for each in launches if "kernel.prepare()" in each.kernel.source)
    assert (segment is launches[0]) == saved
    assert argument(segment, "begins_pass") == constant(saved)


def test_the_join_runs_beside_the_binned_sums():
    (_, binned), (before, join) = neighbours(backward_plan(VOLUME, 90).large)
    assert (before, join.kernel.name) == (binned, "ngpnet_join")
    assert join.starts_early


@pytest.mark.parametrize("dx", [False, True])
@pytest.mark.parametrize(
    ("case", "expected"),
    [(VOLUME, [["ngpnet_sum_binned", "ngpnet_join"]]), (WIDE, []), (SMOOTH_WIDE, [])],
)
def test_small_batches_and_other_cards_overlap_only_the_join(case, expected, dx):
    for schedule in backward_plan(case, 90, dx).small, backward_plan(case, 86, dx).large:
        assert [[each.kernel.name for each in pair] for pair in neighbours(schedule)] == expected


def test_crowded_fields_have_too_few_rows_to_stage_a_level():
    launches = backward_plan(VOLUME, 90, dx=False).crowded.launches
    assert "ngpnet_gather_staged" not in [launch.kernel.name for launch in launches]
