// AdamW on a list of tensors, where an element without a gradient keeps its value, moments and step count.
#pragma once

#include "math/optimizers.cuh"

namespace ngpnet {

// These two are filled in by pyx/lazy_adam.pyx.
struct LazyAdamSettings {
  u64 rate_at, beta1_at;  // addresses of floats that replace `rate` and `beta1`, or 0; a graph reads them afresh
  float rate, beta1;
  float beta2_share;  // 1 - beta2, which would lose digits if it were taken after rounding
  float epsilon, weight_decay;
  float network_rate_factor, network_weight_decay;
};

// Five arrays of `size` elements, of which the first `n_network` are a network's. All are floats but the counts. The
// tensors of a call lie in a row, each from a whole chunk on.
struct LazyAdamTensor {
  u64 weights, gradients, first_moments, second_moments, counts;
  u64 size, n_network;
  u64 has_short_counts;  // short, and not int
  LazyAdamSettings settings;
  u64 first_chunk;
};

NGPNET_FN float* floats_at(u64 address) { return reinterpret_cast<float*>(address); }

// What a loss scaler has left on the device. Either may be null.
struct LossScaling {
  const float *scale, *found_inf;

  NGPNET_FN bool skips_step() const { return found_inf && *found_inf != 0.f; }
  NGPNET_FN float inverse() const { return scale ? 1.f / *scale : 1.f; }
};

// A step's rate, and the share of a weight that it decays.
struct Pace {
  float rate, shrinkage;
};

struct LazyAdamRule {
  Pace network, others;
  float beta1_share, beta2_share;  // 1 - beta
  float beta1_decay, beta2_decay;  // -ln(beta)
  float epsilon;

  NGPNET_FN explicit LazyAdamRule(const LazyAdamSettings& s) : beta2_share(s.beta2_share), epsilon(s.epsilon) {
    const float rate = s.rate_at ? *floats_at(s.rate_at) : float(s.rate), network_rate = rate * s.network_rate_factor;
    network = {network_rate, network_rate * s.network_weight_decay}, others = {rate, rate * s.weight_decay};
    beta1_share = 1.f - (s.beta1_at ? *floats_at(s.beta1_at) : float(s.beta1));
    beta1_decay = -log1pf(-beta1_share), beta2_decay = -log1pf(-beta2_share);
  }

  NGPNET_FN Pace pace(bool in_network) const {
    return {in_network ? network.rate : others.rate, in_network ? network.shrinkage : others.shrinkage};
  }

  // `count` stops at its type's greatest value. There are no branches, so that loops over this vectorise.
  template <class Count>
  NGPNET_FN void apply(Pace pace, float g, float& weight, float& first_moment, float& second_moment,
                       Count& count) const {
    constexpr int most_steps = ~0u >> (33 - 8 * sizeof(Count));
    const int steps = least<int>(count, most_steps - 1) + 1;
    const float m = move_towards(first_moment, g, beta1_share);
    const float v = multiply_add(1.f - beta2_share, second_moment, beta2_share * g * g);
    const float k = float(steps);

    // m / c1 / (sqrt(v / c2) + epsilon), for the corrections c = 1 - beta^k, with one division.
    const float c1 = one_minus_decay(k * beta1_decay), root_c2 = square_root(one_minus_decay(k * beta2_decay));
    const float direction = m * root_c2 * reciprocal(c1 * multiply_add(epsilon, root_c2, square_root(v)));
    const float w = multiply_add(-pace.rate, direction, multiply_add(-pace.shrinkage, weight, weight));

    const bool moves = g != 0.f;
    weight = moves ? w : weight;
    first_moment = moves ? m : first_moment;
    second_moment = moves ? v : second_moment;
    count = moves ? Count(steps) : count;
  }
};

}  // namespace ngpnet
