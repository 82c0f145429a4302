// Conversions between float and the storage types, singly, in pairs and in runs.
#pragma once

#include "math/curved.cuh"
#include "tile/ptx.cuh"
#include "tile/type_list.cuh"

namespace ngpnet {

// A pass carries one part (values), two (values and their tangents), or the four or five of a curved number.
template <int Parts> using Scalar = Choose<Parts == 1, float, Choose<Parts == 2, Dual<float>, Curved<Parts - 2>>>;

// Arrays for the parts after the first, which are all stored as tangents are. C++ has no array of none.
template <class Array, int Parts> using LaterParts = Array[greatest(Parts - 1, 1)];

template <class T> using Pair = Choose<is_float<T>, Vector<float, 2>, u32>;

template <class T> NGPNET_FN Pair<T> to_pair(float first, float second) {
  if constexpr (is_float<T>) return {first, second};
  else return pack_pair<T>(first, second);
}

template <class T> NGPNET_FN Vector<float, 2> from_pair(Pair<T> pair) {
  if constexpr (is_float<T>) return pair;
  else return unpack_pair<T>(pair);
}

template <class T> NGPNET_FN float widen(T x) {
  if constexpr (is_float<T>) return x;
  else return unpack_pair<T>(x.bits)[0];
}

template <class T> NGPNET_FN T narrow(float x) {
  if constexpr (is_float<T>) return x;
  else return {u16(pack_pair<T>(x, 0.f))};
}

template <class V> NGPNET_FN bool is_aligned_for(const void* address) { return u64(address) % alignof(V) == 0; }

// N consecutive numbers, N being 1 or even. `Aligned` promises the alignment of Vector<T, N>.
template <bool Aligned, class T, int N> NGPNET_FN void load_run(const T* from, float (&run)[N]) {
  if constexpr (Aligned && N > 1) {
    const auto pairs = *reinterpret_cast<const Vector<Pair<T>, N / 2>*>(from);
    NGPNET_UNROLL
    for (int i = 0; i < N; ++i) run[i] = from_pair<T>(pairs[i / 2])[i % 2];
  } else {
    NGPNET_UNROLL
    for (int i = 0; i < N; ++i) run[i] = widen(from[i]);
  }
}

// `to` has the alignment of Vector<T, N>.
template <class T, int N> NGPNET_FN void store_run(T* to, const float (&run)[N]) {
  if constexpr (N == 1) {
    *to = narrow<T>(run[0]);
  } else {
    Vector<Pair<T>, N / 2> pairs;
    NGPNET_UNROLL
    for (int i = 0; i < N / 2; ++i) pairs[i] = to_pair<T>(run[2 * i], run[2 * i + 1]);
    *reinterpret_cast<decltype(pairs)*>(to) = pairs;
  }
}

// ---- Scaling by powers of two, which is exact.

constexpr int lowest_exponent = -126, highest_exponent = 126;

NGPNET_FN int clamp_exponent(int e) { return least(greatest(e, lowest_exponent), highest_exponent); }

// The least e with |x| < 2^e, for a normal x.
NGPNET_FN int exponent_above(float x) { return int(bits_of(x) >> 23 & 0xff) - 126; }

// The least e with count <= 2^e, for a count above 0.
NGPNET_FN int bits_to_count(u32 count) { return 32 - leading_zeros(count - 1); }

// 0 below float's normal range. `e` is at most 127.
NGPNET_FN float power_of_two(int e) { return float_from_bits(u32(greatest(e + 127, 0)) << 23); }

// Of two magnitudes' bits, the greater are the greater number's, and a NaN's exceed any number's.
NGPNET_FN u32 magnitude_bits(float x) { return bits_of(x) & 0x7fffffffu; }

NGPNET_FN float not_a_number() { return float_from_bits(0x7fc00000u); }

}  // namespace ngpnet
