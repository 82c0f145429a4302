// Per-row arrays that keep something for each group of 64 columns: its signs, or its exponent.
#pragma once

#include "tile/buffers.cuh"

namespace ngpnet {

constexpr int group_width = 64;

// Calls visit(first, width), both as an Index, for each group of 64 among N columns.
template <int N, class Visit> NGPNET_FN void for_each_group(const Visit& visit) {
  for_each_index<divide_up(N, group_width)>([&](auto group) {
    constexpr int first = decltype(group)::value * group_width;
    visit(Index<first>(), Index<least(group_width, N - first)>());
  });
}

// Which of a lane's elements are above zero: a word for each group of columns. As a pair's numbers do, its bits lie in
// the two halves of the word. The first pair has the highest.
template <int N> struct Signs {
  u32 words[divide_up(N, group_width)];

  template <int First, int Width> NGPNET_FN Signs<Width> group() const { return {words[First / group_width]}; }

  // As 1 and -1.
  NGPNET_FN Sums<N> values() const {
    Sums<N> x;
    for_each_element<N>([&](int j, int h, int e) {
      x.at[j][h][e] = words[8 * j / group_width] & 1u << (16 * e + 15 - (2 * j + h) % 16) ? 1.f : -1.f;
    });
    return x;
  }

  // 16-bit numbers, with 0 for those whose element is not above zero.
  template <class T> NGPNET_FN Operand<T, N> masked(Operand<T, N> x) const {
    for_each_pair<N>(
        [&](int j, int h) { x.at[j][h] &= spread_high_bits(words[8 * j / group_width] << (2 * j + h) % 16); });
    return x;
  }
};

// The `Signs` of each 16 rows: [group][lane].
template <int Width> struct SignBits {
  u32* data;
  int gap;  // as in `TiledArray`

  template <int N> NGPNET_FN void store(Rows rows, int first_column, const Sums<N>& x) const {
    for_each_group<N>([&](auto first, auto width) {
      // Unlike a comparison, this takes two instructions, and unlike -x, it leaves neither zero negative.
      u32 halves[2] = {};
      for_each_element<decltype(width)::value>([&](int j, int h, int e) {
        halves[e] = halves[e] << 1 | bits_of(0.f - x.at[first.value / 8 + j][h][e]) >> 31;
      });
      const u32 bits = (halves[1] << 16 | halves[0]) << (16 - width.value / 4);
      if (rows.any() && first_column + first.value < Width) at(rows, first_column + first.value) = bits;
    });
  }

  template <int N> NGPNET_FN Signs<N> load(Rows rows, int first_column) const {
    Signs<N> x;
    NGPNET_UNROLL
    for (int c = 0; c < N; c += group_width)
      x.words[c / group_width] = first_column + c < Width ? at(rows.readable(), first_column + c) : 0;
    return x;
  }

  NGPNET_FN void prefetch(Rows rows) const {
    if (rows.any() && lane_index() < n_groups) prefetch_to_l2(&at(rows, lane_index() * group_width));
  }

 private:
  static constexpr int n_groups = divide_up(Width, group_width);
  NGPNET_FN u32& at(Rows rows, int column) const {
    const int gaps = rows.first / tile_rows * gap * tile_rows;
    return data[gaps + (rows.first / warp_rows * n_groups + column / group_width) * 32 + lane_index()];
  }
};

// Columns of `ScaledArray` as they are stored, so that nothing waits for their loads until they are used.
template <class T, int N> struct ScaledOperand {
  Operand<T, N> values;
  RowScale scales[divide_up(N, group_width)];

  NGPNET_FN RowScale scale() const {
    RowScale all = scales[0];
    for (int g = 1; g < divide_up(N, group_width); ++g) all = covering(all, scales[g]);
    return all;
  }

  NGPNET_FN Sums<N> true_values() const {
    Sums<N> x = to_sums(values);
    for_each_element<N>([&](int j, int h, int e) { x.at[j][h][e] *= scales[8 * j / group_width].factor(h); });
    return x;
  }

  // `wanted` covers `scale()`.
  NGPNET_FN Operand<T, N> under(RowScale wanted) const {
    Operand<T, N> x;
    for_each_group<N>([&](auto first, auto width) {
      constexpr int c = decltype(first)::value, n = decltype(width)::value;
      const Operand<T, n> group = scaled(columns_of<c, n>(values), scales[c / group_width] - wanted);
      for_each_pair<n>([&](int j, int h) { x.at[c / 8 + j][h] = group.at[j][h]; });
    });
    return x;
  }
};

// An array of gradients or tangents. In float16, each row has an exponent for each group of 64
// columns, so that blocks which share a row need not agree on one. Accesses start at a group.
template <class T, int Width, bool ForFragments = false,
          class Storage = AnyArray<ForFragments, T, Width, is_half<T> ? divide_up(Width, group_width) : 0>>
struct ScaledArray {
  Storage array;

  // The four lanes of a row each take a quarter of its groups; see `covering_row`.
  NGPNET_FN RowScale scale_of_quarter(Rows rows) const {
    RowScale all = {};
    if constexpr (is_half<T>) {
      NGPNET_UNROLL
      for (int c = 0; c < Width; c += 4 * group_width) {
        const RowScale own = group_scale(rows, least(c + lane_index() % 4 * group_width, Width - 1));
        all = c > 0 ? covering(all, own) : own;
      }
    }
    return all;
  }

  // A warp past the end reads zeros.
  template <int N>
  NGPNET_FN ScaledOperand<T, N> fetch(Rows rows, int first_column, Readers readers = Readers::Several) const {
    ScaledOperand<T, N> x = {};
    if (rows.any()) x.values = array.template load<N>(rows, first_column, readers);
    if constexpr (is_half<T>) {
      for (int g = 0; g < divide_up(N, group_width); ++g)
        x.scales[g] = group_scale(rows, first_column + g * group_width);
    }
    return x;
  }

  // The true values are x * 2^given.
  template <int N> NGPNET_FN void store(Rows rows, int first_column, const Sums<N>& x, RowScale given) const {
    for_each_group<N>([&](auto first, auto width) {
      constexpr int c = decltype(first)::value, n = decltype(width)::value;
      const Sums<n> group = columns_of<c, n>(x);
      const RowScale fit = fitting_scale<T>(group, given);
      array.store(rows, first_column + c, to_operand<T>(scaled(group, given - fit)));
      if (is_half<T> && rows.any() && first_column + c < Width && lane_index() % 4 == 0) {
        *exponents(rows, first_column + c) = {fit.at[0], fit.at[1]};
      }
    });
  }

  // Of all groups, for values that go to the `array` as they are.
  NGPNET_FN void store_scale(Rows rows, RowScale scale) const {
    NGPNET_UNROLL
    for (int c = 0; c < Width && is_half<T>; c += 4 * group_width) {
      const int column = c + lane_index() % 4 * group_width;
      if (rows.any() && column < Width) *exponents(rows, column) = {scale.at[0], scale.at[1]};
    }
  }

 private:
  NGPNET_FN Vector<int, 2>* exponents(Rows rows, int column) const {
    return reinterpret_cast<Vector<int, 2>*>(array.word(rows.of_lane(0), Storage::row_words + column / group_width));
  }
  NGPNET_FN RowScale group_scale(Rows rows, int column) const {
    if (column >= Width) return both_rows(lowest_exponent);
    const Vector<int, 2> stored = *exponents(rows.readable(), column);
    return {stored[0], stored[1]};
  }
};

}  // namespace ngpnet
