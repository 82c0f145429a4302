// A warp's 16 rows through a network and back, with no help from other warps. Activations wait in
// registers for the reverse sweep, and weight gradients go straight to `dparams` by atomics.
#pragma once

#include "device/warp_encoding.cuh"
#include "kernels/network/outputs.cuh"
#include "kernels/network/sweeps.cuh"

namespace ngpnet {

template <class Config> struct WarpNetwork : Sweeps<Config, WarpNetwork<Config>> {
  using Engine = typename Config::Engine;
  using T = typename Engine::Type;
  template <int L> using Layer = typename Config::Layers::template At<L>;
  static constexpr int parts = Config::parts, n_outputs = Config::n_outputs;
  using Encoding = typename Config::Inputs::template At<0>;
  static constexpr int in = Encoding::out;
  template <int N> using Operands = Jet<Operand<T, N>, parts>;
  template <int N> using Floats = Jet<Sums<N>, parts>;

  const ResidentLayers<Config>& layers;
  Rows rows;
  RowMajor<float, n_outputs> result;  // receives y, or with two parts ddy
  RowMajor<float, n_outputs> dy;
  float* dparams;  // may be null
  char* matrices;  // for the weight gradients: [16 parts, 16], then [16 parts, a layer's inputs]
  Floats<in> input_gradient = no_terms<in, parts>();  // true values

  NGPNET_FN void take(const Operand<T, in>& encoded) { this->template input<0>()[0] = encoded; }

  // This form also gives the outputs that come straight from the encoding.
  template <bool Reverses> NGPNET_FN void take(const Floats<in>& encoded) {
    take(to_operand<T>(encoded[0]));
    if constexpr (parts == 2) {
      const RowScale scale = this->template node_scale<-1>()[1] = layers.tangent_scale(fitting_scale<T>(encoded[1]));
      this->template input<0>()[1] = to_operand<T>(scaled(encoded[1], -scale));
    }
    input_gradient = finish<Encoding, Reverses>(encoded);
  }

  // What `Sweeps` asks for.
  static constexpr bool keeps_in_shared = false;

  template <int L, class Input> NGPNET_FN Floats<Layer<L>::out> product(const Input& a, RowScale tangent) const {
    return layers.template forward<L>(a, tangent);
  }
  template <int L, int N> NGPNET_FN void put(const Floats<N>& z) const { finish<Layer<L>, false>(z); }
  template <int L, int N> NGPNET_FN Floats<N> head_gradient(const Floats<N>& z) const {
    return finish<Layer<L>, true>(z);
  }
  template <Kept, int, int N> NGPNET_FN void keep(int, const Operand<T, N>&) const {}
  template <Kept, int, int N> NGPNET_FN Operand<T, N> recall(int, const Operand<T, N>& x) const { return x; }
  template <int> NGPNET_FN void pull(const Floats<in>& p, JetScale<parts> scale) {
    add(input_gradient, true_values(p, scale));
  }

  template <int L, class Next>
  NGPNET_FN void through_layer(const Operands<Layer<L>::out>& d, const Operands<Layer<L>::in>& a, const Next& next) {
    if (dparams) add_gradients<L>(d, a);
    Floats<Layer<L>::in> p;
    this->template start_reverse<L>(p, d);
    next(p);
  }

 private:
  // Stores the outputs that come from a node's sums, and with `Reverses` returns their gradient by those.
  template <class Node, bool Reverses, int N> NGPNET_FN Floats<N> finish(const Floats<N>& z) const {
    Floats<N> sum = no_terms<N, parts>();
    Node::Outputs::for_each([&](auto output) {
      using Run = OutputRun<Node, decltype(output)>;
      Run::of(result).store(rows, 0, Run::values(z)[parts - 1]);
      if constexpr (Reverses) {
        const Sums<N> given = Run::of(dy).template load<N>(rows, 0);
        assign(sum, [&](int j, int h, int e) {
          const Scalar<parts> term = Run::slope(element(z, j, h, e)) * given.at[j][h][e];
          return element(sum, j, h, e) + (Run::holds(rows, 0, j, h, e) ? term : Scalar<parts>(0.f));
        });
      }
    });
    return sum;
  }

  // With two parts it is still one product, with the parts stacked in opposite orders.
  template <int L>
  NGPNET_FN void add_gradients(const Operands<Layer<L>::out>& d, const Operands<Layer<L>::in>& a) const {
    using This = Layer<L>;
    const Matrix<T, 16> left = {matrices};
    const Matrix<T, This::in> right = {matrices + parts * warp_rows * 16 * sizeof(T)};
    const RowScale own = this->template gradient_scale<L>()[parts - 1];
    int exponent = greatest(own.at[0], own.at[1]);  // the rows are summed, so they share the greatest
    if constexpr (is_half<T>) exponent = int(warp_max(u32(exponent - lowest_exponent))) + lowest_exponent;
    const float factor = power_of_two(exponent);
    sync_warp();
    for (int part = 0; part < parts; ++part) {
      right.from_row(part * warp_rows).template store<false>(a[parts - 1 - part]);
    }

    NGPNET_UNROLL
    for (int m = 0; m < This::out; m += 16) {
      for (int part = 0; part < parts; ++part) {
        Operand<T, 16> piece;
        for_each_pair<16>([&](int j, int h) { piece.at[j][h] = d[part].at[m / 8 + j][h]; });
        const RowScale product = this->template product_scale<L>(part);
        left.from_row(part * warp_rows).template store<false>(scaled(piece, product - both_rows(exponent)));
      }
      sync_warp();
      Sums<This::in> sums = {};
      Engine::template outer<parts * warp_rows>(sums, left, 0, right);
      for_each_element<This::in>([&](int j, int h, int e) {
        const int row = m + lane_index() / 4 + 8 * h, column = column_of_lane(j, e);
        if (row >= This::n_out || !This::reads(column)) return;
        add_gradient(dparams + This::weight_offset + row * This::n_in + This::weight_column(column),
                     factor * sums.at[j][h][e]);
      });
      sync_warp();
    }
    if constexpr (This::bias_offset >= 0) add_bias_gradient<This>(scaled(to_sums(d[parts - 1]), own));
  }

  template <class This> NGPNET_FN void add_bias_gradient(const Sums<This::out>& d) const {
    for_each_pair<This::out>([&](int j, int e) {
      const float sum = sum_over_lanes<4>(d.at[j][0][e] + d.at[j][1][e]);
      const int column = column_of_lane(j, e);
      if (lane_index() < 4 && column < This::n_out) add_gradient(dparams + This::bias_offset + column, sum);
    });
  }
};

}  // namespace ngpnet
