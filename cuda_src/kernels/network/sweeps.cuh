// A warp's 16 rows through a run of resident layers, and back. In the letters of resident_layers.cuh, with f the
// activation, a layer's output is f(z), and the gradient by its sums is d = f'(z) p, where p comes from the next layer.
//
// `Owner` derives from this, has the `layers`, says whether it `keeps_in_shared` memory or in registers what the way
// back needs, and has:
//
//   put_hidden<L>(z), put_result   take the sums of a sweep that only goes forward
//   output_gradient(a)             gives the last layer's d from its input, through `choose_scale`
//   keep<What, L>(part, x)         puts a layer's input or slope away
//   recall<What, L>(part, x)       and brings it back, or just returns the x that has waited in registers
//   through_layer<L>(d, a, next)   adds to the weight gradient, and calls next(p)
#pragma once

#include "kernels/network/boundary.cuh"
#include "kernels/network/resident_layers.cuh"

namespace ngpnet {

enum class Kept { Input, Slope };

template <class Config, class Owner> struct Sweeps {
  using T = typename Config::Engine::Type;
  template <int L> using Layer = typename Config::Layers::template At<L>;
  static constexpr int parts = Config::parts, last = Config::Layers::size - 1;
  template <int N> using Operands = Jet<Operand<T, N>, parts>;
  template <int N> using Floats = Jet<Sums<N>, parts>;

  RowScale tangent_scale = {};
  JetScale<parts> gradient_scale = {};

  template <int L = 0> NGPNET_FN void forward(const Operands<Layer<L>::in>& a) {
    if constexpr (L == last) {
      owner().put_result(last_layer(a));
    } else {
      const Floats<Layer<L>::out> z = owner().layers.template forward<L>(a, tangent_scale);
      owner().template put_hidden<L>(z);
      forward<L + 1>(activated<T, Layer<L>::activation>(z, Layer<L>::activation_parameter));
    }
  }

  // Goes forward from layer L to the end and back again. Returns layer L's d, for `through_layer`.
  template <int L> NGPNET_FN Operands<Layer<L>::out> sweep(const Operands<Layer<L>::in>& a) {
    constexpr int N = Layer<L>::out;
    constexpr Activation activation = Layer<L>::activation;
    constexpr float k = Layer<L>::activation_parameter;
    for (int part = 0; part < parts; ++part) owner().template keep<Kept::Input, L>(part, a[part]);
    if constexpr (L == last) {
      return owner().output_gradient(a);
    } else {
      const Floats<N> z = owner().layers.template forward<L>(a, tangent_scale);
      Operands<N> output, slope;  // as an operand, the slope waits in half the space
      // A slope that goes to shared memory goes first, and frees its registers for the output.
      if constexpr (!Owner::keeps_in_shared) output = activated<T, activation>(z, k);
      if constexpr (!is_piecewise_linear(activation)) {
        Floats<N> exact;
        assign(exact, [&](int j, int h, int e) { return activation_slope<activation>(element(z, j, h, e), k); });
        for (int part = 0; part < parts; ++part) {
          slope[part] = to_operand<T>(exact[part]);
          owner().template keep<Kept::Slope, L>(part, slope[part]);
        }
      }
      if constexpr (Owner::keeps_in_shared) output = activated<T, activation>(z, k);
      Operands<N> d;
      owner().template through_layer<L + 1>(sweep<L + 1>(output), output,
                                            [&](const Floats<N>& p) { d = times_slope<L>(p, output, slope); });
      return d;
    }
  }

  // The true values of its sums. Until then, tangents are under `tangent_scale`.
  NGPNET_FN Floats<Layer<last>::out> last_layer(const Operands<Layer<last>::in>& a) {
    Floats<Layer<last>::out> z = owner().layers.template forward<last>(a, tangent_scale);
    if constexpr (parts == 2) z[1] = scaled(z[1], tangent_scale);
    return z;
  }

  // Chooses a part's scale for the way back. d' must have room for its own values, and for the products of d and the
  // forward tangents.
  NGPNET_FN RowScale choose_scale(int part, RowScale fit) {
    return gradient_scale[part] = part == 0 ? fit : covering(fit, gradient_scale[0] + tangent_scale);
  }

  // A weight gradient is d^T a, or d^T a' + d'^T a: each part of d meets the other part of the input, under this scale.
  NGPNET_FN RowScale product_scale(int part) const {
    return part == parts - 1 ? gradient_scale[part] : gradient_scale[0] + tangent_scale;
  }

  template <int L> NGPNET_FN void start_reverse(Floats<Layer<L>::in>& p, const Operands<Layer<L>::out>& d) {
    owner().layers.template start_reverse<L>(p, d, gradient_scale[0] - gradient_scale[parts - 1]);
  }

 private:
  NGPNET_FN Owner& owner() { return static_cast<Owner&>(*this); }

  template <int L, int N>
  NGPNET_FN Operands<N> times_slope(Floats<N> p, const Operands<N>& output, const Operands<N>& kept_slope) {
    constexpr Activation activation = Layer<L>::activation;
    Operands<N> d;
    if constexpr (activation == Activation::None) {
      for (int part = 0; part < parts; ++part) d[part] = to_operand<T>(p[part]);
    } else if constexpr (is_piecewise_linear(activation)) {
      const Operand<T, N> values = owner().template recall<Kept::Input, L + 1>(0, output[0]);
      for (int part = 0; part < parts; ++part) d[part] = operand_times_slope<activation>(p[part], values);
    } else {
      Floats<N> slope;
      for (int part = 0; part < parts; ++part)
        slope[part] = to_sums(owner().template recall<Kept::Slope, L>(part, kept_slope[part]));
      if constexpr (parts == 2) slope[1] = scaled(slope[1], gradient_scale[0] + tangent_scale - gradient_scale[1]);
      assign(p, [&](int j, int h, int e) { return element(slope, j, h, e) * element(p, j, h, e); });
      for (int part = 0; part < parts; ++part) d[part] = to_operand<T>(p[part]);
    }
    return d;
  }
};

}  // namespace ngpnet
