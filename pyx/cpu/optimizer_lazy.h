// The twin of lazy_update.cuh.
#pragma once

#include <algorithm>

#include "math/lazy_adam.cuh"
#include "parallel.h"
#include "simd.h"

namespace ngpnet::cpu {

// Elements [begin, end), all of a network or none. Runs without a gradient are passed over.
template <class Count>
void lazy_update_range(const LazyAdamTensor& tensor, LossScaling scaling, bool in_network, i64 begin, i64 end) {
  constexpr i64 run = 64;
  float *const weights = floats_at(tensor.weights), *const gradients = floats_at(tensor.gradients);
  float* const first_moments = floats_at(tensor.first_moments);
  float* const second_moments = floats_at(tensor.second_moments);
  Count* const counts = reinterpret_cast<Count*>(tensor.counts);
  const LazyAdamRule rule(tensor.settings);
  vectorised([=, pace = rule.pace(in_network), inverse_scale = scaling.inverse()] {
    for (i64 first = begin; first < end; first += run) {
      const i64 last = std::min(end, first + run);
      u32 any = 0;
      for (i64 i = first; i < last; ++i) any |= gradients[i] != 0.f;
      if (!any) continue;
      if (scaling.scale) {
        for (i64 i = first; i < last; ++i) gradients[i] *= inverse_scale;
      }
      NGPNET_INDEPENDENT_ITERATIONS
      for (i64 i = first; i < last; ++i) {
        rule.apply(pace, gradients[i], weights[i], first_moments[i], second_moments[i], counts[i]);
      }
    }
  });
}

inline void lazy_update(const LazyAdamTensor* tensors, int n_tensors, LossScaling scaling) noexcept {
  if (scaling.skips_step()) return;
  std::for_each(tensors, tensors + n_tensors, [&](const LazyAdamTensor& tensor) {
    const auto update = tensor.has_short_counts ? lazy_update_range<short> : lazy_update_range<int>;
    parallel_ranges(i64(tensor.size), 1 << 15, [&](i64 begin, i64 end) {
      const i64 first_in_tables = std::clamp(i64(tensor.n_network), begin, end);
      update(tensor, scaling, true, begin, first_in_tables);
      update(tensor, scaling, false, first_in_tables, end);
    });
  });
}

}  // namespace ngpnet::cpu
