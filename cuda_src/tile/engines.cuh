// The ways to multiply, behind one interface. For a warp's 16 rows:
//
//   multiply<Transpose, Add>(sums, a, w)   sums (+)= a w^T, or with Transpose a w
//   outer<Rows>(sums, left, m, right)      sums += (columns m to m + 15 of left)^T right
//
// Results may be read only after `wait`, which lets the last `Pending` products run on.
// Matrices that were stored by hand need `publish` before the barrier that hands them over.
#pragma once

#include "tile/matrix.cuh"

namespace ngpnet {

struct SynchronousEngine {
  static constexpr bool stores_matrices = false, is_asynchronous = false;
  static NGPNET_FN void publish() {}
  template <int Pending, int N> static NGPNET_FN void wait(Sums<N>&) {}
};

// Plain multiply-adds, for float32 on sm_75.
struct FloatEngine : SynchronousEngine {
  using Type = float;

  template <bool Transpose, bool Add, int N, int K, int Columns>
  static NGPNET_FN void multiply(Sums<N>& sums, const Operand<float, K>& a, Matrix<float, Columns> w) {
    if (!Add) sums = {};
    // A row is spread over four lanes, which take turns to hand out their columns.
    NGPNET_ROLLED
    for (int owner = 0; owner < 4; ++owner) {
      NGPNET_UNROLL
      for (int i = 0; i < K / 8; ++i) {
        float x[2][2];
        for_each_element<8>([&](int, int h, int k) { x[h][k] = shuffle(a.at[i][h][k], (lane_index() & ~3) + owner); });
        const int summed = 2 * owner, own = column_of_lane(0);
        NGPNET_UNROLL
        for (int j = 0; j < N / 8; ++j) {
          const float* corner = Transpose ? w.block(i, j) + 8 * summed + own : w.block(j, i) + 8 * own + summed;
          const Pair<float> square[2] = {pair_at(corner), pair_at(corner + 8)};
          for_each_element<8>([&](int, int h, int e) {
            for (int k = 0; k < 2; ++k) sums.at[j][h][e] += x[h][k] * (Transpose ? square[k][e] : square[e][k]);
          });
        }
      }
    }
  }

  template <int Rows, int N, int M>
  static NGPNET_FN void outer(Sums<N>& sums, Matrix<float, M> left, int m, Matrix<float, N> right) {
    NGPNET_ROLLED
    for (int row = 0; row < Rows; ++row) {
      const float x[2] = {left.at(row, m + lane_index() / 4), left.at(row, m + 8 + lane_index() / 4)};
      NGPNET_UNROLL
      for (int j = 0; j < N / 8; ++j) {
        const Pair<float> y = pair_at(&right.at(row, column_of_lane(0)) + 64 * j);
        for_each_element<8>([&](int, int h, int e) { sums.at[j][h][e] += x[h] * y[e]; });
      }
    }
  }

 private:
  static NGPNET_FN Pair<float> pair_at(const float* first) { return *reinterpret_cast<const Pair<float>*>(first); }
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
// The header of a device function may be compiled for an older card than the one it was made for.
using SplitEngine = FloatEngine;
#else
// float32 on tensor cores, from sm_80 on. A number is a high and a low part of 11 bits each, both with float's range,
// and a product is high * high + high * low + low * high.
struct SplitEngine : SynchronousEngine {
  using Type = float;

  // The instruction gives lane 4g + t the terms t and t + 4. Any two will do, if both operands agree.
  template <bool Transpose, bool Add, int N, int K, int Columns>
  static NGPNET_FN void multiply(Sums<N>& sums, Operand<float, K> a, Matrix<float, Columns> w) {
    if (!Add) sums = {};
    // Down a block's column, half the lanes start with their second term, or two would share each bank.
    const bool swaps = Transpose && lane_index() % 4 >= 2;
    const int first = 8 * (column_of_lane(0) + swaps) + lane_index() / 4;
    // Unrolled, ptxas puts the additions off until it spills. So the next columns move down to the first registers.
    NGPNET_ROLLED
    for (int k = 0; k < K / 8; k += 2) {
      step(
          sums, [&](int i, int h, int e) { return swaps ? a.at[i][h][1 - e] : a.at[i][h][e]; },
          [&](int i, int j) {
            if constexpr (Transpose) return Pair<float>{w.block(k + i, j)[first], w.block(k + i, j)[first ^ 8]};
            else return w.pair_of_lane(j, k + i);
          });
      for_each_pair<K - 16>([&](int j, int h) { a.at[j][h] = a.at[j + 2][h]; });
    }
  }

