// One step of lazy Adam on a list of tensors. Each block takes one chunk of one tensor.
#pragma once

#include "math/lazy_adam.cuh"
#include "tile/ptx.cuh"

namespace ngpnet {

template <class Config> struct LazyUpdate {
  static constexpr int loads_in_flight = Config::chunk / (4 * Config::threads);

  // [Config::n_tensors], among the kernel's parameters, so that a graph keeps them. Spare ones start beyond the grid.
  const LazyAdamTensor* tensors;
  LossScaling scaling;

  NGPNET_FN void run() const {
    if (scaling.skips_step()) return;
    // From the end: a backward pass has just written there, and the next forward starts at the other. So both
    // find some of a table's gradients or weights in L2.
    const u64 chunk = block_count() - 1 - block_index();
    int index = 0;
    NGPNET_UNROLL
    for (int half = Config::n_tensors / 2; half > 0; half /= 2) {
      if (tensors[index + half].first_chunk <= chunk) index += half;
    }
    const LazyAdamTensor tensor = tensors[index];
    const u64 start = (chunk - tensor.first_chunk) * Config::chunk;
    if (tensor.has_short_counts) update_chunk<short>(tensor, start);
    else update_chunk<int>(tensor, start);
  }

 private:
  template <class Count> NGPNET_FN void update_chunk(const LazyAdamTensor& tensor, u64 start) const {
    const int size = int(least<u64>(tensor.size - start, Config::chunk));
    const u64 state = tensor.first_moments | tensor.second_moments | tensor.counts;
    const int in_quads = (tensor.weights | tensor.gradients | state) % 16 == 0 ? size / 4 * 4 : 0;
    update<Count, 4>(tensor, start, in_quads);
    NGPNET_ROLLED
    for (int done = in_quads; done < size; done += Config::chunk / 4)
      update<Count, 1>(tensor, start + done, size - done);
  }

  // Up to `size` elements from `start`, in runs of `Width`. A run without a gradient touches no other memory.
  template <class Count, int Width> NGPNET_FN void update(const LazyAdamTensor& tensor, u64 start, int size) const {
    using Run = Vector<float, Width>;
    using Counts = Vector<Count, Width>;
    const auto place = [](int i) { return (i * Config::threads + thread_index()) * Width; };
    const auto at = [&](u64 array, int i) { return reinterpret_cast<Run*>(floats_at(array) + start + place(i)); };

    Run gradients[loads_in_flight];
    NGPNET_UNROLL
    for (int i = 0; i < loads_in_flight; ++i) {
      gradients[i] = place(i) < size ? load_streaming(at(tensor.gradients, i)) : Run{};
    }
    const LazyAdamRule rule(tensor.settings);
    const float inverse_scale = scaling.inverse();
    const int in_network = tensor.n_network > start ? int(least<u64>(tensor.n_network - start, size)) : 0;

    NGPNET_UNROLL
    for (int i = 0; i < loads_in_flight; ++i) {
      bool moves = false;
      NGPNET_UNROLL
      for (int j = 0; j < Width; ++j) moves |= gradients[i][j] != 0.f;
      if (!moves) continue;
      auto* const counts_at = reinterpret_cast<Counts*>(reinterpret_cast<Count*>(tensor.counts) + start + place(i));
      Counts counts = *counts_at;
      Run weights = *at(tensor.weights, i);
      Run first_moments = *at(tensor.first_moments, i), second_moments = *at(tensor.second_moments, i);
      NGPNET_UNROLL
      for (int j = 0; j < Width; ++j) {
        gradients[i][j] *= inverse_scale;
        const Pace pace = rule.pace(place(i) + j < in_network);
        rule.apply(pace, gradients[i][j], weights[j], first_moments[j], second_moments[j], counts[j]);
      }
      *at(tensor.weights, i) = weights;  // stays in the caches for the next batch
      store_streaming(at(tensor.first_moments, i), first_moments);
      store_streaming(at(tensor.second_moments, i), second_moments);
      if constexpr (Width > 1) store_streaming(counts_at, counts);
      else *counts_at = counts;
      if (scaling.scale) store_streaming(at(tensor.gradients, i), gradients[i]);
    }
  }
};

}  // namespace ngpnet
