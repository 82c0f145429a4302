// A run of layers whose weights do not fit shared memory together, for values on their way forward.
//
// `PackPanels` first cuts the weights into *panels* of equal size, in the order of their use. Each has all of a layer's
// outputs and `Layer::depth` of its inputs, as the `Matrix` that a product wants. For every tile they then pass through
// a ring of buffers, and all teams of a block meet at each.
#pragma once

#include "tile/engines.cuh"
#include "tile/weights.cuh"

namespace ngpnet {

template <class Config> struct StreamedLayers {
  using Engine = typename Config::Engine;
  using T = typename Engine::Type;
  template <int L> using Layer = typename Config::Layers::template At<L>;
  static constexpr int threads = Config::threads, n_buffers = Config::n_buffers, panel_bytes = Config::panel_bytes;
  // When one product starts, the one before may still be running. The other buffers are being filled.
  static constexpr int ahead = n_buffers - 2;

  // Panels are numbered on from tile to tile. This is the first of the next layer.
  u32 next;
  const char* panels;

  // By the whole block, as are the others.
  template <class P> NGPNET_FN void stage(const P* params, const char* packed) {
    panels = packed;
    if (thread_index() < n_buffers) prepare_arrivals<threads>(arrivals(thread_index()));
    sync_block();
    for (int i = 0; i < ahead; ++i) fetch(panels, i);
    Config::Layers::for_each([&](auto layer) {
      using This = decltype(layer);
      if constexpr (This::bias_offset >= 0) stage_bias<This, This::out, threads>(bias<This>(), params, 0);
    });
    sync_block();
  }

  // While panel i of the layer's n is multiplied, it calls meanwhile(i, n), both as an Index.
  template <int L, class Meanwhile>
  NGPNET_FN Sums<Layer<L>::out> forward(const Operand<T, Layer<L>::in>& a, const Meanwhile& meanwhile) {
    constexpr u32 count = divide_up(Layer<L>::in, Layer<L>::depth);
    next += count;
    return multiply<Layer<L>>(a, panels, next - count, [&](auto i) { meanwhile(i, Index<count>()); });
  }

  // No copy may outlive the block.
  NGPNET_FN void finish() const {
    for (int i = 0; i < ahead && thread_index() == 0; ++i) await(next + i);
  }

 private:
  static NGPNET_FN char* buffer(u32 i) { return shared_memory() + Config::buffers_at + i % n_buffers * panel_bytes; }
  // In the words for reductions, of which a forward sweep makes none.
  static NGPNET_FN u64* arrivals(u32 i) { return reinterpret_cast<u64*>(shared_memory()) + i % n_buffers; }
  template <class This> static NGPNET_FN float* bias() {
    return reinterpret_cast<float*>(shared_memory() + This::bias_at);
  }

  static NGPNET_FN void fetch(const char* panels, u32 i) {
    start_copy<threads, panel_bytes>(buffer(i), panels + i % Config::n_panels * panel_bytes, arrivals(i));
  }
  static NGPNET_FN void await(u32 i) { wait_for_copy(arrivals(i), i / n_buffers); }

  template <class This, class Meanwhile>
  static NGPNET_FN Sums<This::out> multiply(const Operand<T, This::in>& a, const char* panels, u32 first_panel,
                                            const Meanwhile& meanwhile) {
    constexpr bool biased = This::bias_offset >= 0;
    // Never true. But without this other reader, ptxas 13.0 makes `a` between the products, and runs out of registers.
    if (!panels) Matrix<T, This::in>{buffer(0)}.template store<false>(a);
    Sums<This::out> z;
    for_each_index<divide_up(This::in, This::depth)>([&](auto index) {
      constexpr int first = decltype(index)::value * This::depth, width = least(This::depth, This::in - first);
      const u32 i = first_panel + index.value;
      await(i);
      sync_block();
      if constexpr (biased && first == 0) z = bias_rows<This::out>(bias<This>());
      // Copies by every thread hide behind the product. A bulk copy's branch there would make registers spill.
      if constexpr (copies_in_bulk) fetch(panels, i + ahead);
      const Matrix<T, This::depth> weights = {buffer(i)};
      Engine::template multiply<false, (biased || first > 0)>(z, columns_of<first, width>(a), weights);
      if constexpr (!copies_in_bulk) fetch(panels, i + ahead);
      meanwhile(index);
      Engine::template wait<(first + width < This::in)>(z);
    });
    return z;
  }
};

}  // namespace ngpnet
