// Where finished gradients go, four consecutive parameters at a time: `open().put(first, quad, count)`,
// of which only the first `count` are real. The pass's last kernel ends with `close()`, in all threads.
//
// Unless the writer `wants_zeros()`, a table's quads of zeros may be left out. `prefetch(first)` starts
// to fetch the cache lines that later calls of `put` will read, for the 32 parameters from there.
#pragma once

#include "kernels/optimizer/wrapper_stages.cuh"
#include "tile/numbers.cuh"

namespace ngpnet {

// The last i in [0, Count) whose key is at most `wanted`. Keys rise, and the first is small enough.
template <int Count, class Key> NGPNET_FN int last_at_most(u32 wanted, const Key& key) {
  int found = 0;
  if constexpr (Count <= 32) {
    // With constant indices the keys are in the instructions, and no miss in the constant cache waits for another.
    for_each_index<Count, 1>([&](auto i) { found += key(i.value) <= wanted; });
  } else {
    for (int step = 1 << 12; step > 0; step /= 2) {
      if (step < Count && found + step < Count && key(found + step) <= wanted) found += step;
    }
  }
  return found;
}

// Into the caller's dparams.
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
    const bool adds = reads();
    if (adds && is_zero(gradient)) return;
    if (count >= 4 && is_aligned_for<Quad>(to)) {
      if (adds) {
        const Quad old = *reinterpret_cast<const Quad*>(to);
        for (int i = 0; i < 4; ++i) gradient[i] += old[i];
      }
      *reinterpret_cast<Quad*>(to) = gradient;
    } else {
      NGPNET_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i < count) to[i] = adds ? gradient[i] + to[i] : gradient[i];
      }
    }
  }
};

// Straight into the optimizer, which spares the gradient its trip through memory. A batch of several
// chunks gathers in dparams until its last. Every quad is whole, and starts at a multiple of 4.
template <class Root> struct OptimizerSink {
  OptimizerBuffers optimizer;
  float* dparams;
  i64 first_row, rows, batch_rows;

  struct Writer {
    const OptimizerSink& sink;
    Root root;
    bool skips;

    NGPNET_FN bool wants_zeros() const {
      return sink.is_last_chunk() ? sink.first_row > 0 || !root.ignores_zeros() : sink.first_row == 0;
    }

    NGPNET_FN void prefetch(u32 first) const {
      if (sink.first_row > 0) prefetch_to_l2(sink.dparams + first);
      if (sink.is_last_chunk()) root.prefetch(first);
    }

    NGPNET_FN void put(u32 first, Quad gradient, int) const {
      Quad& gathered = *reinterpret_cast<Quad*>(sink.dparams + first);
      if (sink.first_row > 0) {
        const Quad earlier = gathered;
        for (int i = 0; i < 4; ++i) gradient[i] += earlier[i];
      }
      if (!sink.is_last_chunk()) gathered = gradient;
      else if (!skips) root.update(first, gradient);
    }
  };

  NGPNET_FN bool is_last_chunk() const { return first_row + rows == batch_rows; }
  NGPNET_FN Writer open() const { return {*this, Root(optimizer), optimizer.state->skips_step != 0}; }
  NGPNET_FN void close() const {
    if (is_last_chunk()) end_step(optimizer.state);
  }
};

}  // namespace ngpnet
