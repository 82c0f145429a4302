// Where finished gradients go, four consecutive parameters at a time: `open().put(first, quad, count)`,
// of which only the first `count` are real. The pass's last kernel ends with `close()`, in all threads.
//
// Unless the writer `wants_zeros()`, a table's quads of zeros may be left out. `prefetch(first)` starts
// to fetch the cache lines that later calls of `put` will read, for the 32 parameters from there.
#pragma once

#include "tile/numbers.cuh"

namespace ngpnet {

using Quad = Vector<float, 4>;

NGPNET_FN bool is_zero(const Quad& q) { return q[0] == 0.f && q[1] == 0.f && q[2] == 0.f && q[3] == 0.f; }

// Into the caller's dparams. The other kind is optimizer/optimizer_sink.cuh.
struct GradientSink {
  float* dparams;
  bool accumulate, is_later_chunk;

  NGPNET_FN GradientSink open() const { return *this; }
  NGPNET_FN void close() const {}

  NGPNET_FN bool reads() const { return accumulate || is_later_chunk; }
  NGPNET_FN bool wants_zeros() const { return !reads(); }

  NGPNET_FN void prefetch(u32 first) const {
    if (reads()) prefetch_to_l2(dparams + first);
  }

  NGPNET_FN void put(u32 first, Quad gradient, int count) const {
    float* to = dparams + first;
    const bool adds = reads(), is_whole = count >= 4 && is_aligned_for<Quad>(to);
    if (is_whole && !adds) {
      *reinterpret_cast<Quad*>(to) = gradient;
      return;
    }
    if (adds && is_zero(gradient)) return;
    if (is_whole) {
      const Quad old = *reinterpret_cast<const Quad*>(to);
      for (int i = 0; i < 4; ++i) gradient[i] += old[i];
      *reinterpret_cast<Quad*>(to) = gradient;
    } else {
      NGPNET_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i < count) to[i] = adds ? gradient[i] + to[i] : gradient[i];
      }
    }
  }
};

}  // namespace ngpnet
