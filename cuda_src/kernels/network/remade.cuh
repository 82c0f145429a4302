// An operand of a weight gradient that is made again where it is used. That takes a product by a thin `Layer`, which
// costs less than wide rows' trip to memory and back.
//
// Forward, the operand is the thin layer's output, and `source` has its input. With `Config::reverses` it is the
// gradient by the sums before the thin layer, and `source` has that by the thin layer's own.
#pragma once

#include "kernels/network/head.cuh"
#include "tile/engines.cuh"
#include "tile/weights.cuh"

namespace ngpnet {

template <class Config> struct Remade {
  using Engine = typename Config::Engine;
  using T = typename Engine::Type;
  using Layer = typename Config::Layer;
  static constexpr bool reverses = Config::reverses, biased = !reverses && Layer::bias_offset >= 0;
  static constexpr int K = reverses ? Layer::out : Layer::in;
  static constexpr Activation activation = Config::activation;
  static_assert(is_piecewise_linear(activation));

  const typename Config::Param* params;
  typename Config::Source source;
  SignBits<Layer::in> signs;  // if it `reverses`

  // In shared memory, for N of the operand's columns.
  template <int N> struct Staged {
    alignas(16) T weights[N * K];
    float bias[N];

    NGPNET_FN Matrix<T, reverses ? N : K> from(int column) {
      const Matrix<T, reverses ? N : K> all = {reinterpret_cast<char*>(weights)};
      return reverses ? all.from_column(column) : all.from_row(column);
    }
  };
  static_assert(sizeof(Staged<16>) == 16 * Config::column_bytes);

  // As in a segment, a gradient keeps its scale through the layer.
  template <int N> struct Fetched {
    ScaledOperand<T, K> thin;
    Signs<N> signs;

    NGPNET_FN RowScale scale() const { return thin.scale(); }

    // Calls take(first column, operand) for each group of columns.
    template <class Take> NGPNET_FN void make(Staged<N>& staged, RowScale wanted, const Take& take) const {
      const Operand<T, K> x = reverses ? thin.under(wanted) : thin.values;
      for_each_group<N>([&](auto first, auto width) {
        constexpr int c = decltype(first)::value, n = decltype(width)::value;
        Sums<n> z;
        if constexpr (biased) z = bias_rows<n>(staged.bias + c);
        Engine::template multiply<reverses, biased>(z, x, staged.from(c));
        Engine::template wait<0>(z);
        if constexpr (reverses) take(c, operand_times_slope<activation, T>(z, signs.template group<c, n>()));
        else take(c, activated<T, activation>(Jet<Sums<n>, 1>{z}, Config::activation_parameter)[0]);
      });
    }
  };

  // By the whole block, for the columns from `first` on. A barrier must follow.
  template <int Threads, int N> NGPNET_FN void stage(Staged<N>& to, int first) const {
    stage_piece<Layer, reverses, K, N, Threads>(to.from(0), params, 0, first);
    if constexpr (biased) stage_bias<Layer, N, Threads>(to.bias, params, first);
    Engine::publish();
  }

  template <int N> NGPNET_FN Fetched<N> fetch(Rows rows, int first) const {
    if constexpr (reverses)
      return {source.gradients[0].template fetch<K>(rows, 0), signs.template load<N>(rows, first)};
    else return {{source.values.template load<K>(rows, 0)}};
  }
};

}  // namespace ngpnet
