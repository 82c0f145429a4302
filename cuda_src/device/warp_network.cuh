// A warp's 16 rows through an MLP and back, with no help from other warps. Activations wait in
// registers for the reverse sweep, and weight gradients go straight to `dparams` by atomics.
#pragma once

#include "device/warp_encoding.cuh"
#include "kernels/network/sweeps.cuh"

namespace ngpnet {

template <class Config> struct WarpNetwork : Sweeps<Config, WarpNetwork<Config>> {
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

  NGPNET_FN Operands<in> operands_of(const Floats<in>& encoded) {
    Operands<in> a;
    a[0] = to_operand<T>(encoded[0]);
    if constexpr (parts == 2) {
      this->tangent_scale = layers.tangent_scale(fitting_scale<T>(encoded[1]));
      a[1] = to_operand<T>(scaled(encoded[1], -this->tangent_scale));
    }
    return a;
  }

  // Also stores the result. Returns the true values of the gradient by the input.
  NGPNET_FN Floats<in> differentiate(const Operands<in>& a) {
    Floats<in> gradient;
    through_layer<0>(this->template sweep<0>(a), a,
                     [&](const Floats<in>& p) { gradient = true_values(p, this->gradient_scale); });
    return gradient;
  }

  // What `Sweeps` asks for.
  static constexpr bool keeps_in_shared = false;

  template <int L> NGPNET_FN void put_hidden(const Floats<Layer<L>::out>&) const {}
  NGPNET_FN void put_result(const Floats<out>& z) const { finish(z); }
  template <Kept, int, int N> NGPNET_FN void keep(int, const Operand<T, N>&) const {}
  template <Kept, int, int N> NGPNET_FN Operand<T, N> recall(int, const Operand<T, N>& x) const { return x; }

  NGPNET_FN Operands<out> output_gradient(const Operands<Layer<last>::in>& a) {
    Floats<out> gradient = finish(this->last_layer(a));
    const Sums<out> given = dy.template load<out>(rows, 0);
    assign(gradient, [&](int j, int h, int e) {
      const bool is_real = column_of_lane(j, e) < n_outputs && rows.of_lane(h) < rows.n;
      return is_real ? element(gradient, j, h, e) * given.at[j][h][e] : Scalar<parts>(0.f);
    });
    for (int part = 0; part < parts; ++part) this->choose_scale(part, fitting_scale<T>(gradient[part]));
    Operands<out> d;
    for (int part = 0; part < parts; ++part)
      d[part] = to_operand<T>(scaled(gradient[part], -this->gradient_scale[part]));
    return d;
  }

  template <int L, class Next>
  NGPNET_FN void through_layer(const Operands<Layer<L>::out>& d, const Operands<Layer<L>::in>& a, const Next& next) {
    if (dparams) add_gradients<Layer<L>>(d, a);
    Floats<Layer<L>::in> p;
    this->template start_reverse<L>(p, d);
    next(p);
  }

 private:
  // Stores the result, and returns the output activation's slope.
  NGPNET_FN Floats<out> finish(const Floats<out>& z) const {
    constexpr Activation activation = Layer<last>::activation;
    constexpr float k = Layer<last>::activation_parameter;
    Floats<out> y, slope;
    assign(y, [&](int j, int h, int e) { return activate<activation>(element(z, j, h, e), k); });
    assign(slope, [&](int j, int h, int e) { return activation_slope<activation>(element(z, j, h, e), k); });
    result.store(rows, 0, y[parts - 1]);
    return slope;
  }

  // With two parts it is still one product, with the parts stacked in opposite orders.
  template <class This> NGPNET_FN void add_gradients(const Operands<This::out>& d, const Operands<This::in>& a) const {
    const Matrix<T, 16> left = {matrices};
    const Matrix<T, This::in> right = {matrices + parts * warp_rows * 16 * sizeof(T)};
    const RowScale own = this->gradient_scale[parts - 1];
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
        const RowScale product = this->product_scale(part);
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
