// Cuts weights into the panels of streamed_layers.cuh. A block makes one.
#pragma once

#include "math/activations.cuh"
#include "tile/integer_sums.cuh"
#include "tile/weights.cuh"

namespace ngpnet {

template <class Config> struct PackPanels {
  using T = typename Config::Type;
  const typename Config::Param* params;
  char* panels;

  NGPNET_FN void run() const {
    char* const panel = panels + block_index() * Config::panel_bytes;
    Config::Layers::for_each([&](auto layer) {
      using Layer = decltype(layer);
      const int column = (block_index() - Layer::first_panel) * Layer::depth;
      if (column < 0 || column >= Layer::in) return;
      stage_weights<Layer, Layer::out, Config::threads>(Matrix<T, Layer::depth>{panel}, params, 0, column);
      constexpr int used = Layer::out * Layer::depth * sizeof(T);
      clear_words<Config::threads>(reinterpret_cast<u32*>(panel + used), (Config::panel_bytes - used) / 4);
    });
  }
};

}  // namespace ngpnet
