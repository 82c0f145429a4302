"""Indices, barriers, shuffles and memory instructions."""

import numpy as np
import pytest

from tests.tile.snippets import run

pytestmark = pytest.mark.backends("emulator", "cuda")


def test_every_thread_runs_once(device):
    body = "out[block_index() * 1024 + t] += block_count() * 10000 + block_index() * 1024 + t;"
    out = run(device, body, threads=1024, blocks=5, out=np.zeros(5120, np.int32)).out
    np.testing.assert_array_equal(out, 50000 + np.arange(5120))


def test_barriers_order_shared_memory_without_the_threads_that_returned(device):
    body = """
      if (t >= 80) return;
      int* shared = reinterpret_cast<int*>(shared_memory());
      int value = t;
      for (int round = 0; round < 3; ++round) {
        shared[t] = value;
        sync_block();
        value = shared[(t + 33) % 80];
        sync_block();
      }
      out[block_index() * 80 + t] = value;
    """
    zeros = np.zeros((4, 80), np.int32)
    out = run(device, body, threads=160, blocks=4, shared_bytes=320, out=zeros).out
    np.testing.assert_array_equal(out, np.tile((np.arange(80) + 99) % 80, (4, 1)))


def test_named_barriers_join_only_their_group(device):
    body = """
      const int group = t / 64;
      int* shared = reinterpret_cast<int*>(shared_memory()) + group * 64;
      int value = t;
      for (int round = 0; round <= group; ++round) {
        shared[t % 64] = value;
        sync_group(13 + group, 64);
        value = shared[(t + 25) % 64];
        sync_group(13 + group, 64);
      }
      out[t] = value;
    """
    out = run(device, body, threads=192, shared_bytes=768, out=np.zeros(192, np.int32)).out
    group, member = np.divmod(np.arange(192), 64)
    np.testing.assert_array_equal(out, group * 64 + (member + 25 * (group + 1)) % 64)


def test_a_warp_that_passes_a_barrier_hands_over_and_does_not_wait(device):
    """If it waited at the first barrier, the other warp could not leave the second."""
    body = """
      int* shared = reinterpret_cast<int*>(shared_memory());
      if (t < 32) {
        shared[t] = 7 * t;
        pass_group(1, 64), sync_group(2, 64);
      } else {
        sync_group(2, 64), sync_group(1, 64);
        out[t - 32] = shared[63 - t];
      }
    """
    out = run(device, body, threads=64, shared_bytes=128, out=np.zeros(32, np.int32)).out
    np.testing.assert_array_equal(out, 7 * np.arange(32)[::-1])


def test_lanes_exchange_values(device):
    body = """
      float* shared = reinterpret_cast<float*>(shared_memory());
      shared[t] = x[t];
      sync_warp();
      out[t] = shared[t ^ 31];
      out[64 + t] = shuffle(x[t], 7 * t + 3);
      out[128 + t] = shuffle_xor(x[t], 5);
      out[192 + t] = shuffle_up(x[t], 3);
      votes[t] = ngpnet::ballot(x[t] > 0.f);
      counts[t] = count_ones(t);
      counts[64 + t] = warp_max(37 * t % 64);
    """
    x = np.random.default_rng(0).standard_normal((2, 32), np.float32)
    results = {
        "out": np.zeros((4, 2, 32), np.float32),
        "votes": np.zeros((2, 32), np.uint32),
        "counts": np.zeros((2, 2, 32), np.int32),
    }
    after = run(device, body, threads=64, shared_bytes=256, x=x, **results)

    lane = np.arange(32)
    sources = [31 - lane, (7 * lane + 3) % 32, lane ^ 5, np.where(lane < 3, lane, lane - 3)]
    np.testing.assert_array_equal(after.out, [x[:, source] for source in sources])
    np.testing.assert_array_equal(after.votes.T, np.tile((x > 0) @ 2**lane, (32, 1)))
    thread = np.arange(64).reshape(2, 32)
    np.testing.assert_array_equal(after.counts[0].ravel(), [t.bit_count() for t in range(64)])
    np.testing.assert_array_equal(after.counts[1].T, np.tile((37 * thread % 64).max(1), (32, 1)))


def test_atomics_return_the_old_value(device):
    body = """
      const int i = block_index() * 96 + t;
      tickets[i] = atomic_add(count, 1);
      atomic_add(total, float(i));
      atomic_add(wide, u64(i) << 30);
      atomic_max(largest, i - 1000);
      atomic_max(largest_bits, u32(i) << 23);
    """
    after = run(
        device,
        body,
        threads=96,
        blocks=3,
        tickets=np.zeros(288, np.int32),
        count=np.zeros(1, np.int32),
        total=np.zeros(1, np.float32),
        wide=np.zeros(1, np.uint64),
        largest=np.full(1, -5000, np.int32),
        largest_bits=np.zeros(1, np.uint32),
    )
    total = sum(range(288))
    np.testing.assert_array_equal(np.sort(after.tickets), np.arange(288))
    assert (after.count[0], after.total[0], after.wide[0]) == (288, total, total << 30)
    assert (after.largest[0], after.largest_bits[0]) == (287 - 1000, 287 << 23)


def test_bits_are_merged_over_a_warp_and_in_memory(device):
    body = """
      by_warp[t] = warp_or(bits[t]);
      before[t] = atomic_or(merged + t % 2, bits[t]);
    """
    bits = (1 << np.random.default_rng(0).integers(0, 32, (3, 32))).astype(np.uint32)
    zeros = {"by_warp": np.zeros_like(bits), "before": np.zeros_like(bits)}
    after = run(device, body, threads=96, bits=bits, merged=np.zeros(2, np.uint32), **zeros)
    np.testing.assert_array_equal(after.by_warp.T, np.tile(np.bitwise_or.reduce(bits, 1), (32, 1)))
    np.testing.assert_array_equal(after.merged, np.bitwise_or.reduce(bits.reshape(-1, 2)))
    # Exactly one thread is the first to set each bit.
    assert np.count_nonzero(bits & ~after.before) == sum(int(m).bit_count() for m in after.merged)


@pytest.mark.parametrize("floats", [1, 2, 4])
def test_streaming_copies(device, floats):
    body = f"""
      using Piece = Vector<float, {floats}>;
      prefetch_to_l2(x);
      let_next_kernel_start();
      const Piece piece = load_streaming(reinterpret_cast<const Piece*>(x) + t);
      store_streaming(reinterpret_cast<Piece*>(out) + 31 - t, piece);
    """
    x = np.arange(32 * floats, dtype=np.float32).reshape(32, floats)
    np.testing.assert_array_equal(run(device, body, x=x, out=np.zeros_like(x)).out, x[::-1])
