// One level of a grid on one tile. Only finding the corners is compiled for each number of axes, and only table
// access for each number of features; the rest loops over whole columns. `x` starts at the grid's first input.
#pragma once

#include "columns.h"
#include "description.h"

namespace ngpnet::cpu {

template <class Body> void with_axes(const Grid& grid, Body body) {
  static_assert(max_grid_inputs == 7);
  with_constant<1, 2, 3, 4, 5, 6, 7>(grid.n_inputs, body);
}

template <class Body> void with_features(const Grid& grid, Body body) {
  with_constant<1, 2, 4, 8, 16, 32>(grid.n_features, body);
}

// One index for each row of a tile.
struct alignas(64) Indices {
  u32 at[tile_rows];
};

// The table entries of the first `n_corners` corners of the cells at `origins`.
inline void find_entries(const Grid& grid, const Level& level, const Indices* origins, int n_corners,
                         Indices* entries) {
  with_axes(grid, [&](auto axes) {
    constexpr int D = decltype(axes)::value;
    const auto find = [=](bool hashed, Hash hash) NGPNET_ALWAYS_INLINE {
      Level known = level;
      known.hashed = hashed;
      for (int corner = 0; corner < n_corners; ++corner) {
        each_row([&](int row) {
          u32 origin[D];
          for (int d = 0; d < D; ++d) origin[d] = origins[d].at[row];
          entries[corner].at[row] = corner_entry(known, hash, origin, corner);
        });
      }
    };
    if (!level.hashed) vectorised([=] { find(false, Hash::CoherentPrime); });
    else if (grid.hash == Hash::CoherentPrime) vectorised([=] { find(true, Hash::CoherentPrime); });
    else if (D <= 3 && grid.hash == Hash::Spatial) vectorised([=] { find(true, Hash::Spatial); });
    else find(true, grid.hash);
  });
}

// Feature f of a corner goes to column `corner * n_features + f`.
inline void read_entries(const Grid& grid, const Level& level, const void* flat, Dtype dtype, const Indices* entries,
                         FloatView corners) {
  with_type(dtype, [&](auto type) {
    with_features(grid, [&](auto features) {
      using T = decltype(type);
      constexpr int F = decltype(features)::value;
      const T* table = static_cast<const T*>(flat) + level.offset;
      vectorised([=, n_corners = grid.n_corners()] {
        for (int corner = 0; corner < n_corners; ++corner) {
          T rows[tile_rows * F];
          NGPNET_HOST_UNROLL(8)
          for (int row = 0; row < tile_rows; ++row) {
            std::memcpy(rows + row * F, table + size_t(entries[corner].at[row]) * F, F * sizeof(T));
          }
          each_row([&](int row) {
            for (int f = 0; f < F; ++f) corners[corner * F + f][row] = widen(rows[row * F + f]);
          });
        }
      });
    });
  });
}

// Where a tile's rows fall in one level: `Cell`, column by column.
template <class S> struct Cells {
  Indices origins[max_grid_inputs];
  Column<S> weights[max_grid_inputs], slopes[max_grid_inputs];  // the slopes are by the input

  void locate(const Grid& grid, const Level& level, const Column<S>* x) {
    using I = Interpolation;
    with_constant<I::Nearest, I::Linear, I::Smoothstep, I::Extrapolating>(grid.interpolation, [&](auto kind) {
      with_constant<false, true>(grid.clamp, [&](auto clamp) {
        with_constant<false, true>(grid.align_corners, [&](auto aligned) {
          this->template locate_by<decltype(kind)::value, decltype(clamp)::value, decltype(aligned)::value>(
              grid.n_inputs, level, x);
        });
      });
    });
  }

  template <Interpolation Kind, bool Clamp, bool AlignCorners>
  void locate_by(int n_axes, const Level& level, const Column<S>* x) {
    each_element(n_axes, [this, x, level](int d, int row) {
      const S position = x[d][row];
      const Cell<1, S> cell(&position, GridLevel<1>{{level.scale(d)}}, Kind, Clamp, AlignCorners);
      origins[d].at[row] = cell.origin[0];
      weights[d].set(row, cell.weight[0]);
      slopes[d].set(row, level.scale(d) * cell.slope[0]);
    });
  }
};

template <class S> class GridTile {
 public:
  GridTile(const Description& field, const Parameters& parameters) : dtype(field.param_dtype), parameters(parameters) {
    for (const Grid& grid : field.grids) {
      entries.resize(std::max<size_t>(entries.size(), grid.n_corners()));
      corners.resize(std::max<size_t>(corners.size(), grid.n_corners() * grid.n_features));
    }
  }

  void forward(const Grid& grid, const Level& level, const Column<S>* x, Column<S>* features) {
    read_corners(grid, level, x);
    fold(corners.data(), grid.n_corners() > 1 ? grid.n_inputs : 0, grid.n_features);
    std::copy_n(corners.data(), grid.n_features, features);
  }

  // Of all the active levels. `gradient` starts at the grid's first column.
  void add_input_gradient(const Grid& grid, const Column<S>* x, const Column<S>* gradient, Column<S>* dx) {
    if (grid.interpolation == Interpolation::Nearest) return;
    for (int l = 0; l < parameters.n_active(grid); ++l) {
      read_corners(grid, grid.levels[l], x);
      project(grid, gradient + l * grid.n_features);
      // The rises across an axis, interpolated over the other axes, are its derivative.
      for (int axis = grid.n_inputs - 1; axis >= 0; --axis) {
        Column<S>* rises = corners.data() + (1 << axis);
        join_faces(corners.data(), 1 << axis, cells.weights[axis]);
        fold(rises, axis, 1);
        const Column<S>* slope = &cells.slopes[axis];
        each_element(1, [=](int, int row) { dx[axis].set(row, dx[axis][row] + (*slope)[row] * (*rises)[row]); });
      }
    }
  }

 private:
  Dtype dtype;
  const Parameters& parameters;
  Cells<S> cells;
  std::vector<Indices> entries;
  Columns<S> corners;

  void read_corners(const Grid& grid, const Level& level, const Column<S>* x) {
    cells.locate(grid, level, x);
    find_entries(grid, level, cells.origins, grid.n_corners(), entries.data());
    if (has_tangents<S> && !parameters.tangent) clear(corners.data(), grid.n_corners() * grid.n_features);
    read_entries(grid, level, parameters.flat, dtype, entries.data(), values(corners.data()));
    if (!parameters.tangent) return;
    read_entries(grid, level, parameters.tangent, Dtype::Float32, entries.data(), highest_orders(corners.data()));
  }

  // Interpolates the first `width` columns towards the next `width`, which become the rises between the two.
  static void join_faces(Column<S>* lower, int width, const Column<S>& weight) {
    each_element(width, [lower, upper = lower + width, &weight](int c, int row) {
      const S rise = upper[c][row] - lower[c][row];
      lower[c].set(row, multiply_add(weight[row], rise, lower[c][row]));
      upper[c].set(row, rise);
    });
  }

  // Interpolates corners of `width` columns over the first `n_axes` axes, into the first corner.
  void fold(Column<S>* first, int n_axes, int width) const {
    for (int axis = n_axes - 1; axis >= 0; --axis) join_faces(first, width << axis, cells.weights[axis]);
  }

  // Leaves one column for each corner: the product of its features with their gradient.
  void project(const Grid& grid, const Column<S>* gradient) {
    Column<S>* columns = corners.data();
    with_features(grid, [&](auto features) {
      each_element(grid.n_corners(), [=](int corner, int row) {
        constexpr int F = decltype(features)::value;
        S sum = 0.f;
        for (int f = 0; f < F; ++f) sum = sum + columns[corner * F + f][row] * gradient[f][row];
        columns[corner].set(row, sum);
      });
    });
  }
};

}  // namespace ngpnet::cpu
