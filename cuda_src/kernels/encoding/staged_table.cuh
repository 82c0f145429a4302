// One piece of a level's table in shared memory: an equal share of each entry's features, rounded to T.
#pragma once

#include "kernels/encoding/tables.cuh"

namespace ngpnet {

template <class Grid, class T, class P, int Pieces, int Threads> struct StagedTable {
  using Level = typename Grid::Level;
  static constexpr int D = Grid::n_inputs, F = Grid::n_features / Pieces;

  // By the whole block. A barrier must follow.
  static NGPNET_FN void stage(const P* params, const Level& level, int piece) {
    T* const to = table();
    const P* const from = params + level.offset;
    const int count = level.size * F;
    static_assert(Threads * kept * sizeof(T) % (8 * 128) == 0);  // so a thread's runs are shuffled alike
    using Run = Vector<Pair<P>, read / 2>;
    constexpr int together = 128 / sizeof(Run);
    const int in_runs = is_aligned_for<Run>(from) ? count / kept * kept : 0;
    for (int first = thread_index() * kept; first < in_runs; first += together * Threads * kept) {
      Run runs[together];
      NGPNET_UNROLL
      for (int k = 0; k < together; ++k)
        runs[k] = *reinterpret_cast<const Run*>(from + Pieces * least(first + k * Threads * kept, in_runs - kept));
      NGPNET_UNROLL
      for (int k = 0; k < together; ++k) {
        float run[read], own[kept];
        for (int i = 0; i < read; ++i) run[i] = from_pair<P>(runs[k][i / 2])[i % 2];
        for (int i = 0; i < kept; ++i) own[i] = piece == 0 ? run[source(i, 0)] : run[source(i, Pieces - 1)];
        if (first + k * Threads * kept < in_runs) store_run(to + swizzled(first, level) + k * Threads * kept, own);
      }
    }
    for (int i = in_runs + thread_index(); i < count; i += Threads)
      to[swizzled(i, level)] = narrow<T>(widen(from[source(i, piece)]));
  }

  static NGPNET_FN void load(u32 entry, const Level& level, float (&features)[F]) {
    load_run<true>(table() + u64(swizzled<F>(entry, level)) * F, features);
  }

 private:
  // The table is copied in runs. They hold whole entries, so that a piece takes the same places in each.
  static constexpr int read = greatest<int>(16 / sizeof(P), Grid::n_features), kept = read / Pieces;

  // A dense level's strides can put a whole face of the cube into one bank, so each row of banks is shuffled by runs.
  // `i` and the result count in units of `Unit` features.
  template <int Unit = 1> static NGPNET_FN u32 swizzled(u32 i, const Level& level) {
    constexpr u32 row = 128 / sizeof(T), run = greatest<u32>(kept, 16 / sizeof(T));
    return D < 3 || level.hashed ? i : i ^ (i / (row / run) & (row - run) / Unit);
  }

  static NGPNET_FN T* table() { return reinterpret_cast<T*>(shared_memory()); }
  static NGPNET_FN constexpr int source(int i, int piece) { return (i / F * Pieces + piece) * F + i % F; }
};

}  // namespace ngpnet
