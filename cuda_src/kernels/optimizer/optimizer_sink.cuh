// A sink (see sinks.cuh) straight into the optimizer, which spares the gradient its trip through memory. A batch of
// several chunks gathers in dparams until its last. Every quad is whole, and starts at a multiple of 4.
#pragma once

#include "kernels/optimizer/wrapper_stages.cuh"

namespace ngpnet {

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
