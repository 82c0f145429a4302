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
      constexpr bool reverses = Config::reverses;
      constexpr int rows = reverses ? Layer::depth : Layer::out, columns = reverses ? Layer::in : Layer::depth;
      const int first = (block_index() - Layer::first_panel) * Layer::depth;
      if (first < 0 || first >= (reverses ? Layer::out : Layer::in)) return;
      stage_weights<Layer, rows, Config::threads>(Matrix<T, columns>{panel}, params, reverses ? first : 0,
                                                  reverses ? 0 : first);
      constexpr int used = rows * columns * sizeof(T);
      clear_words<Config::threads>(reinterpret_cast<u32*>(panel + used), (Config::panel_bytes - used) / 4);
    });
  }
};

}  // namespace ngpnet
