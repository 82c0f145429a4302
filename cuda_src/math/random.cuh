// Random numbers that are functions of a counter, so that any thread can draw any of them.
#pragma once

#include "math/scalar.cuh"

namespace ngpnet {

// Output number `draw` of tiny-cuda-nn's PCG32 stream, reached in log2(draw) steps.
NGPNET_FN u32 pcg32_output(u64 seed, u64 draw) {
  u64 multiplier = 0x5851f42d4c957f2dull, increment = 3;
  u64 state = (seed + increment) * multiplier + increment;
  for (; draw != 0; draw >>= 1) {
    if (draw & 1) state = state * multiplier + increment;
    increment *= multiplier + 1;
    multiplier *= multiplier;
  }
  const u32 mixed = u32((state >> 18 ^ state) >> 27), rotation = u32(state >> 59);
  return mixed >> rotation | mixed << (-rotation & 31);
}

// Output number `draw` of the SplitMix64 stream that starts at `seed`.
NGPNET_FN u64 random_bits(u64 seed, u64 draw) {
  u64 z = seed + (draw + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

// In [0, 1).
NGPNET_FN float random_fraction(u64 seed, u64 draw) { return float(u32(random_bits(seed, draw) >> 40)) * 0x1p-24f; }

}  // namespace ngpnet