  template <int Rows, int N, int M>
  static NGPNET_FN void outer(Sums<N>& sums, Matrix<float, M> left, int m, Matrix<float, N> right) {
    const int first = 8 * (lane_index() % 4) + lane_index() / 4;
    NGPNET_ROLLED
    for (int k = 0; k < Rows / 8; k += 2) {
      step(
          sums, [&](int i, int h, int e) { return left.block(k + i, m / 8 + h)[first + 32 * e]; },
          [&](int i, int j) { return Pair<float>{right.block(k + i, j)[first], right.block(k + i, j)[first + 32]}; });
    }
  }

 private:
  // The high part is rounded to the nearest, so that what the low one loses has no bias.
  template <int N> struct Split {
    u32 high[N], low[N];

    NGPNET_FN explicit Split(const Vector<float, N>& x) {
      for (int i = 0; i < N; ++i)
        high[i] = (bits_of(x[i]) + 0x1000) & ~0x1fffu, low[i] = bits_of(x[i] - float_from_bits(high[i]));
    }
  };

  // Adds 16 terms, in halves i. Tensor cores round sums towards zero, so small terms go first and long sums stay
  // outside.
  template <int N, class Left, class Right>
  static NGPNET_FN void step(Sums<N>& sums, const Left& left, const Right& right) {
    const auto half = [&](int i) { return Split<4>({left(i, 0, 0), left(i, 1, 0), left(i, 0, 1), left(i, 1, 1)}); };
    const Split<4> a[] = {half(0), half(1)};
    NGPNET_UNROLL
    for (int j = 0; j < N / 8; ++j) {
      const Split<2> b[] = {Split<2>(right(0, j)), Split<2>(right(1, j))};
      float terms[4] = {};
      for (int i = 0; i < 2; ++i) {
        warp_mma_tf32(terms, a[i].low, b[i].high[0], b[i].high[1]);
        warp_mma_tf32(terms, a[i].high, b[i].low[0], b[i].low[1]);
      }
      for (int i = 0; i < 2; ++i) warp_mma_tf32(terms, a[i].high, b[i].high[0], b[i].high[1]);
      for (int i = 0; i < 4; ++i) sums.at[j][i / 2][i % 2] += terms[i];
    }
  }
};
#endif

// mma.sync, on sm_75 and up. A team that `HasCompany` on its multiprocessor leaves it to the others to hide its loads.
template <class T, bool HasCompany = false> struct WarpEngine : SynchronousEngine {
  using Type = T;

  template <bool Transpose, bool Add, int N, int K, int Columns>
  static NGPNET_FN void multiply(Sums<N>& sums, const Operand<T, K>& a, Matrix<T, Columns> w) {
    if (!Add) sums = {};
    NGPNET_UNROLL
    for (int k = 0; k < K / 8; k += 2)
      step<Transpose>(sums, {a.at[k][0], a.at[k][1], a.at[k + 1][0], a.at[k + 1][1]}, w, k);
  }

  template <int Rows, int N, int M, int Columns>
  static NGPNET_FN void outer(Sums<N>& sums, Matrix<T, M> left, int m, Matrix<T, Columns> right) {
    // Unrolled, ptxas loads so far ahead that sums spill.
    NGPNET_UNROLL_BY(Columns > 64 ? 1 : HasCompany ? 2 : Rows)
    for (int k = 0; k < Rows / 8; k += 2) {
      u32 a[4];
      load_matrices<true>(a, left.template row_of_lane<false>(k, m / 8));
      step<true>(sums, a, right, k);
    }
  }

 private:
  // Adds the 16 terms from 8k on.
  template <bool Transpose, int N, int Columns>
  static NGPNET_FN void step(Sums<N>& sums, const u32 (&a)[4], Matrix<T, Columns> w, int k) {
    NGPNET_UNROLL
    for (int j = 0; j < N / 8; j += 2) {
      u32 b[4];
      load_matrices<Transpose>(b, w.template row_of_lane<Transpose>(Transpose ? k : j, Transpose ? j : k));
      warp_mma<T>(&sums.at[j][0][0], a, b[0], b[1]);
      warp_mma<T>(&sums.at[j + 1][0][0], a, b[2], b[3]);
    }
  }
};

// wgmma, on sm_90. Four consecutive warps make each call together, with consecutive values of m.
template <class T> struct WarpgroupEngine {
  using Type = T;
  static constexpr bool stores_matrices = true, is_asynchronous = true;

  static NGPNET_FN void publish() { fence_shared_for_products(); }

  template <int Pending, int N> static NGPNET_FN void wait(Sums<N>& sums) {
    warpgroup_wait<Pending>();
    pin(sums);
  }

  template <bool Transpose, bool Add, int N, int K, int Columns>
  static NGPNET_FN void multiply(Sums<N>& sums, Operand<T, K> a, Matrix<T, Columns> w) {
    constexpr int across = w.block_bytes, down = w.block_row_bytes;
    constexpr int k_stride = Transpose ? down : across, n_stride = Transpose ? across : down;
    const u64 b = matrix_descriptor(w.data, k_stride, n_stride);
    for_each_pair<K>([&](int j, int h) { pin_register(a.at[j][h]); });
    if (Add) pin(sums);
    warpgroup_begin();
    for_each_index<K / 16>([&](auto step) {
      constexpr int k = 2 * decltype(step)::value;
      const u32 terms[4] = {a.at[k][0], a.at[k][1], a.at[k + 1][0], a.at[k + 1][1]};
      for_each_piece<N>([&](auto width, int j) {
        warpgroup_mma<T, decltype(width)::value, Transpose, (Add || k > 0)>(&sums.at[j][0][0], terms,
                                                                            moved(b, k * k_stride + j * n_stride));
      });
    });
    warpgroup_commit();
  }

  template <int Rows, int N, int M, int Columns>
  static NGPNET_FN void outer(Sums<N>& sums, Matrix<T, M> left, int m, Matrix<T, Columns> right) {
    const u64 a = matrix_descriptor(left.block(0, m / 64 * 8), left.block_row_bytes, left.block_bytes);
    const u64 b = matrix_descriptor(right.data, right.block_row_bytes, right.block_bytes);
    warpgroup_begin();
    NGPNET_UNROLL
    for (int k = 0; k < Rows / 8; k += 2) {
      for_each_piece<N>([&](auto width, int j) {
        warpgroup_mma_transposed<T, decltype(width)::value>(
            &sums.at[j][0][0], moved(a, k * left.block_row_bytes),
            moved(b, k * right.block_row_bytes + j * right.block_bytes));
      });
    }
    warpgroup_commit();
  }

 private:
  template <int N> static NGPNET_FN void pin(Sums<N>& sums) {
    for_each_element<N>([&](int j, int h, int e) { pin_register(sums.at[j][h][e]); });
  }

  // The address is in the low word, and never carries out of it.
  static NGPNET_FN u64 moved(u64 descriptor, int bytes) {
    return (descriptor >> 32 << 32) | (u32(descriptor) + bytes / 16);
  }

  // Covers N columns with instructions of the widths that exist: visit(width, first column / 8).
  template <int N, int First = 0, class Visit> static NGPNET_FN void for_each_piece(const Visit& visit) {
    constexpr int left = N - First, width = left >= 256   ? 256
                                            : left >= 128 ? 128
                                            : left >= 64  ? 64
                                            : left >= 32  ? 32
                                                          : 16;
    visit(Index<width>(), First / 8);
    if constexpr (width < left) for_each_piece<N, First + width>(visit);
  }
};

}  // namespace ngpnet
