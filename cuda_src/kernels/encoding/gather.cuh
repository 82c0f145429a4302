// Gathers one grid's features, level by level, so that the tables in use stay in a cache.
// Both kernels fill whole warps of rows, and give zeros for inactive levels.
#pragma once

#include "kernels/encoding/tables.cuh"

namespace ngpnet {

template <class Config> struct GatherArguments {
  using Encoding = typename Config::Encoding;
  Batch batch;
  int active_levels;
  Inputs<Encoding> inputs;
  Tables<typename Encoding::Param, Encoding::parts, Encoding::has_ddparams> tables;
  Gathered<Encoding> gathered;
};

// Reads the tables from `first_level` on through L2. A block takes threads / lanes rows through `levels_per_block`
// levels. A row's lanes share its corners, or if an entry is wide, its features.
template <class Config> struct Gather : GatherArguments<Config> {
  using Grid = typename Config::Grid;
  using Level = typename Grid::Level;
  using T = typename Config::Encoding::Type;
  using S = Scalar<Config::Encoding::parts>;
  static constexpr int D = Grid::n_inputs, F = Grid::n_features, lanes = Config::lanes, N = Config::lane_features;

  bool from_finest;  // a trainer updates those levels last, so L2 still has some

  NGPNET_FN void run() const {
    constexpr int per_block = Config::levels_per_block;
    constexpr int n_groups = divide_up(Grid::n_levels - Config::first_level, per_block);
    const int blocks_per_group = block_count() / n_groups;
    const int n_before = block_index() / blocks_per_group * per_block;
    const int begin = from_finest ? Grid::n_levels - n_before - per_block : Config::first_level + n_before;
    const int end = least(begin + per_block, Grid::n_levels);
    const int row = (block_index() % blocks_per_group * Config::threads + thread_index()) / lanes;
    const int n = this->batch.size(), first = N < F ? lane_index() % lanes * N : 0;
    if (row >= round_up(n, warp_rows)) return;
    S point[D];
    this->inputs.template load<typename Grid::Map>(least(row, n - 1), Grid::first_input, point);
    const bool aligned = this->tables.template is_aligned<Grid>();

    NGPNET_ROLLED
    for (int l = greatest(begin, Config::first_level); l < end; ++l) {
      Features<D, N, S> features = {};
      if (l < this->active_levels && aligned) {
        specialise(Grid::level(l), [&](const Level& level) { features = gather<true>(point, level, first); });
      } else if (l < this->active_levels) {
        features = gather<false>(point, Grid::level(l), first);
      }
      if (N == F && lane_index() % 2 != 0) continue;
      this->gathered.features.store_row(row, Grid::feature_column + l * F + first, features.value);
      NGPNET_UNROLL
      for (int d = 0; d < (Config::slopes ? D : 0); ++d) {
        const int column = this->gathered.template slope_column<Grid>(l, d) + first;
        this->gathered.slopes.store_row(row, column, features.slope[d]);
      }
      // Slopes are read in pairs, so an odd last one gets a partner.
      if constexpr (Config::slopes && Grid::n_levels * D * F % 2 == 1) {
        const S zero[1] = {};
        if (l == Grid::n_levels - 1)
          this->gathered.slopes.store_row(row, this->gathered.template slope_column<Grid>(l + 1, 0), zero);
      }
    }
  }

 private:
  template <bool Aligned> NGPNET_FN Features<D, N, S> gather(const S* point, const Level& level, int first) const {
    if constexpr (N < F) return this->tables.template gather_some<Grid, T, Aligned, N>(point, level, first);
    else return this->tables.template gather_by_lane_pair<Grid, T, Aligned, Config::slopes>(point, level);
  }
};

// For the first `n_levels`, which fit in shared memory, and values alone. A block copies one level's table there,
// or if that is too large one half of its features, and takes its share of the rows through it.
template <class Config> struct GatherStaged : GatherArguments<Config> {
  using Grid = typename Config::Grid;
  using T = typename Config::Encoding::Type;
  using Level = typename Grid::Level;
  using P = typename Config::Encoding::Param;
  static constexpr int pieces = Config::pieces, owners = Config::n_levels * pieces, threads = Config::threads;
  static constexpr int D = Grid::n_inputs, F = Grid::n_features / pieces;
  static constexpr int together = 4;  // rows that a thread has in flight

  NGPNET_FN void run() const {
    const int owner = block_index() % owners, l = owner / pieces, column = Grid::feature_column + owner * F;
    const int n = this->batch.size(), end = round_up(n, warp_rows);
    const int first = block_index() / owners * threads + thread_index(), step = block_count() / owners * threads;
    if (l >= this->active_levels) {
      const float zeros[F] = {};
      for (int row = first; row < end; row += step) this->gathered.features.store_row(row, column, zeros);
      return;
    }
    T* table = reinterpret_cast<T*>(shared_memory());
    stage(table, this->tables.params, Grid::level(l), owner % pieces);
    sync_block();

    specialise(Grid::level(l), [&](const Level& level) {
      for (int row = first; row < end; row += together * step) {
        float point[together][D];
        NGPNET_UNROLL
        for (int k = 0; k < together; ++k)
          this->inputs.template load<typename Grid::Map>(least(row + k * step, n - 1), Grid::first_input, point[k]);
        NGPNET_UNROLL
        for (int k = 0; k < together; ++k) {
          const Cell<D, float> cell = locate<Grid>(point[k], level);
          const auto read = [&](int corner, float (&entry)[F]) {
            load_run<true>(table + swizzled(corner_entry(level, Grid::hash, cell.origin, corner) * F, level), entry);
          };
          const auto features = interpolate<F, Grid::interpolation == Interpolation::Nearest ? D : 0>(cell, read);
          if (row + k * step < end) this->gathered.features.store_row(row + k * step, column, features.value);
        }
      }
    });
  }

 private:
  // The table is copied in runs. They hold whole entries, so that a piece takes the same places in each.
  static constexpr int read = greatest<int>(16 / sizeof(P), Grid::n_features), kept = read / pieces;

  // A dense level's strides can put a whole face of the cube into one bank, so each row of banks is shuffled by runs.
  static NGPNET_FN u32 swizzled(u32 i, const Level& level) {
    constexpr u32 row = 128 / sizeof(T), run = greatest<u32>(kept, 16 / sizeof(T));
    return D < 3 || level.hashed ? i : i ^ (i / (row / run) & (row - run));
  }

  static NGPNET_FN void stage(T* to, const P* params, const Level& level, int piece) {
    const P* const from = params + level.offset;
    const int count = level.size * F;
    static_assert(threads * kept * sizeof(T) % (8 * 128) == 0);  // so a thread's runs are shuffled alike
    using Run = Vector<Pair<P>, read / 2>;
    constexpr int together = 128 / sizeof(Run);
    const int in_runs = is_aligned_for<Run>(from) ? count / kept * kept : 0;
    for (int first = thread_index() * kept; first < in_runs; first += together * threads * kept) {
      Run runs[together];
      NGPNET_UNROLL
      for (int k = 0; k < together; ++k)
        runs[k] = *reinterpret_cast<const Run*>(from + pieces * least(first + k * threads * kept, in_runs - kept));
      NGPNET_UNROLL
      for (int k = 0; k < together; ++k) {
        float run[read], own[kept];
        for (int i = 0; i < read; ++i) run[i] = from_pair<P>(runs[k][i / 2])[i % 2];
        for (int i = 0; i < kept; ++i) own[i] = piece == 0 ? run[source(i, 0)] : run[source(i, pieces - 1)];
        if (first + k * threads * kept < in_runs) store_run(to + swizzled(first, level) + k * threads * kept, own);
      }
    }
    for (int i = in_runs + thread_index(); i < count; i += threads)
      to[swizzled(i, level)] = narrow<T>(widen(from[source(i, piece)]));
  }

  static NGPNET_FN constexpr int source(int i, int piece) { return (i / F * pieces + piece) * F + i % F; }
};

}  // namespace ngpnet
