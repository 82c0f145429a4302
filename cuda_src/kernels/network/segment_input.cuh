// Where a segment's inputs come from: a boundary's arrays, or an encoding computed on the spot.
#pragma once

#include "kernels/network/boundary.cuh"
#include "kernels/encoding/encoder.cuh"
#include "tile/matrix.cuh"

namespace ngpnet {

// An `Encoder`'s results, written straight into the warp's rows of an operand matrix.
template <class T, int Width> struct MatrixColumns {
  Matrix<T, Width> matrix;

  NGPNET_FN void set(u32 row, int column, float value) const { at(row, column) = narrow<T>(value); }

  // A grid starts at a multiple of its feature count, so eight of a run never leave their block.
  template <int N> NGPNET_FN void set_run(u32 row, int column, const float (&run)[N]) const {
    constexpr int together = least(N, 8);
    NGPNET_UNROLL
    for (int first = 0; first < N; first += together) {
      float some[together];
      for (int i = 0; i < together; ++i) some[i] = run[first + i];
      store_run(&at(row, column + first), some);
    }
  }

  template <int First, int Count> NGPNET_FN void fill(float value) const {
    if constexpr (First % 8 == 0 && Count % 8 == 0) {
      const float run[8] = {value, value, value, value, value, value, value, value};
      NGPNET_UNROLL
      for (int k = 0; k < Count; k += 16) {
        const int column = k + lane_index() / warp_rows * 8;
        if (k + 16 <= Count || column < Count) set_run(lane_index() % warp_rows, First + column, run);
      }
    } else {
      for_each_item<Count>([&](int row, int k) { set(row, First + k, value); });
    }
  }

 private:
  NGPNET_FN T& at(u32 row, int column) const { return matrix.at(row / 2 + row % 2 * 8, column); }
};

// A boundary's values and tangents as they are stored. A lone grid's tangents are float, and have no scale yet.
template <class Boundary, int N> struct StoredActivations {
  using T = typename Boundary::T;
  using Tangent = typename Boundary::Tangent;
  Operand<T, N> values;
  ScaledOperand<Tangent, N> tangents;

  NGPNET_FN void load(const Boundary& boundary, Rows rows) {
    values = boundary.values.template load<N>(rows, 0, Readers::One);
    if constexpr (Boundary::parts == 2) tangents = boundary.tangents[0].template fetch<N>(rows, 0);
  }

  NGPNET_FN RowScale fitting_tangent_scale() const {
    if constexpr (is_same<T, Tangent>) return tangents.scale();
    else return fitting_scale<T>(to_sums(tangents.values));
  }

  NGPNET_FN Operand<T, N> tangents_under(RowScale scale) const {
    if constexpr (is_same<T, Tangent>) return tangents.under(scale);
    else return to_operand<T>(scaled(to_sums(tangents.values), -scale));
  }
};

}  // namespace ngpnet
