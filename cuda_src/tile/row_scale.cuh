// Gradients and tangents can have any size, and float16 has little range. So each row is stored
// as (true value) / 2^exponent with an exponent of its own, and no row can spoil another.
// The other types have float's range: their exponents are the constant 0, and compile away.
#pragma once

#include "tile/fragments.cuh"

namespace ngpnet {

// The exponents of a lane's two rows.
struct RowScale {
  int at[2];

  friend NGPNET_FN RowScale operator+(RowScale a, RowScale b) { return {a.at[0] + b.at[0], a.at[1] + b.at[1]}; }
  friend NGPNET_FN RowScale operator-(RowScale a, RowScale b) { return {a.at[0] - b.at[0], a.at[1] - b.at[1]}; }
  NGPNET_FN RowScale operator-() const { return {-at[0], -at[1]}; }
  NGPNET_FN float factor(int h) const { return power_of_two(at[h]); }
};

NGPNET_FN RowScale both_rows(int exponent) { return {exponent, exponent}; }

// A scale that suits numbers of either.
NGPNET_FN RowScale covering(RowScale a, RowScale b) {
  return {least(greatest(a.at[0], b.at[0]), highest_exponent), least(greatest(a.at[1], b.at[1]), highest_exponent)};
}

// One that suits all four lanes of a row.
NGPNET_FN RowScale covering_row(RowScale own) {
  for (int mask = 1; mask < 4; mask *= 2)
    own = covering(own, {shuffle_xor(own.at[0], mask), shuffle_xor(own.at[1], mask)});
  return own;
}

// Puts `largest` in [2, 4): later layers may grow it 2^14 times, or shrink it as much, without loss.
template <class T> NGPNET_FN int fitting_exponent(float largest) {
  return is_half<T> ? clamp_exponent(exponent_above(largest) - 2) : 0;
}

// For the values x * 2^given. It is at most 126 below `given`, so that their difference has a float.
template <class T, int N> NGPNET_FN RowScale fitting_scale(const Sums<N>& x, RowScale given = {}) {
  RowScale scale = {};
  if constexpr (is_half<T>) {
    float largest[2] = {};
    for_each_element<N>([&](int j, int h, int e) { largest[h] = fmaxf(largest[h], fabsf(x.at[j][h][e])); });
    NGPNET_UNROLL
    for (int h = 0; h < 2; ++h) {
      largest[h] = fmaxf(largest[h], shuffle_xor(largest[h], 1));
      scale.at[h] = clamp_exponent(fitting_exponent<T>(fmaxf(largest[h], shuffle_xor(largest[h], 2))) + given.at[h]);
    }
  }
  return scale;
}

template <int N> NGPNET_FN Sums<N> scaled(Sums<N> x, RowScale by) {
  const float factor[2] = {by.factor(0), by.factor(1)};
  for_each_element<N>([&](int j, int h, int e) { x.at[j][h][e] *= factor[h]; });
  return x;
}

// For exponents of at most 0.
template <class T, int N> NGPNET_FN Operand<T, N> scaled(Operand<T, N> x, RowScale by) {
  if constexpr (is_half<T>) {
    const u32 factor[2] = {pack_pair<T>(by.factor(0), by.factor(0)), pack_pair<T>(by.factor(1), by.factor(1))};
    for_each_pair<N>([&](int j, int h) { x.at[j][h] = multiply_halves(x.at[j][h], factor[h]); });
  }
  return x;
}

}  // namespace ngpnet
