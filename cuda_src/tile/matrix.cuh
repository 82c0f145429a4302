// A matrix in shared memory, as a row-major grid of contiguous 8x8 blocks. Every engine reads this
// one layout either way round, and both fragments and blocks reach it without bank conflicts.
#pragma once

#include "tile/fragments.cuh"

namespace ngpnet {

template <class T, int Columns> struct Matrix {
  static constexpr int block_bytes = 64 * sizeof(T);
  static constexpr int block_row_bytes = Columns / 8 * block_bytes;
  char* data;

  NGPNET_FN T* block(int i, int j) const { return reinterpret_cast<T*>(data + i * block_row_bytes + j * block_bytes); }
  NGPNET_FN T& at(u32 row, u32 column) const { return block(row / 8, column / 8)[row % 8 * 8 + column % 8]; }
  NGPNET_FN Pair<T>& pair_of_lane(int i, int j) const { return reinterpret_cast<Pair<T>*>(block(i, j))[lane_index()]; }
  NGPNET_FN Matrix from_row(int row) const { return {data + row / 8 * block_row_bytes}; }
  NGPNET_FN Matrix from_column(int column) const { return {data + column / 8 * block_bytes}; }

  // What a lane names to move the four blocks from (i, j): first down then across, or the reverse.
  template <bool DownFirst> NGPNET_FN T* row_of_lane(int i, int j) const {
    const int low = lane_index() / 8 % 2, high = lane_index() / 16;
    return block(i, j) + (DownFirst ? low * Columns / 8 + high : high * Columns / 8 + low) * 64 + lane_index() % 8 * 8;
  }

  // The lane's pairs of the four blocks from (i, j) down.
  NGPNET_FN void load_down(int i, int j, Pair<T> (&pairs)[4]) const {
    if constexpr (is_float<T>) {
      for (int k = 0; k < 4; ++k) pairs[k] = pair_of_lane(i + k, j);
    } else {
      load_matrices<false>(pairs, block(i + lane_index() / 8, j) + lane_index() % 8 * 8);
    }
  }

  // These two move the first 16 rows, of which row g + 8h is the warp's row 2g + h.
  NGPNET_FN Operand<T, Columns> load() const {
    Operand<T, Columns> x;
    if constexpr (is_float<T>) {
      for_each_pair<Columns>([&](int j, int h) { x.at[j][h] = pair_of_lane(h, j); });
    } else {
      NGPNET_UNROLL
      for (int j = 0; j < Columns / 8; j += 2) {
        u32 m[4];
        load_matrices<false>(m, row_of_lane<true>(0, j));
        for (int i = 0; i < 4; ++i) x.at[j + i / 2][i % 2] = m[i];
      }
    }
    return x;
  }

  template <bool WholeMatrices, int N> NGPNET_FN void store(const Operand<T, N>& x) const {
    if constexpr (WholeMatrices) {
      NGPNET_UNROLL
      for (int j = 0; j < N / 8; j += 2) {
        store_matrices(row_of_lane<true>(0, j), {x.at[j][0], x.at[j][1], x.at[j + 1][0], x.at[j + 1][1]});
      }
    } else {
      for_each_pair<N>([&](int j, int h) { pair_of_lane(h, j) = x.at[j][h]; });
    }
  }
};

}  // namespace ngpnet
