// A run of layers whose parameters stay in shared memory, and their products in both directions.
//
// With two parts the tangents follow the product rule. V and c are the tangents of the weights W
// and the bias b, and are there only if the call has ddparams:
//
//   forward   z = W a + b      z' = W a' + V a + c
//   reverse   p = W^T d        p' = W^T d' + V^T d
#pragma once

#include "tile/engines.cuh"
#include "tile/weights.cuh"

namespace ngpnet {

template <class Config> struct ResidentLayers {
  using Engine = typename Config::Engine;
  using T = typename Engine::Type;
  using Layers = typename Config::Layers;
  template <int L> using Layer = typename Layers::template At<L>;
  static constexpr int parts = Config::parts, threads = Config::threads;
  template <int N> using Operands = Jet<Operand<T, N>, parts>;

  int exponents[Layers::size];  // of each layer's V and c

  // By the whole block.
  template <class P> NGPNET_FN void stage(const P* params, const float* ddparams, void* exchange) {
    for_each_index<Layers::size>([&](auto index) {
      constexpr int L = decltype(index)::value;
      stage_part<L>(0, params, 1.f);
      if constexpr (Config::has_ddparams) {
        exponents[L] = tangent_exponent<Layer<L>, T, threads>(ddparams, exchange);
        stage_part<L>(1, ddparams, power_of_two(-exponents[L]));
      }
    });
    Engine::publish();
    sync_block();
  }

  // A scale for the tangents that suits both the input's and what V and c will add.
  NGPNET_FN RowScale tangent_scale(RowScale of_input) const {
    if constexpr (Config::has_ddparams) {
      NGPNET_UNROLL
      for (int l = 0; l < Layers::size; ++l) of_input = covering(of_input, both_rows(exponents[l]));
    }
    return of_input;
  }

  template <int L>
  NGPNET_FN Jet<Sums<Layer<L>::out>, parts> forward(const Operands<Layer<L>::in>& a, RowScale tangent) const {
    Jet<Sums<Layer<L>::out>, parts> z;
    start<L, false>(z, a, -tangent);
    NGPNET_UNROLL
    for (int part = 0; part < parts; ++part) Engine::template wait<0>(z[part]);
    return z;
  }

  // Only starts the products. `relative` is the scale of d, less that of d'.
  template <int L>
  NGPNET_FN void start_reverse(Jet<Sums<Layer<L>::in>, parts>& p, const Operands<Layer<L>::out>& d,
                               RowScale relative) const {
    start<L, true>(p, d, relative);
  }

 private:
  template <int L> static NGPNET_FN Matrix<T, Layer<L>::in> weights(int part) {
    return {shared_memory() + Layer<L>::weights_at + part * Layer<L>::out * Layer<L>::in * sizeof(T)};
  }

  template <int L> static NGPNET_FN float* bias(int part) {
    return reinterpret_cast<float*>(shared_memory() + Layer<L>::bias_at) + part * Layer<L>::out;
  }

  template <int L, class P> static NGPNET_FN void stage_part(int part, const P* params, float factor) {
    stage_weights<Layer<L>, Layer<L>::out, threads>(weights<L>(part), params, 0, 0, factor);
    if constexpr (Layer<L>::bias_offset >= 0)
      stage_bias<Layer<L>, Layer<L>::out, threads>(bias<L>(part), params, 0, factor);
  }

  template <int L, bool Reverse, int N, int K>
  NGPNET_FN void start(Jet<Sums<N>, parts>& sums, const Operands<K>& x, RowScale relative) const {
    constexpr bool biased = !Reverse && Layer<L>::bias_offset >= 0;
    if constexpr (Config::has_ddparams) {
      if constexpr (biased) sums[1] = bias_rows<N>(bias<L>(1));
      Engine::template multiply<Reverse, biased>(sums[1], x[0], weights<L>(1));
      Engine::template wait<0>(sums[1]);
      sums[1] = scaled(sums[1], both_rows(exponents[L]) + relative);
    }
    if constexpr (biased) sums[0] = bias_rows<N>(bias<L>(0));
    Engine::template multiply<Reverse, biased>(sums[0], x[0], weights<L>(0));
    NGPNET_UNROLL
    for (int part = 1; part < parts; ++part) {
      // Curved numbers' sums need the registers of the operands that have been used.
      if (part >= 3) Engine::template wait<0>(sums[part - 1]);
      Engine::template multiply<Reverse, Config::has_ddparams>(sums[part], x[part], weights<L>(0));
    }
  }
};

}  // namespace ngpnet
