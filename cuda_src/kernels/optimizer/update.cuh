// The kernels that turn a finished gradient into a step. Both stride over groups of four parameters.
#pragma once

#include "kernels/optimizer/wrapper_stages.cuh"

namespace ngpnet {

// Marks the step as skipped if any gradient is not finite. That must be known before the first
// weight changes, so it is a kernel of its own.
template <class Config> struct ScreenGradient {
  TrainingState* state;
  const Quad* dparams;  // [capacity / 4], padded with zeros
  u64 capacity;

  NGPNET_FN void run() const {
    constexpr int loads_in_flight = 4;
    const u64 groups = capacity / 4, stride = u64(block_count()) * Config::threads;
    bool finite = true;
    for (u64 group = u64(block_index()) * Config::threads + thread_index(); group < groups;
         group += loads_in_flight * stride) {
      // Backwards: the end of the gradient was written last and is still in L2, and `Update` then
      // finds its start there.
      Quad gradients[loads_in_flight];
      NGPNET_UNROLL
      for (int i = 0; i < loads_in_flight; ++i) {
        gradients[i] = group + i * stride < groups ? dparams[groups - 1 - (group + i * stride)] : Quad{};
      }
      NGPNET_UNROLL
      for (int i = 0; i < 4 * loads_in_flight; ++i) finite &= is_finite(gradients[i / 4][i % 4]);
    }
    const bool warp_is_finite = ballot(!finite) == 0;
    if (!warp_is_finite && thread_index() % 32 == 0) atomic_max(&state->skips_step, 1u);
  }
};

// Runs one traversal of the optimizer `Config::Root` on every parameter. The last traversal ends the step.
template <class Config> struct Update {
  OptimizerBuffers optimizer;
  const Quad* dparams;  // [capacity / 4], padded with zeros
  bool keeps_seed;      // for a step whose gradient was a call of its own

  NGPNET_FN void run() const {
    const u64 groups = optimizer.capacity / 4, stride = u64(block_count()) * Config::threads;
    const auto load = [&](u64 group) {
      return Config::traversal != Traversal::Up && group < groups ? load_streaming(dparams + group) : Quad{};
    };

    // What a group loads depends on its gradients, so these are fetched one iteration ahead.
    u64 group = u64(block_index()) * Config::threads + thread_index();
    Quad next = load(group);
    const typename Config::Root root(optimizer);
    if (!optimizer.state->skips_step) {
      for (; group < groups; group += stride) {
        const Quad gradients = next;
        next = load(group + stride);
        root.template update<Config::traversal>(4 * group, gradients);
      }
    }
    if (Config::traversal != Traversal::Down) end_step(optimizer.state, keeps_seed);
  }
};

// Ends a gradient that no update follows, so that the next one draws another batch.
template <class Config> struct NextBatch {
  TrainingState* state;

  NGPNET_FN void run() const {
    if (thread_index() == 0) state->next_batch();
  }
};

}  // namespace ngpnet
