"""Plans stay within a card's limits and within the promised scratch, whatever the field."""

import re

import pytest

from ngpnet._runtime.program import GpuProgram
from ngpnet.config import limits as config_limits
from ngpnet.config import parse_field
from ngpnet.layout import build_layout
from ngpnet.plan import plan_pass
from ngpnet.plan.request import DeviceLimits, FieldSpec, Pass
from tests.field.cases import formula, grid, mlp
from tests.field.scenes import all_planes

CARDS = {
    "sm_75": DeviceLimits(75, 68, 65536, 5 * 2**20),
    "sm_89": DeviceLimits(89, 128, 101376, 72 * 2**20),
    "sm_90": DeviceLimits(90, 132, 232448, 50 * 2**20),
}
DEEPEST = config_limits.MAX_HIDDEN_LAYERS
FIELDS = {
    "volume": (3, 1, grid(16, 2, 19, 16, 1.3819), mlp(64, 2)),
    "huge_tables": (3, None, grid(16, 8, 22, 32, 1.32), None),
    "one_vast_level": (3, None, grid(1, 2, 29, 2048), None),
    "many_levels": (2, 3, grid(128, 8, 17, 512, 1.01), mlp(64, 1)),
    "seven_inputs": (7, 1, grid(8, 8, 19, 4, 1.5, hash="Prime"), mlp(32, 1)),
    "wide_entries": (7, 1, grid(2, 32, 19, 4, 2), mlp(32, 1)),
    "planes": (4, None, all_planes(4, "Product", 32, 4, (64, 64, 64, 50)), None),
    "deep_and_narrow": (3, 3, formula("Frequency"), mlp(128, DEEPEST, "Tanh")),
    "deep_and_wide": (3, 3, None, mlp(1024, DEEPEST, bias=True)),
}
PASSES = (
    Pass("forward"),
    Pass("backward", dx=True, dparams=True),
    Pass("double_backward", ddx=True, ddparams=True, dx=True, dparams=True, ddy=True),
    Pass("triple_backward", dx=True, dparams=True, ddy=True),
)


@pytest.mark.parametrize("precision", ["float16", "float32"])
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", FIELDS)
def test_scratch_and_shared_memory_are_bounded(name, card, precision):
    spec = FieldSpec(build_layout(parse_field(*FIELDS[name])), precision, "float32", "float32")
    for request in PASSES:
        plan = plan_pass(spec, CARDS[card], request)
        assert GpuProgram(plan, "cpu").workspace_bytes(2**32, 2**8) < 2**30
        for schedule in plan.schedules:
            for launch in schedule.launches:
                assert launch.kernel.shared_bytes <= CARDS[card].shared_bytes
                assert launch.kernel.threads in range(32, 1025, 32)


def test_chunks_are_long_where_each_reads_back_a_gigabyte_of_gradient():
    config = parse_field(3, 1, grid(16, 8, 22, 16, 1.3819), mlp(64, 2))
    spec = FieldSpec(build_layout(config), "float16", "float32", "float32")
    assert plan_pass(spec, CARDS["sm_90"], Pass("backward", dparams=True)).large.chunk_rows == 2**19


@pytest.mark.parametrize(
    ("card", "features", "log2_size", "levels"),
    [("sm_90", 2, 19, 4), ("sm_90", 4, 21, 1), ("sm_89", 4, 20, 2), ("sm_75", 2, 19, 1)],
)
def test_a_gather_reads_no_more_levels_at_once_than_l2_holds(card, features, log2_size, levels):
    config = parse_field(3, None, grid(16, features, log2_size, 16, 1.5), None)
    spec = FieldSpec(build_layout(config), "float16", "float32", "float32")
    # No level is staged where slopes are wanted, so this gather has all sixteen.
    gather = plan_pass(spec, CARDS[card], Pass("backward", dx=True)).large.launches[0]
    assert gather.kernel.name == "ngpnet_gather"
    assert gather.blocks.per_group == 16 // levels

    launches = plan_pass(spec, CARDS[card], Pass("forward")).large.launches
    (gather,) = (launch for launch in launches if launch.kernel.name == "ngpnet_gather")
    assert f"levels_per_block = {levels};" in gather.kernel.source


@pytest.mark.parametrize("features", [1, 2, 4, 8, 16, 32])
def test_a_block_has_sums_for_a_whole_run_of_entries(features):
    """Or even the smallest slice of a plane is ranked, and its records are read several times."""
    config = parse_field(2, None, grid(1, features, 19, 512), None)
    spec = FieldSpec(build_layout(config), "float16", "float32", "float32")
    launches = plan_pass(spec, CARDS["sm_90"], Pass("backward", dparams=True)).large.launches
    (source,) = (each.kernel.source for each in launches if "sum_binned" in each.kernel.name)
    run_bits, groups = (
        int(re.search(rf"{x} = (\d+);", source)[1]) for x in ("run_bits", "capacity")
    )
    assert features << run_bits <= groups * max(features, 4)


def test_segments_write_gradients_in_place_so_that_a_million_rows_are_one_chunk():
    layout = build_layout(parse_field(2, 3, formula("OneBlob", n_bins=64), mlp(128, 5)))
    spec = FieldSpec(layout, "float16", "float32", "float32")
    assert plan_pass(spec, CARDS["sm_90"], Pass("backward", dparams=True)).large.chunk_rows == 2**20


@pytest.mark.parametrize(("width", "stages_x"), [(16, False), (32, False), (128, True)])
def test_staging_x_takes_no_cache_from_a_large_batchs_tables(width, stages_x):
    config = parse_field(3, 1, grid(5, 2, 19, 64, 1.68), mlp(width, 1))
    spec = FieldSpec(build_layout(config), "float16", "float32", "float32")
    plan = plan_pass(spec, CARDS["sm_90"], Pass("forward"))
    (large,), (small,) = plan.large.launches, plan.small.launches
    assert ("x_at = -1" not in large.kernel.source) == stages_x
    assert "x_at = -1" not in small.kernel.source
