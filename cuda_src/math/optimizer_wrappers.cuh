// The rules of the optimizers that wrap others. ngpnet/optimizers/wrappers.py packs their settings.
#pragma once

#include "math/optimizers.cuh"

namespace ngpnet {

struct ExponentialDecaySettings {
  float log_base;
  u32 start, interval, end;

  // The rate has fallen once for each of start, start + interval, ... that the completed steps have reached.
  NGPNET_FN StepInfo nested_info(StepInfo info) const {
    const u32 completed = u32(least<u64>(info.step - 1, end));
    if (completed < start) return info;
    return {info.step, info.rate * exponential(log_base * (float((completed - start) / interval) + 1.f))};
  }
};

struct EmaSettings {
  float decay;  // -ln of the config's

  NGPNET_FN float share(StepInfo info) const { return debiased_share(decay, info.step); }
};

// The mean of a ring of samples, which starts as zeros. Its sum has two parts: the samples of this lap
// of the ring, and what is left of the previous lap's. So no rounding error outlasts two laps.
struct AverageRule {
  int oldest;
  float share;

  NGPNET_FN AverageRule(u32 n_samples, StepInfo info)
      : oldest((info.step - 1) % n_samples), share(1.f / float(n_samples)) {}

  NGPNET_FN float apply(float weight, float& sample, float& newer_sum, float& older_sum) const {
    older_sum = (oldest == 0 ? newer_sum : older_sum) - sample;
    newer_sum = (oldest == 0 ? 0.f : newer_sum) + weight;
    sample = weight;
    return (older_sum + newer_sum) * share;
  }
};

struct BatchedRule {
  StepInfo nested_info;  // its step is 0 until the first group of batches is complete
  bool starts_group, ends_group;
  float share;

  NGPNET_FN BatchedRule(u32 n_batches, StepInfo info)
      : nested_info{info.step / n_batches, info.rate},
        starts_group((info.step - 1) % n_batches == 0),
        ends_group(info.step % n_batches == 0),
        share(1.f / float(n_batches)) {}

  NGPNET_FN float add(float mean, float gradient) const {
    return multiply_add(share, gradient, starts_group ? 0.f : mean);
  }
};

struct LookaheadSettings {
  float alpha;
  u32 n_steps;

  // Whether the slow and the fast weights meet before this step, and how far towards the fast ones.
  NGPNET_FN bool meets(StepInfo info) const { return (info.step - 1) % n_steps == 0; }
  NGPNET_FN float share(StepInfo info) const { return info.step == 1 ? 1.f : alpha; }
};

// The parameters [begin, end) of a Composite's child. The child counts them from `base()`.
struct Slice {
  u32 begin, end;
  u64 arrays_offset, capacity;
  float rate;

  NGPNET_FN u64 base() const { return begin / 4 * 4; }
  NGPNET_FN StepInfo nested_info(StepInfo info) const { return {info.step, info.rate * rate}; }

  NGPNET_FN OptimizerBuffers nested_buffers(const OptimizerBuffers& all) const {
    const u64 n_network_params = all.n_network_params - least(all.n_network_params, base());
    return {all.state, all.params + base(), all.inference + base(), all.arrays + arrays_offset,
            capacity,  n_network_params};
  }
};

// A stage that averages takes the place of the inference weights. If its nested stage averages too, that
// one gets the first of the outer stage's arrays instead.
NGPNET_FN OptimizerBuffers below_average(OptimizerBuffers buffers, int arrays_offset, bool nested_averages) {
  buffers.inference = nested_averages ? buffers.array<float>(arrays_offset) : buffers.params;
  return buffers;
}

}  // namespace ngpnet
