// float32 products at a third of the 16-bit rate. A number is the sum of a high and a low 16-bit one, and a product is
// low * high + high * low + high * high. `Engine` multiplies those.
//
// Tensor cores round their sums towards zero. So the small terms go first, and long sums stay outside.
#pragma once

#include "tile/column_groups.cuh"
#include "tile/engines.cuh"
#include "tile/weights.cuh"

namespace ngpnet {

template <class T> struct SplitPair {
  u32 high, low;

  // The low numbers are stored times `gain`.
  NGPNET_FN SplitPair(float first, float second, float gain) : high(pack_pair<T>(first, second)) {
    const Vector<float, 2> rounded = unpack_pair<T>(high);
    low = pack_pair<T>((first - rounded[0]) * gain, (second - rounded[1]) * gain);
  }
};

// ---- Rows times weights, 64 terms at a time. Later layers amplify the error, so these take float16's 22 bits. Each
// row, and the weights of each 8 results, has an exponent of its own. Numbers down to 2^-28 of the largest under one
// exponent keep all their bits.

constexpr float low_gain = 0x1p11f;
// Takes a fitting exponent to one that puts the largest number just under 2^14.
NGPNET_FN int raised(int fitting) { return clamp_exponent(fitting - 12); }

struct SplitRows {
  Operand<Half, 2 * group_width> low_then_high;
  RowScale scale;

  NGPNET_FN explicit SplitRows(const Operand<float, group_width>& given) {
    Sums<group_width> x = to_sums(given);
    scale = fitting_scale<Half>(x);
    scale = {raised(scale.at[0]), raised(scale.at[1])};
    x = scaled(x, -scale);
    for_each_pair<group_width>([&](int j, int h) {
      const SplitPair<Half> pair(x.at[j][h][0], x.at[j][h][1], low_gain);
      low_then_high.at[j][h] = pair.low, low_then_high.at[group_width / 8 + j][h] = pair.high;
    });
  }
};

// In shared memory, for N results: along the summed side the high numbers and then the low ones, and after them a
// factor for each 8 results. With `Transpose`, the summed side is the rows.
template <int N, bool Transpose> struct SplitWeights {
  static constexpr int bytes = 2 * group_width * N * sizeof(Half) + 128;
  char* data;

  // Copies the piece from a layer's result `first_made` and term `first_summed` on. A warp takes 8 results at a time.
  template <class Layer, int Threads, class P>
  NGPNET_FN void stage(const P* params, int first_made, int first_summed) const {
    NGPNET_UNROLL_BY(2)
    for (int made = thread_index() / 32 * 8; made < N; made += Threads / 4) {
      const auto row_of = [&](int i) { return Transpose ? 32 * i + lane_index() : made + lane_index() % 8; };
      const auto column_of = [&](int i) { return Transpose ? made : 32 * i + lane_index() / 8 * 8; };
      float runs[2][8];
      u32 largest = 0;
      for (int i = 0; i < 2; ++i) {
        load_weights<Layer>(params, row_of(i) + (Transpose ? first_summed : first_made),
                            column_of(i) + (Transpose ? first_made : first_summed), runs[i]);
        for (int e = 0; e < 8; ++e) largest = greatest(largest, magnitude_bits(runs[i][e]));
      }
      const int exponent = raised(fitting_exponent<Half>(float_from_bits(warp_max(largest))));
      if (lane_index() == 0) factor(made / 8) = power_of_two(exponent);
      for (int i = 0; i < 2; ++i) {
        Vector<u32, 4> high, low;
        for (int e = 0; e < 4; ++e) {
          const float down = power_of_two(-exponent);
          const SplitPair<Half> pair(runs[i][2 * e] * down, runs[i][2 * e + 1] * down, low_gain);
          high[e] = pair.high, low[e] = pair.low;
        }
        *reinterpret_cast<Vector<u32, 4>*>(&from(0, 0).at(row_of(i), column_of(i))) = high;
        *reinterpret_cast<Vector<u32, 4>*>(&from(0, group_width).at(row_of(i), column_of(i))) = low;
      }
    }
  }

  // sums += x times the weights.
  template <class Engine> NGPNET_FN void multiply(Sums<N>& sums, const SplitRows& x) const {
    Operand<Half, group_width> high;
    for_each_pair<group_width>([&](int j, int h) { high.at[j][h] = x.low_then_high.at[group_width / 8 + j][h]; });
    for_each_group<N>([&](auto first, auto width) {
      constexpr int c = decltype(first)::value, n = decltype(width)::value;
      Sums<n> terms;
      Engine::template multiply<Transpose, false>(terms, x.low_then_high, from(c, 0));
      Engine::template wait<0>(terms);
      for_each_element<n>([&](int j, int h, int e) { terms.at[j][h][e] *= 1.f / low_gain; });
      sync_warp();  // or ptxas loads the next weights so early that sums spill
      Engine::template multiply<Transpose, true>(terms, high, from(c, 0));
      Engine::template wait<0>(terms);
      for_each_element<n>([&](int j, int h, int e) {
        sums.at[c / 8 + j][h][e] += terms.at[j][h][e] * factor(c / 8 + j) * x.scale.factor(h);
      });
    });
  }

 private:
  NGPNET_FN auto from(int made, int summed) const {
    const Matrix<Half, Transpose ? N : 2 * group_width> all = {data};
    return Transpose ? all.from_row(summed).from_column(made) : all.from_row(made).from_column(summed);
  }
  NGPNET_FN float& factor(int j) const { return reinterpret_cast<float*>(data + bytes - 128)[j]; }
};

// ---- Weight gradients. Nothing amplifies their error, so these take bfloat16's 16 bits, and need no exponents.

template <int Columns> struct SplitMatrix {
  Matrix<BFloat, Columns> high, low;

  // Fills the 16 rows from `row` on.
  template <bool WholeMatrices> NGPNET_FN void store(int row, const Operand<float, Columns>& x) const {
    Operand<BFloat, Columns> highs, lows;
    for_each_pair<Columns>([&](int j, int h) {
      const SplitPair<BFloat> pair(x.at[j][h][0], x.at[j][h][1], 1.f);
      highs.at[j][h] = pair.high, lows.at[j][h] = pair.low;
    });
    high.from_row(row).template store<WholeMatrices>(highs);
    low.from_row(row).template store<WholeMatrices>(lows);
  }
};

// As `Engine::outer`.
template <class Engine, int Rows, int N, int M>
NGPNET_FN void split_outer(Sums<N>& sums, SplitMatrix<M> left, int m, SplitMatrix<N> right) {
  for_each_group<N>([&](auto first, auto width) {
    constexpr int c = decltype(first)::value, n = decltype(width)::value;
    Sums<n> terms = {};
    Engine::template wait<0>(terms);
    Engine::template outer<Rows>(terms, left.low, m, right.high.from_column(c));
    Engine::template outer<Rows>(terms, left.high, m, right.low.from_column(c));
    Engine::template outer<Rows>(terms, left.high, m, right.high.from_column(c));
    Engine::template wait<0>(terms);
    for_each_element<n>([&](int j, int h, int e) { sums.at[c / 8 + j][h][e] += terms.at[j][h][e]; });
  });
}

}  // namespace ngpnet
