// The kernels that turn a finished gradient into a step. Both stride over groups of four parameters.
#pragma once

#include "kernels/optimizer/wrapper_stages.cuh"

namespace ngpnet {

// How many groups of four can be loaded whole, from arrays of `n_params` floats at these addresses.
NGPNET_FN u64 whole_groups(u64 n_params, u64 addresses) { return addresses % sizeof(Quad) == 0 ? n_params / 4 : 0; }

// Marks the step as skipped if any gradient is not finite. That must be known before the first
// weight changes, so it is a kernel of its own. It also hands each field the rate that all share.
template <class Config> struct ScreenGradient {
  TrainingState* state;
  const float* learning_rate;
  const float* dparams;  // [n_params]
  u64 n_params;

  NGPNET_FN void run() const {
    constexpr int loads_in_flight = 4;
    const Quad* const quads = reinterpret_cast<const Quad*>(dparams);
    const u64 groups = whole_groups(n_params, u64(dparams));
    const u64 own = u64(block_index()) * Config::threads + thread_index();
    const u64 stride = u64(block_count()) * Config::threads;
    if (own == 0 && learning_rate != &state->learning_rate) state->learning_rate = *learning_rate;
    bool finite = true;
    for (u64 i = 4 * groups + own; i < n_params; i += stride) finite &= is_finite(dparams[i]);
    for (u64 group = own; group < groups; group += loads_in_flight * stride) {
      // Backwards: the end of the gradient was written last and is still in L2, and `Update` then
      // finds its start there.
      Quad gradients[loads_in_flight];
      NGPNET_UNROLL
      for (int i = 0; i < loads_in_flight; ++i) {
        gradients[i] = group + i * stride < groups ? quads[groups - 1 - (group + i * stride)] : Quad{};
      }
      NGPNET_UNROLL
      for (int i = 0; i < 4 * loads_in_flight; ++i) finite &= is_finite(gradients[i / 4][i % 4]);
    }
    const bool warp_is_finite = ballot(!finite) == 0;
    if (!warp_is_finite && thread_index() % 32 == 0) atomic_max(&state->skips_step, 1u);
  }
};

// Runs one traversal of the optimizer `Config::Root` on every parameter. The last traversal ends the step.
// Shared memory holds a `Quad` for each thread.
template <class Config> struct Update {
  OptimizerBuffers optimizer;  // whose `params` need be neither aligned nor padded
  const float* dparams;        // [n_params]
  u64 n_params;
  bool keeps_seed;  // for a step whose gradient was a call of its own
  float* spare;     // [capacity], with `Config::has_dense_average`: then `inference` is like `params`

  NGPNET_FN void run() const {
    const Quad* const quads = reinterpret_cast<const Quad*>(dparams);
    const u64 average = Config::has_dense_average ? u64(optimizer.inference) : 0;
    const u64 groups = whole_groups(n_params, u64(dparams) | u64(optimizer.params) | average);
    const u64 stride = u64(block_count()) * Config::threads;
    const auto load = [&](u64 group) {
      return Config::traversal != Traversal::Up && group < groups ? load_streaming(quads + group) : Quad{};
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
      NGPNET_ROLLED
      for (; 4 * group < n_params; group += stride) update_copy(4 * group);
    }
    if (Config::traversal != Traversal::Down) end_step(optimizer.state, keeps_seed);
  }

 private:
  // A group that is ragged or misaligned. The stages find its weights in shared memory instead, and a dense average
  // in `spare`.
  NGPNET_FN void update_copy(u64 first) const {
    float* const weights = reinterpret_cast<float*>(shared_memory()) + 4 * thread_index();
    Quad gradients;
    NGPNET_UNROLL
    for (int i = 0; i < 4; ++i) {
      weights[i] = first + i < n_params ? optimizer.params[first + i] : 0.f;
      gradients[i] = first + i < n_params ? dparams[first + i] : 0.f;
      if (Config::has_dense_average && first + i < n_params) spare[first + i] = optimizer.inference[first + i];
    }
    OptimizerBuffers shifted = optimizer;
    shifted.params = reinterpret_cast<float*>(u64(weights) - sizeof(float) * first);
    if (Config::has_dense_average) shifted.inference = spare;
    const typename Config::Root root(shifted);
    root.template update<Config::traversal>(first, gradients);
    NGPNET_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (first + i < n_params) optimizer.params[first + i] = weights[i];
      if (Config::has_dense_average && first + i < n_params) optimizer.inference[first + i] = spare[first + i];
    }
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
