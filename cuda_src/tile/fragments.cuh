// A warp's 16 rows, held in registers as the tensor cores want them.
//
// Element [j][h][e] of lane 4g + t is column 8j + 2t + e of the warp's row 2g + h. (The hardware
// calls that row g + 8h. Rows are independent, so we pair up neighbours and move both at once.)
// A product's sums have the layout of the next product's operand, so layers chain in registers.
#pragma once

#include "tile/reduce.cuh"

namespace ngpnet {

constexpr int warp_rows = 16;
constexpr int tile_rows = 64;

// The rows of one chunk of a batch.
struct Batch {
  int rows;
  i64 first_row;     // of the chunk
  const int* limit;  // rows of the whole batch from *limit on are left out; may be null

  NGPNET_FN int size() const { return limit ? int(greatest<i64>(least<i64>(rows, *limit - first_row), 0)) : rows; }
};

// The 16 rows from `first` on, in a chunk of `n`. Rows past the end repeat the last one when read,
// so they need no branches and bring in no stray NaN; their gradients are zero.
struct Rows {
  int first, n;

  NGPNET_FN bool any() const { return first < n; }
  NGPNET_FN int of_lane(int h) const { return first + lane_index() / 4 * 2 + h; }
  NGPNET_FN int clamp(int row) const { return least(row, n - 1); }
  // Buffers between kernels hold whole warps, so only a warp wholly past the end is redirected.
  NGPNET_FN Rows readable() const { return {least(first, (n - 1) & -warp_rows), n}; }
};

NGPNET_FN int column_of_lane(int j, int e = 0) { return 8 * j + lane_index() % 4 * 2 + e; }

template <int N> struct Sums {
  float at[N / 8][2][2];
};

template <class T, int N> struct Operand {
  Pair<T> at[N / 8][2];
};

// Each part of a `Scalar`.
template <class X, int Parts> struct Jet {
  X part[Parts];
  NGPNET_FN X& operator[](int i) { return part[i]; }
  NGPNET_FN const X& operator[](int i) const { return part[i]; }
};

// Calls visit(j, h) for each pair that a lane holds.
template <int N, class Visit> NGPNET_FN void for_each_pair(const Visit& visit) {
  NGPNET_UNROLL
  for (int j = 0; j < N / 8; ++j) {
    visit(j, 0);
    visit(j, 1);
  }
}

template <int N, class Visit> NGPNET_FN void for_each_element(const Visit& visit) {
  for_each_pair<N>([&](int j, int h) {
    visit(j, h, 0);
    visit(j, h, 1);
  });
}

template <int N, int Parts> NGPNET_FN Scalar<Parts> element(const Jet<Sums<N>, Parts>& x, int j, int h, int e) {
  return make_scalar<Parts>([&](int part) { return x[part].at[j][h][e]; });
}

// Sets each element to value(j, h, e). With `for_each_index` for the parts, NVRTC 13 loses some of these stores.
template <int N, int Parts, class Value> NGPNET_FN void assign(Jet<Sums<N>, Parts>& x, const Value& value) {
  for_each_element<N>([&](int j, int h, int e) {
    const Scalar<Parts> s = value(j, h, e);
    NGPNET_UNROLL
    for (int part = 0; part < Parts; ++part) x[part].at[j][h][e] = part_of(s, part);
  });
}

template <int N> NGPNET_FN void add(Sums<N>& to, const Sums<N>& more) {
  for_each_element<N>([&](int j, int h, int e) { to.at[j][h][e] += more.at[j][h][e]; });
}

template <int N, int Parts> NGPNET_FN void add(Jet<Sums<N>, Parts>& to, const Jet<Sums<N>, Parts>& more) {
  NGPNET_UNROLL
  for (int part = 0; part < Parts; ++part) add(to[part], more[part]);
}

// What a sum starts from. Unlike 0, -0 changes no number, so the compiler drops the first addition.
template <int N, int Parts> NGPNET_FN Jet<Sums<N>, Parts> no_terms() {
  Jet<Sums<N>, Parts> x;
  assign(x, [](int, int, int) { return -Scalar<Parts>(0.f); });
  return x;
}

template <class T, int N> NGPNET_FN Operand<T, N> to_operand(const Sums<N>& x) {
  Operand<T, N> packed;
  for_each_pair<N>([&](int j, int h) { packed.at[j][h] = to_pair<T>(x.at[j][h][0], x.at[j][h][1]); });
  return packed;
}

template <class T, int N> NGPNET_FN Sums<N> to_sums(const Operand<T, N>& packed) {
  Sums<N> x;
  for_each_element<N>([&](int j, int h, int e) { x.at[j][h][e] = from_pair<T>(packed.at[j][h])[e]; });
  return x;
}

// Lane 4g + t gets as x[i] what lane 4i + t had as x[g].
NGPNET_FN void transpose_with_groups(float (&x)[8]) {
  NGPNET_UNROLL
  for (int bit = 1; bit < 8; bit *= 2) {
    const bool is_upper = lane_index() & 4 * bit;
    NGPNET_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i & bit) continue;
      const float traded = shuffle_xor(is_upper ? x[i] : x[i | bit], 4 * bit);
      x[i] = is_upper ? traded : x[i], x[i | bit] = is_upper ? x[i | bit] : traded;
    }
  }
}

// Columns [First, First + Width).
template <int First, int Width, int N> NGPNET_FN Sums<Width> columns_of(const Sums<N>& x) {
  Sums<Width> part;
  for_each_element<Width>([&](int j, int h, int e) { part.at[j][h][e] = x.at[First / 8 + j][h][e]; });
  return part;
}

template <int First, int Width, class T, int N> NGPNET_FN Operand<T, Width> columns_of(const Operand<T, N>& x) {
  Operand<T, Width> part;
  for_each_pair<Width>([&](int j, int h) { part.at[j][h] = x.at[First / 8 + j][h]; });
  return part;
}

}  // namespace ngpnet
