// Cuts weights into the panels of streamed_layers.cuh, for all kernels of a pass. A block makes one.
#pragma once

#include "math/activations.cuh"
#include "tile/integer_sums.cuh"
#include "tile/weights.cuh"

namespace ngpnet {

template <class Config> struct PackPanels {
  using T = typename Config::Type;
  const typename Config::Param* params;
  char* scratch;

  NGPNET_FN void run() const {
    Config::Layers::for_each([&](auto layer) {
      using Layer = decltype(layer);
      constexpr bool reverses = Layer::reverses;
      constexpr int summed = reverses ? Layer::out : Layer::in, made = reverses ? Layer::in : Layer::out;
      const int index = block_index() - Layer::first_block, first = index * Layer::depth;
      if (first < 0 || first >= summed) return;
      char* const panel = scratch + Layer::panels_at + index * Layer::panel_bytes;
      stage_piece<Layer, reverses, Layer::depth, made, Config::threads, T>({panel}, params, first, 0);
      constexpr int used = Layer::depth * made * sizeof(T);
      clear_words<Config::threads>(reinterpret_cast<u32*>(panel + used), (Layer::panel_bytes - used) / 4);
    });
  }
};

}  // namespace ngpnet
