// What a trainer keeps between steps, and the optimizers' rules for one parameter.
//
// Sums of products are spelled with `multiply_add`, so that a rule gives the same bits in every
// kernel that it is inlined into.
#pragma once

#include "math/random.cuh"

namespace ngpnet {

constexpr float largest_float = 0x1.fffffep127f;

// The head of a trainer's state block, which each optimizer stage's settings follow.
struct TrainingState {
  u64 seed;  // of the next batch
  u64 steps;
  u64 skipped_steps;
  u32 skips_step;  // not 0 once a gradient of the step under way has been found non-finite
  u32 finished_blocks;
  float learning_rate;

  NGPNET_FN void next_batch() { seed = random_bits(seed, 0); }

  NGPNET_FN void count_step() {
    ++(skips_step ? skipped_steps : steps);
    skips_step = 0;
  }

  template <class Settings> NGPNET_FN const Settings& settings(int offset) const {
    return *reinterpret_cast<const Settings*>(reinterpret_cast<const char*>(this) + offset);
  }
};

// What a stage is told by its parent: which of its own steps this is, counting from 1, and at what
// rate. Both follow from the trainer's state, so no stage has a counter that kernels could race on.
struct StepInfo {
  u64 step;
  float rate;
};

NGPNET_FN StepInfo root_info(const TrainingState& state) { return {state.steps + 1, state.learning_rate}; }

// Every array is 16-byte aligned, and padded to `capacity` parameters.
struct OptimizerBuffers {
  TrainingState* state;
  float* params;
  float* inference;  // where a stage that averages leaves its result
  char* arrays;      // the stages' per-parameter state, one array after another
  u64 capacity;      // a multiple of 8
  u64 n_network_params;

  // The array that follows `offset` bytes of state per parameter.
  template <class T> NGPNET_FN T* array(int offset) const { return reinterpret_cast<T*>(arrays + offset * capacity); }
};

// The row of a data set that is row `position` of a batch: the high word of random bits times
// `dataset_rows`. Stochastic interpolation draws from `seed`, so rows draw from its complement.
NGPNET_FN u64 drawn_row(u64 seed, u64 position, u64 dataset_rows) {
  const u64 bits = random_bits(~seed, position);
  const u64 a = bits >> 32, b = u32(bits), c = dataset_rows >> 32, d = u32(dataset_rows);
  const u64 middle = a * d + (b * d >> 32);
  return a * c + (middle >> 32) + ((b * c + u32(middle)) >> 32);
}

// Moves an average by `share` of the way to `sample`. A share of 1 leaves no trace of the average.
NGPNET_FN float move_towards(float average, float sample, float share) {
  return share == 1.f ? sample : multiply_add(share, sample - average, average);
}

// (1 - beta) / (1 - beta^step), for `decay` = -ln(beta): the share that makes an average unbiased.
NGPNET_FN float debiased_share(float decay, u64 step) {
  return step == 1 ? 1.f : one_minus_decay(decay) / one_minus_decay(float(step) * decay);
}

struct WeightDecay {
  float relative, absolute;

  NGPNET_FN float apply(float weight, float rate) const {
    return multiply_add(-rate, multiply_add(relative, weight, copysignf(absolute, weight)), weight);
  }
};

// Settings are packed by ngpnet/optimizers/rules.py.
struct SGDSettings {
  float l2_reg;

  NGPNET_FN float apply(float weight, float gradient, float rate) const {
    return multiply_add(-rate, multiply_add(l2_reg, weight, gradient), weight);
  }
};

// How Adam treats one class of parameters: the network's, or the tables'.
struct AdamClass {
  float rate_factor, l2_reg;
  u32 moves, moves_without_gradient;
};

// Side by side, the moments of four parameters fill one sector of memory, so a sparse update moves none in vain.
struct AdamMoments {
  float first, second;
};

struct AdamSettings {
  float beta1, beta2;
  float beta1_decay, beta2_decay;  // -ln(beta)
  float epsilon;
  WeightDecay decay;
  float largest_gradient, largest_weight;  // infinite without clipping
  u32 adabound;
  AdamClass network, tables;
};

// One step of Adam.
struct AdamRule {
  AdamSettings settings;
  float learning_rate, least_rate = 0.f, greatest_rate = largest_float;

  NGPNET_FN AdamRule(const AdamSettings& settings, StepInfo info) : settings(settings), learning_rate(info.rate) {
    if (settings.adabound) {
      const float age = float(info.step), forgetting = 1.f - settings.beta2;
      least_rate = .1f - .1f / multiply_add(forgetting, age, 1.f);
      greatest_rate = .1f + .1f / (forgetting * age);
    }
  }

  NGPNET_FN static bool moves(const AdamClass& kind, float gradient) {
    return (gradient != 0.f ? kind.moves : kind.moves_without_gradient) != 0;
  }

  // A parameter counts its own steps, up to its type's largest value.
  template <class Count> NGPNET_FN static Count after_step(Count count) { return least(count, Count(-2)) + 1; }

  // Of both moments' bias, in the step that follows `count` others.
  template <class Count> NGPNET_FN float correction(Count count) const {
    const float k = float(after_step(count));
    return square_root(one_minus_decay(k * settings.beta2_decay)) *
           reciprocal(one_minus_decay(k * settings.beta1_decay));
  }

  // There are no branches, so that loops over this vectorise.
  template <class Count>
  NGPNET_FN void apply(const AdamClass& kind, float gradient, float correction, float& weight, float& first_moment,
                       float& second_moment, Count& count) const {
    const AdamSettings& s = settings;
    const float g = clamped(multiply_add(kind.l2_reg, weight, gradient), -s.largest_gradient, s.largest_gradient);
    const float m = multiply_add(s.beta1, first_moment, (1.f - s.beta1) * g);
    const float v = multiply_add(s.beta2, second_moment, (1.f - s.beta2) * g * g);

    const float rate = learning_rate * kind.rate_factor * correction;
    const float adapted_rate = clamped(rate * reciprocal(square_root(v) + s.epsilon), least_rate, greatest_rate);
    const float w = multiply_add(-adapted_rate, m, s.decay.apply(weight, rate));
    // A weight that is NaN stays so, where `clamped` would make it plausible.
    const float clipped = least(greatest(w, -s.largest_weight), s.largest_weight);

    const bool moved = moves(kind, gradient);
    weight = moved ? clipped : weight;
    first_moment = moved ? m : first_moment;
    second_moment = moved ? v : second_moment;
    count = moved ? after_step(count) : count;
  }
};

}  // namespace ngpnet
