// What each row adds to a grid's table gradient: to each corner of its cell, the corner's weight
// times the gradient by the features. With several parts, the last part of that product.
#pragma once

#include "kernels/encoding/tables.cuh"

namespace ngpnet {

// A cell's corners, in an order that differs from lane to lane. Rows in one cell, as along a ray, would
// otherwise queue for the same word of shared memory. A lane's corner k is the cell's corner k ^ swapped.
template <int D, class S> struct Corners {
  u32 vertices[D][2];
  S weights[D][2];

  NGPNET_FN Corners(const Cell<D, S>& cell, int swapped) {
    NGPNET_UNROLL
    for (int d = 0; d < D; ++d) {
      const bool swaps = swapped >> d & 1;
      const S lower = 1.f - cell.weight[d], upper = cell.weight[d];
      vertices[d][0] = cell.origin[d] + swaps, vertices[d][1] = cell.origin[d] + !swaps;
      weights[d][0] = swaps ? upper : lower, weights[d][1] = swaps ? lower : upper;
    }
  }

  template <class Level> NGPNET_FN u32 entry(const Level& level, Hash hash, int k) const {
    u32 vertex[D];
    NGPNET_UNROLL
    for (int d = 0; d < D; ++d) vertex[d] = k >> d & 1 ? vertices[d][1] : vertices[d][0];
    return corner_entry(level, hash, vertex, 0);
  }

  // `value` times the corner's weights on the axes from `first_axis` on. Corners share the partial products.
  NGPNET_FN S weighted(S value, int k, int first_axis = 0) const {
    NGPNET_UNROLL
    for (int d = D - 1; d >= first_axis; --d) value = value * (k >> d & 1 ? weights[d][1] : weights[d][0]);
    return value;
  }
};

template <class Config> struct Scatter {
  using Grid = typename Config::Grid;
  using Level = typename Grid::Level;
  using Map = typename Grid::Map;
  using Encoding = typename Config::Encoding;
  static constexpr int D = Grid::n_inputs, F = Grid::n_features, parts = Encoding::parts;
  static constexpr int corners = Grid::interpolation == Interpolation::Nearest ? 1 : 1 << D;
  using S = Scalar<parts>;

  Batch batch;
  int active_levels;
  Inputs<Encoding> inputs;
  JetArray<float, Encoding::n_columns, parts> gradients;
  u64 seed;
  const u64* seed_offset;  // may be null

  // R consecutive rows, from a multiple of R that is below n, with one wide load for each array.
  // Past the end, points repeat the last one and gradients are zero.
  template <int R> NGPNET_FN void load_points(int first, int n, S (&points)[R][D]) const {
    static_assert(R == 1 || parts <= 2);
    constexpr int width = Encoding::n_inputs;
    using Run = Vector<typename Encoding::Input, R * width>;
    const bool is_aligned =
        is_aligned_for<Run>(inputs.x.data) && (!Encoding::has_ddx || is_aligned_for<Run>(inputs.ddx.data));
    if (R > 1 && width <= D + 1 && is_aligned && first + R <= n) {
      const Run x = *reinterpret_cast<const Run*>(&inputs.x.at(first, 0));
      const Run ddx = Encoding::has_ddx ? *reinterpret_cast<const Run*>(&inputs.ddx.at(first, 0)) : Run{};
      NGPNET_UNROLL
      for (int r = 0; r < R; ++r) {
        const auto read = [&](int i) {
          const float both[] = {widen(x[r * width + i]), widen(ddx[r * width + i])};
          return make_scalar<parts>([&](int part) { return both[part > 0]; });
        };
        MapChain<Map>::evaluate(read, consecutive<D>(Grid::first_input), points[r]);
      }
    } else {
      NGPNET_UNROLL
      for (int r = 0; r < R; ++r) inputs.template load<Map>(least(first + r, n - 1), Grid::first_input, points[r]);
    }
  }

  template <int R> NGPNET_FN void load_gradients(int first, int l, int feature, S (&run)[R]) const {
    const auto load = [&](const auto& array) {
      return *reinterpret_cast<const Vector<float, R>*>(array.word(first, Grid::column + l * F + feature));
    };
    const Vector<float, R> values = load(gradients.values);
    LaterParts<Vector<float, R>, parts> tangents;
    for_each_index<parts - 1>([&](auto k) { tangents[k.value] = load(gradients.tangents[k.value]); });
    for (int r = 0; r < R; ++r)
      run[r] = make_scalar<parts>([&](int part) { return part == 0 ? values[r] : tangents[part - 1][r]; });
  }

  static constexpr int prefetched_rows = 16;

  NGPNET_FN void prefetch_gradients(int first, int l, int feature) const {
    prefetch_to_l2(gradients.values.word(first, Grid::column + l * F + feature));
  }

  NGPNET_FN Cell<D, S> cell(int row, const S (&point)[D], const Level& level) const {
    Cell<D, S> found = locate<Grid>(point, level);
    if constexpr (Grid::stochastic && parts == 1) {
      found.collapse_at_random(seed + (seed_offset ? *seed_offset : 0), batch.first_row + row, level.offset);
    }
    return found;
  }

  // Bounds the sum over the corners of what a row adds. The weights sum to 1, and their tangents
  // to at most twice the steepest slope (1.5, Smoothstep's) times the distance moved.
  static NGPNET_FN float magnitude(S gradient, const S (&point)[D], const Level& level) {
    if constexpr (parts == 1) {
      return fabsf(gradient);
    } else if constexpr (parts > 2) {
      // The steepest curvature would be far too coarse a bound. So this takes the cell's own weights, of which an
      // axis has two, with opposite tangents.
      const Cell<D, S> cell = locate<Grid>(point, level);
      S bound = S::of([&](int part) { return fabsf(gradient.part[part]); });
      NGPNET_UNROLL
      for (int d = 0; d < D; ++d)
        bound = bound * S::of([&](int part) { return part == 0 ? 1.f : 2.f * fabsf(cell.weight[d].part[part]); });
      return highest_order(bound);
    } else {
      float distance = 0.f;
      for (int d = 0; d < D; ++d) distance += fabsf(point[d].tangent * (Level::is_even ? 1.f : level.scale(d)));
      const float shared_scale = Level::is_even ? level.scale(0) : 1.f;
      return fabsf(gradient.tangent) + fabsf(gradient.value) * (3.f * fabsf(shared_scale) * distance);
    }
  }

  // NaN unless the position is finite, and then 0.
  static NGPNET_FN float position_fault(const Cell<D, S>& cell) {
    float sum = primal(cell.weight[0]);
    for (int d = 1; d < D; ++d) sum += primal(cell.weight[d]);
    return 0.f * sum;
  }
};

}  // namespace ngpnet
