// A warp's 16 rows through an MLP and back, with no help from other warps. Activations wait in
// registers for the reverse sweep, and weight gradients go straight to `dparams` by atomics.
#pragma once

#include "device/warp_encoding.cuh"
#include "kernels/network/boundary.cuh"
#include "kernels/network/resident_layers.cuh"

namespace ngpnet {

template <class Config> struct WarpNetwork {
  using Engine = typename Config::Engine;
  using T = typename Engine::Type;
  template <int L> using Layer = typename Config::Layers::template At<L>;
  static constexpr int parts = Config::parts, last = Config::Layers::size - 1, n_outputs = Config::n_outputs;
  static constexpr int in = Layer<0>::in, out = Layer<last>::out;
  template <int N> using Operands = Jet<Operand<T, N>, parts>;
  template <int N> using Floats = Jet<Sums<N>, parts>;

  const ResidentLayers<Config>& layers;
  Rows rows;
  RowMajor<float, n_outputs> result;  // receives y, or with two parts ddy
  RowMajor<float, n_outputs> dy;
  float* dparams;  // may be null
  char* matrices;  // for the weight gradients: [16 parts, 16], then [16 parts, a layer's inputs]
  RowScale tangent_scale = {};
  JetScale<parts> gradient_scale = {};

  NGPNET_FN Operands<in> operands_of(const Floats<in>& encoded) {
    Operands<in> a;
    a[0] = to_operand<T>(encoded[0]);
    if constexpr (parts == 2) {
      tangent_scale = layers.tangent_scale(fitting_scale<T>(encoded[1]));
      a[1] = to_operand<T>(scaled(encoded[1], -tangent_scale));
    }
    return a;
  }

  template <int L = 0> NGPNET_FN void infer(const Operands<Layer<L>::in>& a) const {
    const Floats<Layer<L>::out> z = layers.template forward<L>(a, tangent_scale);
    if constexpr (L == last) finish(z);
    else infer<L + 1>(activated<T, Layer<L>::activation>(z, Layer<L>::activation_parameter));
  }

  // Also infers. Returns the true values of the gradient by the input.
  NGPNET_FN Floats<in> differentiate(const Operands<in>& a) {
    const Floats<in> p = sweep<0>(a);
    return true_values(p, gradient_scale);
  }

 private:
  // Goes forward from layer L to the end and back again. Returns the gradient by layer L's input.
  template <int L> NGPNET_FN Floats<Layer<L>::in> sweep(const Operands<Layer<L>::in>& a) {
    const Floats<Layer<L>::out> z = layers.template forward<L>(a, tangent_scale);
    Operands<Layer<L>::out> d;
    if constexpr (L == last) d = output_gradient(finish(z));
    else d = through_activation<L>(z);
    if (dparams) add_gradients<Layer<L>>(d, a);
    Floats<Layer<L>::in> p;
    layers.template start_reverse<L>(p, d, gradient_scale[0] - gradient_scale[parts - 1]);
    return p;
  }

  // Stores the result, and returns the output activation's slope.
  NGPNET_FN Floats<out> finish(Floats<out> z) const {
    constexpr Activation activation = Layer<last>::activation;
    constexpr float k = Layer<last>::activation_parameter;
    if constexpr (parts == 2) z[1] = scaled(z[1], tangent_scale);
    Floats<out> y, slope;
    assign(y, [&](int j, int h, int e) { return activate<activation>(element(z, j, h, e), k); });
    assign(slope, [&](int j, int h, int e) { return activation_slope<activation>(element(z, j, h, e), k); });
    result.store(rows, 0, y[parts - 1]);
    return slope;
  }

  // The gradient by the last layer's sums, and the scales for the way back.
  NGPNET_FN Operands<out> output_gradient(Floats<out> gradient) {
    const Sums<out> given = dy.template load<out>(rows, 0);
    assign(gradient, [&](int j, int h, int e) {
      const bool is_real = column_of_lane(j, e) < n_outputs && rows.of_lane(h) < rows.n;
      return is_real ? element(gradient, j, h, e) * given.at[j][h][e] : Scalar<parts>(0.f);
    });
    gradient_scale[0] = fitting_scale<T>(gradient[0]);
    if constexpr (parts == 2) {
      gradient_scale[1] = covering(fitting_scale<T>(gradient[1]), gradient_scale[0] + tangent_scale);
    }
    Operands<out> d;
    for (int part = 0; part < parts; ++part) d[part] = to_operand<T>(scaled(gradient[part], -gradient_scale[part]));
    return d;
  }

  // From layer L's sums to the gradient by them, by way of all later layers.
  template <int L> NGPNET_FN Operands<Layer<L>::out> through_activation(const Floats<Layer<L>::out>& z) {
    constexpr int N = Layer<L>::out;
    constexpr Activation activation = Layer<L>::activation;
    constexpr float k = Layer<L>::activation_parameter;
    const Operands<N> output = activated<T, activation>(z, k);
    Operands<N> d;
    if constexpr (is_piecewise_linear(activation)) {
      const Floats<N> p = sweep<L + 1>(output);
      for (int part = 0; part < parts; ++part) d[part] = operand_times_slope<activation>(p[part], output[0]);
    } else {
      // The slope waits as an operand, in half the registers.
      Floats<N> slope;
      assign(slope, [&](int j, int h, int e) { return activation_slope<activation>(element(z, j, h, e), k); });
      for (int part = 0; part < parts; ++part) d[part] = to_operand<T>(slope[part]);
      Floats<N> p = sweep<L + 1>(output);
      for (int part = 0; part < parts; ++part) slope[part] = to_sums(d[part]);
      if constexpr (parts == 2) slope[1] = scaled(slope[1], gradient_scale[0] + tangent_scale - gradient_scale[1]);
      assign(p, [&](int j, int h, int e) { return element(slope, j, h, e) * element(p, j, h, e); });
      for (int part = 0; part < parts; ++part) d[part] = to_operand<T>(p[part]);
    }
    return d;
  }

  // d^T a, or with two parts d^T a' + d'^T a, which is one product with the parts stacked in opposite orders.
  template <class This> NGPNET_FN void add_gradients(const Operands<This::out>& d, const Operands<This::in>& a) const {
    const Matrix<T, 16> left = {matrices};
    const Matrix<T, This::in> right = {matrices + parts * warp_rows * 16 * sizeof(T)};
    const RowScale own = gradient_scale[parts - 1];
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
        const RowScale product = part == parts - 1 ? own : gradient_scale[0] + tangent_scale;
        left.from_row(part * warp_rows).template store<false>(scaled(piece, product - both_rows(exponent)));
      }
      sync_warp();
      Sums<This::in> sums = {};
      Engine::template outer<parts * warp_rows>(sums, left, 0, right);
      for_each_element<This::in>([&](int j, int h, int e) {
        const int row = m + lane_index() / 4 + 8 * h, column = column_of_lane(j, e);
        if (row >= This::n_out || column >= This::n_in) return;
        add_gradient(dparams + This::weight_offset + row * This::n_in + column, factor * sums.at[j][h][e]);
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
