// The gradient of a grid's tables. One thread sums a whole level in the order of the rows, which needs no atomics,
// gives the same bits for any number of threads, and keeps one table at a time in the cache.
#pragma once

#include "grid.h"

namespace ngpnet::cpu {

template <class S> class LevelSum {
 public:
  explicit LevelSum(const Description& field) {
    for (const Grid& grid : field.grids) {
      entries.resize(std::max<size_t>(entries.size(), grid.n_corners()));
      terms.resize(std::max<size_t>(terms.size(), grid.n_corners() * grid.n_features * tile_rows));
      residues.resize(std::max<size_t>(residues.size(), (1 + n_residues) * grid.n_features));
    }
    weights.resize(entries.size());
    owners.resize(n_residues);
  }

  // Comes before a level's first tile.
  void start(const Grid& grid) {
    std::fill(owners.begin(), owners.end(), ~0u);
    std::fill_n(residues.begin(), grid.n_features, 0.f);
  }

  // `x` is the grid's inputs, and `gradient` that of the level's features.
  void add_tile(const Grid& grid, const Level& level, const Column<S>* x, const Column<S>* gradient, Rows rows,
                u64 seed, float* table) {
    const bool drawn = grid.stochastic && !has_tangents<S>;
    const int n_corners = drawn ? 1 : grid.n_corners();
    if (drawn) draw_corners(grid, level, x, rows, seed);
    else cells.locate(grid, level, x);
    find_entries(grid, level, cells.origins, n_corners, entries.data());
    if (i64(level.size) * grid.n_features > cached_floats) prefetch_entries(n_corners, grid.n_features, table);
    weigh_corners(n_corners);
    with_features(grid, [&](auto features) {
      // GCC 8 needs the `this`.
      this->template add_terms<decltype(features)::value>(n_corners, gradient, rows, table);
    });
  }

 private:
  // Kahan's summation, with the rounding errors in a small cache instead of a second table. An entry that many rows
  // share stays in the cache, and any other has too few terms to need it. An entry has two places, which
  // take newcomers on alternate tiles, so two busy entries that meet soon stop evicting each other.
  static constexpr int residue_bits = 10, n_residues = 1 << residue_bits;
  static constexpr i64 cached_floats = 1 << 17;  // a larger table does not stay in a core's own cache

  Cells<S> cells;
  std::vector<Indices> entries;
  Columns<S> weights;
  std::vector<float> terms;     // [corner][row][feature]
  std::vector<u32> owners;      // the entry whose error each place in the cache holds
  std::vector<float> residues;  // [1 + place][feature], after a row of zeros that saves a branch

  // Moves each cell's origin to the corner that takes all of its gradient.
  void draw_corners(const Grid& grid, const Level& level, const Column<S>* x, Rows rows, u64 seed) {
    with_axes(grid, [&](auto axes) {
      constexpr int D = decltype(axes)::value;
      for (int row = 0; row < tile_rows; ++row) {
        float position[D];
        for (int d = 0; d < D; ++d) position[d] = primal(x[d][row]);
        Cell<D, float> cell(position, level, grid.interpolation, grid.clamp, grid.align_corners);
        cell.collapse_at_random(seed, rows.first + row, level.offset);
        for (int d = 0; d < D; ++d) cells.origins[d].at[row] = cell.origin[d] + u32(cell.weight[d]);
      }
    });
  }

  // Corners that differ on the first axis alone mostly share a cache line.
  void prefetch_entries(int n_corners, size_t n_features, const float* table) const {
    for (int corner = 0; corner < n_corners; corner += 2) {
      for (u32 entry : entries[corner].at) NGPNET_PREFETCH(table + entry * n_features);
    }
  }

  void weigh_corners(int n_corners) {
    Column<S>* lower = weights.data();
    each_element(1, [=](int, int row) { lower->set(row, 1.f); });
    for (int axis = 0; 1 << axis < n_corners; ++axis) {
      each_element(1 << axis, [lower, upper = lower + (1 << axis), weight = &cells.weights[axis]](int c, int row) {
        upper[c].set(row, lower[c][row] * (*weight)[row]);
        lower[c].set(row, lower[c][row] * (1.f - (*weight)[row]));
      });
    }
  }

  template <int F> void add_terms(int n_corners, const Column<S>* gradient, Rows rows, float* table) {
    const u32 parity = rows.first / tile_rows % 2;
    each_element(n_corners, [gradient, terms = terms.data(), weights = weights.data()](int corner, int row) {
      float* term = terms + corner * tile_rows * F;
      for (int f = 0; f < F; ++f) term[i64(row) * F + f] = highest_order(weights[corner][row] * gradient[f][row]);
    });
    vectorised([=, entries = entries.data(), terms = terms.data(), owners = owners.data(), residues = residues.data()] {
      using Floats = typename Lanes<F>::Type;
      for (int row = 0; row < rows.count; ++row) {
        for (int corner = 0; corner < n_corners; ++corner) {
          const u32 entry = entries[corner].at[row];
          u32 place = (entry * 0x9e3779b1u >> (32 - residue_bits)) ^ parity;
          place ^= owners[place ^ 1] == entry;
          Floats* sum = reinterpret_cast<Floats*>(table) + entry;
          Floats* cache = reinterpret_cast<Floats*>(residues);
          const u32 source = owners[place] == entry ? place + 1 : 0;
          const Floats term = reinterpret_cast<const Floats*>(terms)[corner * tile_rows + row] + cache[source];
          const Floats before = *sum, after = before + term;
          *sum = after;
          cache[place + 1] = term - (after - before);
          owners[place] = entry;
        }
      }
    });
  }
};

}  // namespace ngpnet::cpu
