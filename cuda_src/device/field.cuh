// A field inside someone else's kernel.
//
// - The block has one dimension and exactly 32 * Warps threads.
// - The field owns the block's dynamic shared memory from `Offset` to `shared_end`.
// - The whole block constructs it. That copies the MLP's weights to shared memory, where they serve
//   any number of calls, and is a barrier. Grid tables are read from `params` by each call.
// - After that, warps are independent. All 32 lanes make each call together, with the same `dparams`
//   and the same arguments null. A lane without a sample passes `active = false`: its arrays are
//   neither read nor written, and it adds nothing to `dparams`.
// - Results are overwritten, but `dparams` is added to, by float atomics in no fixed order.
#pragma once

#include "device/warp_pass.cuh"

namespace ngpnet {

// A layer's places in shared memory, when those of all layers start at `Base` and come in `Copies`.
template <class Layer, int Base, int Copies> struct PlacedLayer : Layer {
  static constexpr int weights_at = Base + Copies * Layer::weights_at, bias_at = Base + Copies * Layer::bias_at;
};

template <class Layers, int Base, int Copies> struct PlacedLayers {
  using Type = NoLayers;
};
template <class... Layers, int Base, int Copies> struct PlacedLayers<List<Layers...>, Base, Copies> {
  using Type = List<PlacedLayer<Layers, Base, Copies>...>;
};

// Shared memory holds each warp's scratch, then the weights, each followed with `HasDdparams` by its tangents.
template <class Field, int Warps, int Offset, bool HasDdparams> class DeviceField {
  using Param = typename Field::Param;
  static constexpr int copies = HasDdparams ? 2 : 1, weights_at = Offset + Warps * Field::warp_bytes;
  static_assert(Warps >= 1 && Warps <= 32, "a block has 1 to 32 warps");
  static_assert(Offset >= 0 && Offset % 16 == 0, "Offset must be a multiple of 16 bytes");

  template <int Parts> struct Config : Field {
    using Layers = typename PlacedLayers<typename Field::Layers, weights_at, copies>::Type;
    static constexpr int parts = Parts, threads = 32 * Warps;
    static constexpr bool reverses = true, has_ddx = Parts == 2, has_ddparams = Parts == 2 && HasDdparams;
  };

 public:
  static constexpr int n_input_dims = Field::n_inputs, n_output_dims = Field::n_outputs;
  static constexpr i64 n_params = Field::n_params;
  static constexpr int shared_end = weights_at + copies * Field::weight_bytes;  // a multiple of 16

  // These may change between calls. A warp's lanes agree on the first two.
  int active_levels = 0x7fffffff;
  u64 seed = 0;                                                // for stochastic interpolation,
  u64 row = u64(block_index()) * 32 * Warps + thread_index();  // which draws anew for each row

  // `params` is the flat vector, of float or any 16-bit type as the field's `param_dtype` says.
  template <class P> NGPNET_FN explicit DeviceField(const P* params) : params(flat(params)) {
    static_assert(!HasDdparams, "with HasDdparams, pass ddparams too");
    stage();
  }

  // `ddparams`, of [n_params], takes part in every `double_backward`.
  template <class P>
  NGPNET_FN DeviceField(const P* params, const float* ddparams) : params(flat(params)), ddparams(ddparams) {
    static_assert(HasDdparams, "ddparams needs HasDdparams, the third template argument");
    stage();
  }

  // In all three, x, dx and ddx are the lane's own float[n_input_dims], and y, dy and ddy its float[n_output_dims].
  NGPNET_FN void forward(const float* x, float* y, bool active = true) const {
    pass<1>({}, nullptr).template run<false>({active, row, x, nullptr, nullptr, y, nullptr});
  }

  // The gradients of <dy, y>. Either result may be null.
  NGPNET_FN void backward(const float* x, const float* dy, float* dx, float* dparams, bool active = true) const {
    pass<1>({}, dparams).template run<true>({active, row, x, nullptr, dy, nullptr, dx});
  }

  // With S = <ddx, backward's dx> + <ddparams, backward's dparams>: dS/dx, dS/dparams and dS/d(dy).
  // Any result may be null. So may `ddx`, and `dy` if only `ddy` is wanted.
  NGPNET_FN void double_backward(const float* x, const float* dy, const float* ddx, float* dx, float* dparams,
                                 float* ddy, bool active = true) const {
    const Sample sample = {active, row, x, ddx, dy, ddy, dx};
    if (dx || dparams) pass<2>(layers, dparams).template run<true>(sample);
    else pass<2>(layers, nullptr).template run<false>(sample);
  }

 private:
  const Param* params;
  const float* ddparams = nullptr;
  typename WarpPass<Config<2>>::Layers layers = {};

  template <class P> static NGPNET_FN const Param* flat(const P* params) {
    static_assert(sizeof(P) == sizeof(Param), "params does not have the field's param_dtype");
    return reinterpret_cast<const Param*>(params);
  }

  NGPNET_FN void stage() {
    require_launch(32 * Warps, shared_end);
    sync_block();  // other warps may still be using an earlier object's memory
    if constexpr (Field::Layers::size > 0) layers.stage(params, ddparams, shared_memory() + Offset);
  }

  template <int Parts>
  NGPNET_FN WarpPass<Config<Parts>> pass(const typename WarpPass<Config<Parts>>::Layers& staged, float* dparams) const {
    char* scratch = shared_memory() + Offset + thread_index() / 32 * Field::warp_bytes;
    return {staged, scratch, params, ddparams, dparams, active_levels, seed};
  }
};

}  // namespace ngpnet
