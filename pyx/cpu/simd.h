// Run-time choice of the instruction set. Loops are plain C++, and the compiler vectorises each of them twice.
// It can do so only with -O3 -fno-math-errno -fno-trapping-math.
#pragma once

#include <cstdlib>
#include <cstring>

#include "compiler.h"
#include "math/scalar.cuh"

namespace ngpnet::cpu {

// These two take `body` by value and inline all that it calls, so that what it captured by value sits in registers.
template <class Body> NGPNET_FLATTEN NGPNET_NEVER_INLINE void with_baseline(Body body) { body(); }

#ifdef NGPNET_TARGET_AVX2

template <class Body> NGPNET_TARGET_AVX2 NGPNET_FLATTEN NGPNET_NEVER_INLINE void with_avx2(Body body) { body(); }

// NGPNET_AVX2=0 selects the baseline on any processor.
inline bool has_avx2() {
  static const bool usable = [] {
    const char* setting = std::getenv("NGPNET_AVX2");
    return !(setting && !std::strcmp(setting, "0")) && NGPNET_PROCESSOR_HAS_AVX2;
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

}  // namespace ngpnet::cpu
