// Run-time choice of the instruction set. Loops are plain C++, and the compiler vectorises each of them twice.
// It can do so only with -O3 -fno-math-errno -fno-trapping-math.
#pragma once

#include <cstdlib>
#include <cstring>

#include "math/scalar.cuh"

// What is not inlined keeps the baseline's instructions. GCC flattens to any depth, but clang only one call deep, so
// a function that passes control on to a loop's body repeats the request.
#define NGPNET_FLATTEN __attribute__((flatten))

#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define NGPNET_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define NGPNET_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace ngpnet::cpu {

// These two take `body` by value and inline all that it calls, so that what it captured by value sits in registers.
template <class Body> __attribute__((flatten, noinline)) void with_baseline(Body body) { body(); }

#ifdef __x86_64__

template <class Body> __attribute__((target("avx2,fma"), flatten, noinline)) void with_avx2(Body body) { body(); }

// NGPNET_AVX2=0 selects the baseline on any processor.
inline bool has_avx2() {
  static const bool usable = [] {
    const char* setting = std::getenv("NGPNET_AVX2");
    return !(setting && !std::strcmp(setting, "0")) && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }();
  return usable;
}

template <class Wide, class Narrow> void vectorised(Wide wide, Narrow narrow) {
  has_avx2() ? with_avx2(wide) : with_baseline(narrow);
}

#else

template <class Wide, class Narrow> void vectorised(Wide, Narrow narrow) { with_baseline(narrow); }

#endif

// Runs `body()` as compiled for the best instruction set that this processor has.
template <class Body> void vectorised(Body body) { vectorised(body, body); }

// N floats that arithmetic treats as one value, at any address that a float can have.
// GCC 8 silently drops `aligned` from a typedef that depends on a template's parameter, so each N is spelled out.
template <int N> struct Lanes;
#define NGPNET_LANES(N)                                                            \
  template <> struct Lanes<N> {                                                    \
    typedef float Type __attribute__((vector_size(4 * N), aligned(4), may_alias)); \
  };                                                                               \
  static_assert(alignof(Lanes<N>::Type) == alignof(float))
NGPNET_LANES(1);
NGPNET_LANES(2);
NGPNET_LANES(4);
NGPNET_LANES(8);
NGPNET_LANES(32);
#undef NGPNET_LANES

}  // namespace ngpnet::cpu
