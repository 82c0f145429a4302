// Reductions across threads, each in a fixed order. Every thread receives the result.
#pragma once

#include "tile/numbers.cuh"

namespace ngpnet {

NGPNET_FN int lane_index() { return thread_index() & 31; }

// Over the lanes whose indices differ only in the bits from `Lowest` to `Highest`.
template <int Lowest = 1, int Highest = 16> NGPNET_FN float sum_over_lanes(float x) {
  NGPNET_UNROLL
  for (int mask = Lowest; mask <= Highest; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

NGPNET_FN u32 sum_of_lower_lanes(u32 x) {
  u32 sum = x;
  NGPNET_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = shuffle_up(sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  return sum - x;
}

struct Total {
  using Type = float;
  static NGPNET_FN float of_warp(float x) { return sum_over_lanes(x); }
};

struct Largest {
  using Type = u32;
  static NGPNET_FN u32 of_warp(u32 x) { return warp_max(x); }
};

// The shared memory of a reduction over a block.
template <int Threads, class Kind> struct BlockReduction {
  using T = typename Kind::Type;
  T by_warp[32];

  // For a kernel that has a barrier anyway, which must part all threads' `offer` from `get`.
  NGPNET_FN void offer(T x) {
    x = Kind::of_warp(x);
    if (lane_index() == 0) by_warp[thread_index() / 32] = x;
  }
  NGPNET_FN T get() const { return Kind::of_warp(lane_index() < Threads / 32 ? by_warp[lane_index()] : T(0)); }

  // The memory is free again on return.
  NGPNET_FN T reduce(T x) {
    offer(x);
    sync_block();
    x = get();
    sync_block();
    return x;
  }
};

template <int Threads> NGPNET_FN float block_sum(float x, void* exchange) {
  return static_cast<BlockReduction<Threads, Total>*>(exchange)->reduce(x);
}

template <int Threads> NGPNET_FN u32 block_max(u32 x, void* exchange) {
  return static_cast<BlockReduction<Threads, Largest>*>(exchange)->reduce(x);
}

struct Prefix {
  u32 before, total;  // over the lower threads, and over all
};

// Unless it `frees` the exchange, a barrier must come before that is written again.
template <int Threads> NGPNET_FN Prefix block_prefix(u32 x, void* exchange, bool frees = true) {
  u32* const by_warp = static_cast<u32*>(exchange);
  const u32 in_warp = ballot(x != 0) ? sum_of_lower_lanes(x) : 0;  // often only the first warps have terms
  if (lane_index() == 31) by_warp[thread_index() / 32] = in_warp + x;
  sync_block();
  const u32 own = lane_index() < Threads / 32 ? by_warp[lane_index()] : 0;
  if (frees) sync_block();
  return {warp_sum(lane_index() < thread_index() / 32 ? own : 0) + in_warp, warp_sum(own)};
}

}  // namespace ngpnet
