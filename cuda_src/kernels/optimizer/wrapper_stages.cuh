// The stages that wrap others; see optimizer_stages.cuh for what a stage is.
#pragma once

#include "kernels/optimizer/optimizer_stages.cuh"
#include "math/optimizer_wrappers.cuh"

namespace ngpnet {

template <int SettingsOffset, int ArraysOffset, class Nested> struct ExponentialDecayStage : Nested {
  NGPNET_FN ExponentialDecayStage(const OptimizerBuffers& buffers, StepInfo info)
      : Nested(buffers, buffers.state->settings<ExponentialDecaySettings>(SettingsOffset).nested_info(info)) {}
};

// What the stages that keep inference weights have in common.
template <int ArraysOffset, class Nested> struct Averaging : NoHints {
  static constexpr bool averages = true;
  OptimizerBuffers buffers;
  Nested nested;

  NGPNET_FN Averaging(const OptimizerBuffers& buffers, StepInfo info)
      : buffers(buffers), nested(below(buffers), info) {}

  NGPNET_FN void prefetch(u64 first) const { nested.prefetch(first); }

  static NGPNET_FN OptimizerBuffers below(const OptimizerBuffers& buffers) {
    return below_average(buffers, ArraysOffset, Nested::averages);
  }
};

template <int SettingsOffset, int ArraysOffset, class Nested> struct EmaStage : Averaging<ArraysOffset, Nested> {
  float share;

  NGPNET_FN EmaStage(const OptimizerBuffers& buffers, StepInfo info)
      : Averaging<ArraysOffset, Nested>(buffers, info),
        share(buffers.state->settings<EmaSettings>(SettingsOffset).share(info)) {}

  template <Traversal L> NGPNET_FN void update(u64 first, const Quad& gradients) const {
    if constexpr (L == Traversal::Down) {
      this->nested.template update<L>(first, gradients);
    } else {
      // Loaded first, to be in flight together with the nested stage's state.
      Quad* const average_at = &quad_at(this->buffers.inference, first);
      Quad average = load_streaming(average_at);
      this->nested.template update<L>(first, gradients);
      const Quad weights = quad_at(this->below(this->buffers).inference, first);
      NGPNET_UNROLL
      for (int i = 0; i < 4; ++i) average[i] = move_towards(average[i], weights[i], share);
      store_streaming(average_at, average);
    }
  }
};

template <int SettingsOffset, int ArraysOffset, class Nested> struct AverageStage : Averaging<ArraysOffset, Nested> {
  static constexpr int sums_offset = ArraysOffset + 4 * Nested::averages;
  AverageRule rule;

  NGPNET_FN AverageStage(const OptimizerBuffers& buffers, StepInfo info)
      : Averaging<ArraysOffset, Nested>(buffers, info), rule(buffers.state->settings<u32>(SettingsOffset), info) {}

  template <Traversal L> NGPNET_FN void update(u64 first, const Quad& gradients) const {
    this->nested.template update<L>(first, gradients);
    if (L == Traversal::Down) return;
    const OptimizerBuffers& buffers = this->buffers;
    const auto own = [&](int array) -> Quad& { return quad_at(buffers.array<float>(sums_offset + 4 * array), first); };
    Quad newer = own(0), older = own(1), samples = own(2 + rule.oldest), mean = quad_at(buffers.params, first);
    NGPNET_UNROLL
    for (int i = 0; i < 4; ++i) mean[i] = rule.apply(mean[i], samples[i], newer[i], older[i]);
    own(0) = newer;
    own(1) = older;
    own(2 + rule.oldest) = samples;
    quad_at(buffers.inference, first) = mean;
  }
};

template <int SettingsOffset, int ArraysOffset, class Nested> struct LookaheadStage : Averaging<ArraysOffset, Nested> {
  bool meets;
  float share;

  NGPNET_FN LookaheadStage(const OptimizerBuffers& buffers, StepInfo info)
      : Averaging<ArraysOffset, Nested>(buffers, info) {
    const LookaheadSettings settings = buffers.state->settings<LookaheadSettings>(SettingsOffset);
    meets = settings.meets(info);
    share = settings.share(info);
  }

  template <Traversal L> NGPNET_FN void update(u64 first, const Quad& gradients) const {
    if (L != Traversal::Up && meets) {
      const Quad fast = quad_at(this->buffers.params, first);
      Quad slow = quad_at(this->buffers.inference, first);
      NGPNET_UNROLL
      for (int i = 0; i < 4; ++i) slow[i] = move_towards(slow[i], fast[i], share);
      quad_at(this->buffers.params, first) = slow;
      quad_at(this->buffers.inference, first) = slow;
    }
    this->nested.template update<L>(first, gradients);
  }
};

template <int SettingsOffset, int ArraysOffset, class Nested> struct BatchedStage : NoHints {
  static constexpr bool averages = Nested::averages;
  OptimizerBuffers buffers;
  BatchedRule rule;
  Nested nested;

  NGPNET_FN BatchedStage(const OptimizerBuffers& buffers, StepInfo info)
      : buffers(buffers), rule(buffers.state->settings<u32>(SettingsOffset), info), nested(buffers, rule.nested_info) {}

  template <Traversal L> NGPNET_FN void update(u64 first, const Quad& gradients) const {
    Quad mean = {};
    if (L != Traversal::Up) {
      Quad& mean_at = quad_at(buffers.array<float>(ArraysOffset), first);
      mean = mean_at;
      NGPNET_UNROLL
      for (int i = 0; i < 4; ++i) mean[i] = rule.add(mean[i], gradients[i]);
      mean_at = mean;
    }
    if (rule.ends_group) {
      nested.template update<L>(first, mean);
    } else if (averages && L != Traversal::Down && rule.nested_info.step == 0) {  // there is no average yet
      quad_at(buffers.inference, first) = quad_at(buffers.params, first);
    }
  }
};

// Its settings are a `Slice` for each child. Children are made where they are needed, because all
// of their settings together would not fit the registers.
template <int SettingsOffset, int ArraysOffset, class... Children> struct CompositeStage : NoHints {
  static constexpr bool averages = (Children::averages || ...);
  OptimizerBuffers buffers;
  StepInfo info;

  NGPNET_FN CompositeStage(const OptimizerBuffers& buffers, StepInfo info) : buffers(buffers), info(info) {}

  template <Traversal L> NGPNET_FN void update(u64 first, const Quad& gradients) const {
    const Slice* slice = &buffers.state->settings<Slice>(SettingsOffset);
    (update_slice<L, Children>(*slice++, first, gradients), ...);
  }

 private:
  // A child always updates all four parameters. Those that are a neighbour's are put back afterwards.
  template <Traversal L, class Child>
  NGPNET_FN void update_slice(const Slice& slice, u64 first, const Quad& gradients) const {
    if (first + 4 <= slice.begin || first >= slice.end) return;
    const bool is_shared = first < slice.begin || first + 4 > slice.end;
    Quad old_weights = {}, old_inference = {};
    if (is_shared) {
      old_weights = quad_at(buffers.params, first);
      if (averages) old_inference = quad_at(buffers.inference, first);
    }
    const Child child(slice.nested_buffers(buffers), slice.nested_info(info));
    child.template update<L>(first - slice.base(), gradients);
    if (averages && !Child::averages && L != Traversal::Down)
      quad_at(buffers.inference, first) = quad_at(buffers.params, first);
    if (!is_shared) return;
    NGPNET_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (first + i >= slice.begin && first + i < slice.end) continue;
      buffers.params[first + i] = old_weights[i];
      if (averages) buffers.inference[first + i] = old_inference[i];
    }
  }
};

}  // namespace ngpnet
