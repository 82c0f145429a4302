// Integer types and elementary functions. Nothing in cuda_src includes a CUDA or standard header
// on the GPU, because NVRTC comes without them.
#pragma once

#ifdef __CUDACC__
#define NGPNET_FN __device__ __forceinline__
#define NGPNET_CONSTEXPR __host__ __device__ constexpr
#define NGPNET_PRAGMA(text) _Pragma(#text)
#define NGPNET_UNROLL NGPNET_PRAGMA(unroll)
#define NGPNET_UNROLL_BY(count) NGPNET_PRAGMA(unroll(count))
#else
#include <math.h>
#include <string.h>
#ifndef NGPNET_FN  // the tests' emulator compiles whole kernels, which is quicker without inlining
#ifdef _MSC_VER
#define NGPNET_FN __forceinline
#else
#define NGPNET_FN inline __attribute__((always_inline))
#endif
#endif
#define NGPNET_CONSTEXPR constexpr
#define NGPNET_UNROLL
#define NGPNET_UNROLL_BY(count)
#endif
#define NGPNET_ROLLED NGPNET_UNROLL_BY(1)

namespace ngpnet {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr float pi = 3.14159265358979323846f;

template <class T> NGPNET_CONSTEXPR T least(T a, T b) { return b < a ? b : a; }
template <class T> NGPNET_CONSTEXPR T greatest(T a, T b) { return a < b ? b : a; }
template <class T> NGPNET_CONSTEXPR T divide_up(T a, T b) { return (a + b - 1) / b; }
template <class T> NGPNET_CONSTEXPR T round_up(T a, T b) { return divide_up(a, b) * b; }

template <class... Floats> NGPNET_FN float polynomial(float x, float lowest, Floats... higher) {
  if constexpr (sizeof...(higher) == 0) return lowest;
  else return lowest + x * polynomial(x, higher...);
}

#ifdef __CUDACC__

NGPNET_FN u32 bits_of(float x) { return __float_as_uint(x); }
NGPNET_FN float float_from_bits(u32 bits) { return __uint_as_float(bits); }
NGPNET_FN u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
// Saturates, and takes NaN to 0.
NGPNET_FN int truncate_to_int(float x) { return __float2int_rz(x); }
// NaN becomes `low`.
NGPNET_FN float clamped(float x, float low, float high) { return fminf(high, fmaxf(low, x)); }

// The hardware's approximations, good to two units in the last place. CUDA's own functions wrap each in
// tests for subnormal numbers, which triples their cost.
#define NGPNET_APPROXIMATION(name, instruction)       \
  NGPNET_FN float name(float x) {                     \
    asm(instruction " %0, %0;" : "+f"(x));            \
    return x;                                         \
  }
NGPNET_APPROXIMATION(reciprocal, "rcp.approx.ftz.f32")
NGPNET_APPROXIMATION(square_root, "sqrt.approx.f32")
NGPNET_APPROXIMATION(binary_exponential, "ex2.approx.ftz.f32")
NGPNET_APPROXIMATION(binary_logarithm, "lg2.approx.ftz.f32")
#undef NGPNET_APPROXIMATION

NGPNET_FN float exponential(float x) { return binary_exponential(1.44269504f * x); }
// For x in [0, 1]. The hardware's logarithm has an absolute error, so small x takes the series.
NGPNET_FN float log_one_plus(float x) {
  const float series = x * (1.f + x * (-1.f / 2 + x * (1.f / 3 - x / 4))),
              direct = .693147181f * binary_logarithm(1.f + x);
  return x < 1.f / 32 ? series : direct;
}
NGPNET_FN float hyperbolic_tangent(float x) { return tanhf(x); }

#else

// std::bit_cast came only with C++20.
template <class To, class From> NGPNET_FN To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
NGPNET_FN u32 bits_of(float x) { return bit_cast<u32>(x); }
NGPNET_FN float float_from_bits(u32 bits) { return bit_cast<float>(bits); }
NGPNET_FN u32 multiply_high(u32 a, u32 b) { return u32(u64(a) * b >> 32); }
NGPNET_FN int truncate_to_int(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : int(x);
}
NGPNET_FN float clamped(float x, float low, float high) { return least(high, greatest(low, x)); }
NGPNET_FN float reciprocal(float x) { return 1.f / x; }
NGPNET_FN float square_root(float x) { return sqrtf(x); }

// The C library's functions would keep a loop from being vectorised. These have neither calls nor branches, and are
// within four units in the last place.

// 2^n exp(r). The power is applied in two halves, which lets it overflow and underflow as it should.
NGPNET_FN float exponential(float x) {
  constexpr float rounder = 0x1.8p23f;  // leaves the nearest integer in the low bits of a sum
  const float bounded = least(greatest(x, -105.f), 89.f), shifted = bounded * 1.44269504f + rounder;
  const float n = shifted - rounder, r = bounded - n * 0x1.62ep-1f - n * 3.19461849e-5f;
  const u32 exponents = bits_of(shifted) - bits_of(rounder) + 2 * 127, half = exponents / 2;
  return polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040) *
         float_from_bits(half << 23) * float_from_bits((exponents - half) << 23);
}

// For x in [0, 1], as 2 atanh(x / (2 + x)).
NGPNET_FN float log_one_plus(float x) {
  const float s = x / (2.f + x);
  return s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11, 2.f / 13);
}

NGPNET_FN float hyperbolic_tangent(float x) {
  const float e = exponential(-2.f * fabsf(x));
  const float series = polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835, -1382.f / 155925);
  return fabsf(x) < .35f ? x * series : copysignf((1.f - e) / (1.f + e), x);
}

#endif

// The GPU takes these sines too: CUDA's own need so many registers that a layer of them spills.

// sin(pi x) for x in [-1/2, 1/2].
NGPNET_FN float sin_pi_near_zero(float x) {
  return x * polynomial(x * x, pi, -5.1677128f, 2.550164f, -.59926453f, .08214589f, -.00737043f, .0004663f);
}

// In [-1, 1], and exact. It takes x only by halving it, so no product that made x can be fused into the difference.
NGPNET_FN float modulo_two(float x) { return 2.f * (.5f * x - rintf(.5f * x)); }

NGPNET_FN float sin_pi(float x) {
  const float r = modulo_two(x);
  return sin_pi_near_zero(copysignf(least(fabsf(r), 1.f - fabsf(r)), r));
}

NGPNET_FN float cos_pi(float x) { return sin_pi_near_zero(.5f - fabsf(modulo_two(x))); }

NGPNET_FN float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
NGPNET_FN bool is_finite(float x) { return (bits_of(x) & 0x7f800000u) != 0x7f800000u; }

// 1 - e^-t for t >= 0. The difference cancels for small t, which takes the series instead.
NGPNET_FN float one_minus_decay(float t) {
  float series = multiply_add(t, -1.f / 720, 1.f / 120);
  series = multiply_add(t, series, -1.f / 24);
  series = multiply_add(t, series, 1.f / 6);
  series = multiply_add(t, series, -1.f / 2);
  series = multiply_add(t, series, 1.f);
  const float difference = 1.f - exponential(-least(t, 32.f));
  return t < .25f ? t * series : difference;
}

}  // namespace ngpnet
