"""Sums over a block's threads, and the set that ranks its members with them."""

import numpy as np
import pytest

from tests.tile.snippets import run

pytestmark = pytest.mark.backends("emulator", "cuda")


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_reductions_follow_each_other_through_one_exchange(device, threads):
    body = f"""
      for (int round = 0; round < 2; ++round) {{
        const int i = round * {threads} + t;
        const Prefix prefix = block_prefix<{threads}>(x[i], shared_memory());
        before[i] = prefix.before, total[i] = prefix.total;
        largest[i] = block_max<{threads}>(x[i], shared_memory());
        sum[i] = u32(block_sum<{threads}>(float(x[i]), shared_memory()));
      }}
    """
    x = np.random.default_rng(0).integers(0, 2**13, (2, threads), np.uint32)
    results = {name: np.zeros_like(x) for name in ("before", "total", "largest", "sum")}
    launch = {"threads": threads, "shared_bytes": 128, "header": "tile/reduce.cuh"}
    after = run(device, body, **launch, x=x, **results)
    np.testing.assert_array_equal(after.before, x.cumsum(1) - x)
    for found, expected in [(after.total, x.sum), (after.sum, x.sum), (after.largest, x.max)]:
        np.testing.assert_array_equal(found.T, np.tile(expected(1), (threads, 1)))


@pytest.mark.parametrize(
    ("used", "n_inserted"),
    [(5000, 0), (5000, 300), (5000, 40000), (2049, 2000), (33, 100), (1, 1)],
    ids=["empty", "sparse", "nearly_full", "a_second_sweep", "two_words", "one_number"],
)
def test_a_set_ranks_its_members(device, used, n_inserted):
    body = """
      using Set = RankedSet<64, 5000>;
      Set& set = *reinterpret_cast<Set*>(shared_memory() + 128);
      const u32 used = sizes[0];
      set.clear(used);
      sync_block();
      for (u32 i = t; i < sizes[1]; i += 64) set.insert(numbers[i]);
      sync_block();
      counts[t] = set.count_members(used, shared_memory());
      sync_block();
      for (u32 i = t; i < used; i += 64) contained[i] = set.contains(i), ranks[i] = set.rank(i);
      set.for_each_member(used, [&](u32 rank, u32 i) { atomic_add(visited + rank, i + 1); });
    """
    numbers = np.random.default_rng(0).integers(0, used, n_inserted + 1, np.uint32)
    inputs = {"sizes": np.uint32([used, n_inserted]), "numbers": numbers}
    results = {name: np.zeros(used, np.uint32) for name in ("contained", "ranks", "visited")}
    launch = {"threads": 64, "shared_bytes": 2048, "header": "tile/ranked_set.cuh"}
    after = run(device, body, **launch, **inputs, counts=np.zeros(64, np.uint32), **results)

    members = np.unique(numbers[:n_inserted])
    np.testing.assert_array_equal(after.counts, len(members))
    np.testing.assert_array_equal(np.flatnonzero(after.contained), members)
    np.testing.assert_array_equal(after.ranks, np.searchsorted(members, np.arange(used)))
    np.testing.assert_array_equal(after.visited, np.pad(members + 1, (0, used - len(members))))
