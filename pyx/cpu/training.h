// What a trainer does around a gradient: the twins of draw.cuh and update.cuh, on the same state.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "bindings.h"
#include "optimizer_stages.h"
#include "parallel.h"
#include "simd.h"

namespace ngpnet::cpu {

inline TrainingState& training_state(const uint64_t* bindings) {
  return *reinterpret_cast<TrainingState*>(bindings[BIND_STATE]);
}

// Fills `batch`, [N, width], with this step's rows of `dataset`, [DATASET_ROWS, width].
inline void draw_rows(const uint64_t* bindings, const float* dataset, i64 width, float* batch) noexcept {
  const u64 seed = training_state(bindings).seed, dataset_rows = bindings[BIND_DATASET_ROWS];
  parallel_ranges(i64(bindings[BIND_N]), 8192, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      std::copy_n(dataset + drawn_row(seed, row, dataset_rows) * width, width, batch + row * width);
    }
  });
}

inline void next_batch(const uint64_t* bindings) noexcept { training_state(bindings).next_batch(); }

struct ParameterCounts {
  i64 n_params, n_network_params, capacity;
};

inline bool all_finite(const float* values, i64 n) {
  std::atomic<bool> finite{true};
  parallel_ranges(n, 1 << 18, [&](i64 begin, i64 end) {
    vectorised([=, &finite] {
      u32 found = 0;
      for (i64 i = begin; i < end; ++i) found |= !is_finite(values[i]);
      if (found) finite = false;
    });
  });
  return finite;
}

// `stages` is the tree as an array, parents first.
inline void update(const uint64_t* bindings, ParameterCounts sizes, const OptimizerStage* stages) noexcept {
  const auto floats = [&](Binding binding) { return reinterpret_cast<float*>(bindings[binding]); };
  TrainingState& state = training_state(bindings);
  state.learning_rate = *floats(BIND_LEARNING_RATE);
  state.skips_step = !all_finite(floats(BIND_DPARAMS), sizes.n_params);
  if (!state.skips_step) {
    const OptimizerBuffers buffers = {&state,
                                      floats(BIND_PARAMS),
                                      floats(BIND_INFERENCE_PARAMS),
                                      reinterpret_cast<char*>(bindings[BIND_OPTIMIZER]),
                                      u64(sizes.capacity),
                                      u64(sizes.n_network_params)};
    StageStep{*stages, buffers, root_info(state), floats(BIND_DPARAMS), 0, sizes.n_params}.run();
  }
  state.count_step();
}

}  // namespace ngpnet::cpu
