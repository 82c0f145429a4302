// A run of layers whose weights do not fit shared memory together, for values on their way forward or for a gradient on
// its way back.
//
// `PackPanels` first cuts the weights into *panels* of equal size, in the order of their use. Each has `Layer::depth`
// of the columns that a product sums, and all that it makes, as the `Matrix` that it wants. For every tile they then
// pass through a ring of buffers.
//
// The last team refills a buffer when all have finished with it. Left alone, teams stay in step. So where they have
// much else to do, the config `takes_turns`: they multiply a layer each, while the others activate theirs.
#pragma once

#include "tile/engines.cuh"
#include "tile/weights.cuh"

namespace ngpnet {

// Part I of the `Count` into which an operand's columns are cut, in whole runs of 16.
template <int I, int Count> struct ColumnShare {
  static constexpr bool is_first = I == 0;

  // Calls take(first column, the columns), if there are any.
  template <class T, int N, class Take> NGPNET_FN void of(const Operand<T, N>& x, const Take& take) const {
    constexpr int runs = N / 16, first = I * runs / Count * 16, end = (I + 1) * runs / Count * 16;
    if constexpr (end > first) take(first, columns_of<first, end - first>(x));
  }
};

template <class Config> struct StreamedLayers {
  using Engine = typename Config::Engine;
  using T = typename Engine::Type;
  template <int L> using Layer = typename Config::Layers::template At<L>;
  static constexpr int threads = Config::threads, team_threads = 128, teams = threads / team_threads;
  static constexpr int n_buffers = Config::n_buffers, panel_bytes = Config::panel_bytes;
  static constexpr bool reverses = Config::reverses;
  template <int L> static constexpr int summed = reverses ? Layer<L>::out : Layer<L>::in;
  template <int L> static constexpr int made = reverses ? Layer<L>::in : Layer<L>::out;

  // Panels are numbered on from tile to tile. This is the first of the next layer.
  u32 next;
  const char* panels;
  int team;

  // By the whole block, as are the others.
  template <class P> NGPNET_FN void stage(const P* params, const char* packed) {
    panels = packed, team = shuffle(thread_index() / team_threads, 0);
    if (thread_index() < n_buffers) prepare_arrivals<team_threads>(arrivals(thread_index()));
    sync_block();
    for (int i = 0; i < n_buffers && refills(); ++i) fetch(i);
    if (refills()) pass_turn();
    Config::Layers::for_each([&](auto layer) {
      using This = decltype(layer);
      if constexpr (This::bias_offset >= 0) stage_bias<This, This::out, threads>(bias<This>(), params, 0);
    });
    sync_block();
  }

  // While each panel is multiplied, it calls meanwhile(share) with another `ColumnShare`.
  template <int L, class Meanwhile>
  NGPNET_FN Sums<made<L>> multiply(const Operand<T, summed<L>>& a, const Meanwhile& meanwhile) {
    constexpr u32 count = divide_up(summed<L>, Layer<L>::depth);
    next += count;
    return product<L>(a, *this, next - count, [&](auto i) { meanwhile(ColumnShare<decltype(i)::value, count>()); });
  }

  // No copy may outlive the block.
  NGPNET_FN void finish() const {
    if (team == 0) take_turn();
    NGPNET_ROLLED
    for (int i = 0; i < n_buffers && refills(); ++i) await(next + i);
  }

 private:
  static NGPNET_FN char* buffer(u32 i) { return shared_memory() + Config::buffers_at + i % n_buffers * panel_bytes; }
  // In the words for the block's reductions, of which a kernel that streams makes none.
  static NGPNET_FN u64* arrivals(u32 i) { return reinterpret_cast<u64*>(shared_memory()) + i % n_buffers; }
  template <class This> static NGPNET_FN float* bias() {
    return reinterpret_cast<float*>(shared_memory() + This::bias_at);
  }

  NGPNET_FN void fetch(u32 i) const {
    start_copy<team_threads, panel_bytes>(buffer(i), panels + i % Config::n_panels * panel_bytes, arrivals(i));
  }
  static NGPNET_FN void await(u32 i) { wait_for_copy(arrivals(i), i / n_buffers); }

  // Each buffer has a barrier of its own, and so has each team's turn. The lowest numbers are left to `WarpTeam`.
  static_assert(n_buffers + teams < 16);
  static NGPNET_FN int buffer_barrier(u32 i) { return 15 - i % n_buffers; }
  static NGPNET_FN int turn_barrier(int team) { return 15 - n_buffers - team; }
  NGPNET_FN void take_turn() const {
    if constexpr (Config::takes_turns) sync_group(turn_barrier(team), 2 * team_threads);
  }
  NGPNET_FN void pass_turn() const {
    if constexpr (Config::takes_turns) pass_group(turn_barrier(refills() ? 0 : team + 1), 2 * team_threads);
  }
  NGPNET_FN bool refills() const { return team == teams - 1; }

  NGPNET_FN void release(u32 i) const {
    if (refills()) sync_group(buffer_barrier(i), threads), fetch(i + n_buffers);
    else pass_group(buffer_barrier(i), threads);
  }

  template <int L, class Meanwhile>
  static NGPNET_FN Sums<made<L>> product(const Operand<T, summed<L>>& a, StreamedLayers ring, u32 first_panel,
                                         const Meanwhile& meanwhile) {
    using This = Layer<L>;
    constexpr bool biased = This::bias_offset >= 0;
    // Never true. But without this other reader, ptxas 13.0 makes `a` between the products, and runs out of registers.
    if (!ring.panels) Matrix<T, summed<L>>{buffer(0)}.template store<false>(a);
    Sums<made<L>> z;
    for_each_index<divide_up(summed<L>, This::depth)>([&](auto index) {
      constexpr int first = decltype(index)::value * This::depth, width = least(This::depth, summed<L> - first);
      constexpr bool is_last = first + width == summed<L>;
      const u32 i = first_panel + index.value;
      await(i);
      if constexpr (biased && first == 0) z = bias_rows<made<L>>(bias<This>());
      if constexpr (first == 0) ring.take_turn();
      const Matrix<T, reverses ? This::in : This::depth> weights = {buffer(i)};
      Engine::template multiply<reverses, (biased || first > 0)>(z, columns_of<first, width>(a), weights);
      // Any later panel would have to wait for a team that waits for this one.
      if constexpr (decltype(index)::value + 1 == least(divide_up(summed<L>, This::depth), n_buffers - 2))
        ring.pass_turn();
      meanwhile(index);
      if constexpr (first > 0) Engine::template wait<1>(z), ring.release(i - 1);
      if constexpr (is_last) Engine::template wait<0>(z), ring.release(i);
    });
    return z;
  }
};

}  // namespace ngpnet
