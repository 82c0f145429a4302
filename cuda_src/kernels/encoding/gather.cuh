// Gathers one grid's features, level by level, so that the tables in use stay in a cache.
// Both kernels fill whole warps of rows, and give zeros for inactive levels.
#pragma once

#include "kernels/encoding/staged_table.cuh"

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

// For the first levels, which fit in shared memory, and values alone. A block copies one level's table there, or after
// the first `n_whole` one half of its features, and takes its share of the rows through it.
template <class Config> struct GatherStaged : GatherArguments<Config> {
  using Grid = typename Config::Grid;
  using T = typename Config::Encoding::Type;
  using Level = typename Grid::Level;
  using P = typename Config::Encoding::Param;
  static constexpr int D = Grid::n_inputs, threads = Config::threads;
  static constexpr int n_whole = Config::n_whole, owners = n_whole + 2 * Config::n_halved;
  static constexpr int together = 4;  // rows that a thread has in flight

  NGPNET_FN void run() const {
    const int owner = block_index() % owners, half = owner - n_whole;
    if constexpr (Config::n_halved > 0) {
      if (half >= 0) return gather<2>(n_whole + half / 2, half % 2);
    }
    if constexpr (n_whole > 0) gather<1>(owner, 0);
  }

 private:
  template <int Pieces> NGPNET_FN void gather(int l, int piece) const {
    constexpr int F = Grid::n_features / Pieces;
    const int column = Grid::feature_column + (l * Pieces + piece) * F;
    const int n = this->batch.size(), end = round_up(n, warp_rows);
    const int first = block_index() / owners * threads + thread_index(), step = block_count() / owners * threads;
    if (l >= this->active_levels) {
      const float zeros[F] = {};
      for (int row = first; row < end; row += step) this->gathered.features.store_row(row, column, zeros);
      return;
    }
    using Table = StagedTable<Grid, T, P, Pieces, threads>;
    Table::stage(this->tables.params, Grid::level(l), piece);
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
            Table::load(corner_entry(level, Grid::hash, cell.origin, corner), level, entry);
          };
          const auto features = interpolate<F, Grid::interpolation == Interpolation::Nearest ? D : 0>(cell, read);
          if (row + k * step < end) this->gathered.features.store_row(row + k * step, column, features.value);
        }
      }
    });
  }
};

}  // namespace ngpnet
