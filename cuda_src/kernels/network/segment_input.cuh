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

// A warp's rows of a narrow `Array`. They are loaded long before their use, which is from shared memory.
template <class Array> struct StagedRows {};

template <class T, int Width> struct StagedRows<RowMajor<T, Width>> {
  static constexpr int count = divide_up(warp_rows * Width, 32);
  T words[count];

  NGPNET_FN void load(RowMajor<T, Width> from, Rows rows) {
    NGPNET_UNROLL
    for (int k = 0; k < count; ++k)
      words[k] = from.data[least(rows.readable().first * Width + 32 * k + lane_index(), rows.n * Width - 1)];
  }

  // Into that warp's part of the team's `room`. The result has only these rows.
  NGPNET_FN RowMajor<T, Width> put(char* room, int warp, Rows rows) const {
    T* const first = reinterpret_cast<T*>(room) + warp * 32 * count;
    NGPNET_UNROLL
    for (int k = 0; k < count; ++k) first[32 * k + lane_index()] = words[k];
    sync_warp();
    return {first - rows.readable().first * Width};
  }
};

// A boundary's values and tangents as they are stored. A lone grid's tangents are float, and have no scale yet.
template <class Boundary, int N> struct StoredActivations {
  using T = typename Boundary::T;
  using Tangent = typename Boundary::Tangent;
  static constexpr int parts = Boundary::parts;
  Operand<T, N> values;
  LaterParts<ScaledOperand<Tangent, N>, parts> tangents;

  NGPNET_FN void load(const Boundary& boundary, Rows rows) {
    values = boundary.values.template load<N>(rows, 0, Readers::One);
    NGPNET_UNROLL
    for (int k = 0; k < parts - 1; ++k) tangents[k] = boundary.tangents[k].template fetch<N>(rows, 0);
  }

  NGPNET_FN JetScale<parts> scale() const {
    JetScale<parts> fit = {};
    NGPNET_UNROLL
    for (int k = 0; k < parts - 1; ++k) {
      if constexpr (is_same<T, Tangent>) fit[k + 1] = tangents[k].scale();
      else fit[k + 1] = fitting_scale<T>(to_sums(tangents[k].values));
    }
    return fit;
  }

  NGPNET_FN Jet<Operand<T, N>, parts> under(JetScale<parts> wanted) const {
    Jet<Operand<T, N>, parts> x = {values};
    NGPNET_UNROLL
    for (int k = 0; k < parts - 1; ++k) {
      if constexpr (is_same<T, Tangent>) x[k + 1] = tangents[k].under(wanted[k + 1]);
      else x[k + 1] = to_operand<T>(scaled(to_sums(tangents[k].values), -wanted[k + 1]));
    }
    return x;
  }
};

}  // namespace ngpnet
