// What a trainer does around a gradient: the twins of kernels/draw.cuh and kernels/update.cuh, on the same state.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "optimizer_stages.h"
#include "parallel.h"
#include "simd.h"
#include "slots.h"

namespace ngpnet::cpu {

inline TrainingState& training_state(const uint64_t* slots) {
  return *reinterpret_cast<TrainingState*>(slots[SLOT_STATE]);
}

// Fills `batch`, [N, width], with this step's rows of `dataset`, [DATASET_ROWS, width].
inline void draw_rows(const uint64_t* slots, const float* dataset, i64 width, float* batch) noexcept {
  const u64 seed = training_state(slots).seed, dataset_rows = slots[SLOT_DATASET_ROWS];
  parallel_ranges(i64(slots[SLOT_N]), 8192, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      std::copy_n(dataset + drawn_row(seed, row, dataset_rows) * width, width, batch + row * width);
    }
  });
}

inline void next_batch(const uint64_t* slots) noexcept { training_state(slots).next_batch(); }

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
inline void update(const uint64_t* slots, ParameterCounts sizes, const OptimizerStage* stages) noexcept {
  const auto floats = [&](Slot slot) { return reinterpret_cast<float*>(slots[slot]); };
  TrainingState& state = training_state(slots);
  state.skips_step = !all_finite(floats(SLOT_DPARAMS), sizes.n_params);
  if (!state.skips_step) {
    const OptimizerBuffers buffers = {&state, floats(SLOT_PARAMS), floats(SLOT_INFERENCE_PARAMS),
                                      reinterpret_cast<char*>(slots[SLOT_OPTIMIZER]), u64(sizes.capacity),
                                      u64(sizes.n_network_params)};
    StageStep{*stages, buffers, root_turn(state), floats(SLOT_DPARAMS), 0, sizes.n_params}.run();
  }
  state.count_step();
}

}  // namespace ngpnet::cpu
