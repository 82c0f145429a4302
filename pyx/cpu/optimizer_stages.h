// The twin of optimizer_stages.cuh and wrapper_stages.cuh, on the same state. The tree is walked
// at run time, and each stage is one pass over its parameters.
#pragma once

#include <algorithm>

#include "math/optimizer_wrappers.cuh"
#include "optimizer_blocks.h"

namespace ngpnet::cpu {

enum class StageKind {
  Adam, SGD, Novograd, Shampoo, Frozen,
  Average, Batched, Composite, Ema, ExponentialDecay, Lookahead,
};

// In an array, in which its nested stages follow it.
struct OptimizerStage {
  StageKind kind;
  int settings_offset, arrays_offset;
  bool averages, has_short_counts;
  int n_nested, tree_size;
};

template <class Count> struct AdamArrays {
  const float* gradients;
  float* weights;
  AdamMoments* moments;
  Count* counts;

  // Parameters [begin, end), all of one class. Runs in which nothing moves are passed over.
  void update(const AdamRule rule, const AdamClass kind, i64 begin, i64 end) const {
    constexpr i64 run = 64;
    vectorised([=, *this] {
      for (i64 first = begin; first < end; first += run) {
        const i64 last = std::min(end, first + run);
        u32 any = 0;
        for (i64 i = first; i < last; ++i) any |= gradients[i] != 0.f;
        if (!rule.moves(kind, float(any))) continue;
        NGPNET_INDEPENDENT_ITERATIONS
        for (i64 i = first; i < last; ++i) {
          rule.apply(kind, gradients[i], rule.correction(counts[i]), weights[i], moments[i].first, moments[i].second,
                     counts[i]);
        }
      }
    });
  }
};

// One stage's step, on the parameters [begin, end) of its buffers.
struct StageStep {
  const OptimizerStage& stage;
  OptimizerBuffers buffers;
  StepInfo info;
  const float* gradients;
  i64 begin, end;

  void run() const {
    switch (stage.kind) {
      case StageKind::Adam: return stage.has_short_counts ? adam<u16>() : adam<u32>();
      case StageKind::SGD: return sgd();
      case StageKind::Novograd: return blockwise<Novograd>();
      case StageKind::Shampoo: return blockwise<Shampoo>();
      case StageKind::Frozen: return;
      case StageKind::Average: return average();
      case StageKind::Batched: return batched();
      case StageKind::Composite: return composite();
      case StageKind::Ema: return ema();
      case StageKind::ExponentialDecay:
        return run_nested(buffers, settings<ExponentialDecaySettings>().nested_info(info), gradients);
      case StageKind::Lookahead: return lookahead();
    }
  }

 private:
  template <class Settings> const Settings& settings() const {
    return buffers.state->settings<Settings>(stage.settings_offset);
  }
  template <class T = float> T* array(int offset) const { return buffers.array<T>(stage.arrays_offset + offset); }
  const OptimizerStage& nested() const { return (&stage)[1]; }
  OptimizerBuffers below() const { return below_average(buffers, stage.arrays_offset, nested().averages); }

  void run_nested(const OptimizerBuffers& its_buffers, StepInfo its_info, const float* its_gradients) const {
    StageStep{nested(), its_buffers, its_info, its_gradients, begin, end}.run();
  }

  template <class Body> void for_each_range(const Body& body) const {
    parallel_ranges(end - begin, 1 << 15, [&](i64 first, i64 last) { body(begin + first, begin + last); });
  }

  template <class Visit> void for_each(const Visit& visit) const {
    for_each_range([&](i64 first, i64 last) {
      vectorised([=] {
        NGPNET_INDEPENDENT_ITERATIONS
        for (i64 i = first; i < last; ++i) visit(i);
      });
    });
  }

  void copy(const float* from, float* to) const {
    for_each_range([=](i64 first, i64 last) { std::copy(from + first, from + last, to + first); });
  }

  template <class Count> void adam() const {
    const AdamArrays<Count> arrays = {gradients, buffers.params, array<AdamMoments>(0), array<Count>(8)};
    const AdamRule rule(settings<AdamSettings>(), info);
    for_each_range([&](i64 first, i64 last) {
      const i64 first_in_tables = std::clamp(i64(buffers.n_network_params), first, last);
      arrays.update(rule, rule.settings.network, first, first_in_tables);
      arrays.update(rule, rule.settings.tables, first_in_tables, last);
    });
  }

  void sgd() const {
    for_each([rule = settings<SGDSettings>(), weights = buffers.params, g = gradients, rate = info.rate](i64 i) {
      weights[i] = rule.apply(weights[i], g[i], rate);
    });
  }

  template <class Method> void blockwise() const {
    Blockwise& own = Blockwise::at(buffers.state, stage.settings_offset);
    own.begin_step(*buffers.state, info);
    copy(gradients, array(0));
    update_blocks<Method>(own, buffers.params - own.base, array<char>(0) - own.array_offsets[0]);
  }

  void ema() const {
    run_nested(below(), info, gradients);
    for_each([share = settings<EmaSettings>().share(info), mean = buffers.inference,
              weights = below().inference](i64 i) { mean[i] = move_towards(mean[i], weights[i], share); });
  }

  void average() const {
    run_nested(below(), info, gradients);
    const AverageRule rule(settings<u32>(), info);
    const int sums = 4 * nested().averages;
    float *const newer = array(sums), *const older = array(sums + 4),
                 *const samples = array(sums + 8 + 4 * rule.oldest);
    for_each([=, mean = buffers.inference, weights = buffers.params](i64 i) {
      mean[i] = rule.apply(weights[i], samples[i], newer[i], older[i]);
    });
  }

  void lookahead() const {
    const LookaheadSettings& rule = settings<LookaheadSettings>();
    if (rule.meets(info)) {
      for_each([share = rule.share(info), slow = buffers.inference, fast = buffers.params](i64 i) {
        fast[i] = slow[i] = move_towards(slow[i], fast[i], share);
      });
    }
    run_nested(below(), info, gradients);
  }

  void batched() const {
    const BatchedRule rule(settings<u32>(), info);
    for_each([rule, mean = array(0), g = gradients](i64 i) { mean[i] = rule.add(mean[i], g[i]); });
    if (rule.ends_group) run_nested(buffers, rule.nested_info, array(0));
    else if (stage.averages && rule.nested_info.step == 0) copy(buffers.params, buffers.inference);
  }

  void composite() const {
    const OptimizerStage* child = &nested();
    for (int i = 0; i < stage.n_nested; ++i, child += child->tree_size) {
      const Slice& slice = (&settings<Slice>())[i];
      const i64 base = slice.base();
      const StageStep step = {
          *child,          slice.nested_buffers(buffers), slice.nested_info(info), gradients + base, slice.begin - base,
          slice.end - base};
      step.run();
      if (stage.averages && !child->averages) step.copy(step.buffers.params, step.buffers.inference);
    }
  }
};

}  // namespace ngpnet::cpu
