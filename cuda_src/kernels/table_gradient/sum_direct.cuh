// The gradient of levels that shared memory can hold in a few pieces. A block owns one feature of
// one piece, goes through its share of the rows, and leaves a partial table for the join kernel.
#pragma once

#include "kernels/table_gradient/scatter.cuh"
#include "tile/integer_sums.cuh"

namespace ngpnet {

// Its sums go to partials[share][partial_at + feature * (the level's size) + entry].
struct TablePiece {
  int level;
  u32 first_entry, n_entries, partial_at;
};

template <class Config> struct SumDirect : Scatter<Config> {
  using Base = Scatter<Config>;
  using Grid = typename Config::Grid;
  using S = typename Base::S;
  using Table = IntegerSums<Config::floating, Config::threads, Config::capacity>;
  static constexpr int D = Base::D, threads = Config::threads, owners = Config::n_pieces * Base::F;
  // The consecutive rows that a thread takes at once.
  static constexpr int R = D > 4 ? 1 : (D * Base::parts <= 3 ? 4 : 2);

  float* partials;  // [shares][Config::partial_floats]

  NGPNET_FN void run() const {
    const TablePiece piece = Config::piece(block_index() % owners / Base::F);
    if (piece.level >= this->active_levels) return;
    const int feature = block_index() % Base::F, share = block_index() / owners;
    const int n = this->batch.size(), first_row = R * (share * threads + thread_index()),
              step = R * (block_count() / owners * threads);
    const Level& stored = Grid::level(piece.level);
    void* exchange = shared_memory();
    Table sums(shared_memory() + 128, piece.n_entries + 32);

    if constexpr (Table::needs_bound) {
      constexpr int together = Base::parts == 1 ? 8 : 2;
      u32 largest = 0;
      float total = 0.f;
      NGPNET_ROLLED
      for (int first = first_row; first < n; first += together * step) {
        Group groups[together];
        NGPNET_UNROLL
        for (int k = 0; k < together; ++k)
          groups[k] = load<Base::parts == 2>(first + k * step, n, piece.level, feature);
        NGPNET_UNROLL
        for (int i = 0; i < together * R; ++i) {
          const float magnitude = Base::magnitude(groups[i / R].gradients[i % R], groups[i / R].points[i % R], stored);
          largest = greatest(largest, bits_of(magnitude));
          total = multiply_add(magnitude, power_of_two(total_exponent), total);
        }
      }
      sums.bound(float_from_bits(block_max<threads>(largest, exchange)), block_sum<threads>(total, exchange));
    }

    float fault = 0.f;
    sums.accumulate([&](const auto& add) {
      specialise(stored, [&](const Level& level) {
        Group next = load<true>(first_row, n, piece.level, feature);
        NGPNET_ROLLED
        for (int first = first_row; first < n; first += step) {
          const Group group = next;
          next = load<true>(first + step, n, piece.level, feature);
          NGPNET_UNROLL
          for (int r = 0; r < R; ++r) {
            if (primal(group.gradients[r]) == 0.f && highest_order(group.gradients[r]) == 0.f) continue;
            const Cell<D, S> cell = this->cell(first + r, group.points[r], level);
            fault += Base::position_fault(cell);
            scatter({cell, lane_index() % Base::corners}, level, piece, sums.factor * group.gradients[r], add);
          }
        }
      });
    });

    fault = block_sum<threads>(fault, exchange);
    float* to =
        partials + share * Config::partial_floats + piece.partial_at + feature * stored.size + piece.first_entry;
    NGPNET_UNROLL_BY(4)
    for (u32 i = thread_index(); i < piece.n_entries; i += threads) to[i] = sums.total(i) + fault;
  }

 private:
  struct Group {
    S points[R][D], gradients[R];
  };

  template <bool WithPoints> NGPNET_FN Group load(int first, int n, int l, int feature) const {
    Group group = {};
    if (first < n) {
      if constexpr (WithPoints) this->load_points(first, n, group.points);
      this->load_gradients(first, l, feature, group.gradients);
    }
    return group;
  }

  template <class Add>
  static NGPNET_FN void scatter(const Corners<D, S>& corners, const Level& level, TablePiece piece, S value,
                                const Add& add) {
    NGPNET_UNROLL_BY(D <= 4 ? 16 : 4)
    for (int k = 0; k < Base::corners; ++k) {
      u32 slot = corners.entry(level, Grid::hash, k);
      // What belongs to other pieces goes to a spare slot of the lane's, which is cheaper than a branch.
      if constexpr (!Config::levels_are_whole) slot = least(slot - piece.first_entry, piece.n_entries + lane_index());
      add(slot, highest_order(corners.weighted(value, k)));
    }
  }
};

}  // namespace ngpnet
