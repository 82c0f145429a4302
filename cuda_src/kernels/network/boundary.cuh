// What passes between two kernels of a network: the activations of a hidden layer, or the encoded
// input (whose activation is None). Values go forward through `put`, and gradients back through `pull`.
#pragma once

#include "math/activations.cuh"
#include "tile/column_groups.cuh"

namespace ngpnet {

// Which power of two each part of a jet is stored under.
template <int Parts> using JetScale = Jet<RowScale, Parts>;

template <int N, int Parts> NGPNET_FN Jet<Sums<N>, Parts> true_values(Jet<Sums<N>, Parts> x, JetScale<Parts> scale) {
  NGPNET_UNROLL
  for (int part = 0; part < Parts; ++part) x[part] = scaled(x[part], scale[part]);
  return x;
}

// What any other scale covers. Values have none.
template <class T, int Parts> NGPNET_FN JetScale<Parts> least_scale() {
  JetScale<Parts> scale = {};
  for_each_index<Parts, 1>([&](auto part) { scale[part.value] = both_rows(is_half<T> ? lowest_exponent : 0); });
  return scale;
}

template <int Parts> NGPNET_FN JetScale<Parts> covering(JetScale<Parts> a, JetScale<Parts> b) {
  for_each_index<Parts>([&](auto part) { a[part.value] = covering(a[part.value], b[part.value]); });
  return a;
}

// Scales for the activation of curved numbers and for its slope, told from their true values beforehand. Each
// derivative gains a factor of about k, and a bend also gains the products of the tangents.
template <class T, Activation A, int N, int Parts>
NGPNET_FN JetScale<Parts> activated_scale(const Jet<Sums<N>, Parts>& z, float k) {
  JetScale<Parts> scale = {};
  NGPNET_UNROLL
  for (int part = 1; part < Parts; ++part) scale[part] = fitting_scale<T>(z[part], both_rows(exponent_above(k) - 1));
  NGPNET_UNROLL
  for (int part = 1; part < Parts - 1 && !is_piecewise_linear(A); ++part)
    scale[Parts - 1] = covering(scale[Parts - 1], scale[part] + scale[partner_part(part, Parts)]);
  return scale;
}

// An activation is linear in its tangent, so the tangent's scale passes through it.
template <class T, Activation A, int N, int Parts>
NGPNET_FN Jet<Operand<T, N>, Parts> activated(Jet<Sums<N>, Parts> z, float k) {
  Jet<Operand<T, N>, Parts> a;
  if constexpr (A == Activation::ReLU && Parts == 1 && !is_float<T>) {
    for_each_pair<N>([&](int j, int h) { a[0].at[j][h] = pack_pair<T, true>(z[0].at[j][h][0], z[0].at[j][h][1]); });
  } else {
    assign(z, [&](int j, int h, int e) { return activate<A>(element(z, j, h, e), k); });
    NGPNET_UNROLL
    for (int part = 0; part < Parts; ++part) a[part] = to_operand<T>(z[part]);
  }
  return a;
}

// The slope of a piecewise linear activation follows from its output.
template <Activation A, class T, int N>
NGPNET_FN Operand<T, N> operand_times_slope(Sums<N> p, const Operand<T, N>& output) {
  if constexpr (A == Activation::ReLU && is_half<T>) {
    Operand<T, N> d = to_operand<T>(p);
    for_each_pair<N>(
        [&](int j, int h) { d.at[j][h] = multiply_halves(d.at[j][h], halves_are_positive(output.at[j][h])); });
    return d;
  } else {
    for_each_element<N>(
        [&](int j, int h, int e) { p.at[j][h][e] *= activation_slope<A>(from_pair<T>(output.at[j][h])[e], 1.f); });
    return to_operand<T>(p);
  }
}

// Or from the signs of its input. T has 16 bits.
template <Activation A, class T, int N> NGPNET_FN Operand<T, N> operand_times_slope(Sums<N> p, const Signs<N>& signs) {
  if constexpr (A == Activation::ReLU) return signs.masked(to_operand<T>(p));
  const Sums<N> input = signs.values();
  for_each_element<N>([&](int j, int h, int e) { p.at[j][h][e] *= activation_slope<A>(input.at[j][h][e], 1.f); });
  return to_operand<T>(p);
}

template <class Config> struct Boundary {
  using T = typename Config::Type;
  using Tangent = typename Config::TangentType;
  static constexpr int parts = Config::parts;
  static constexpr Activation activation = Config::activation;
  static constexpr bool is_head = false, is_hidden = Config::is_hidden, needs_values = true;
  // A segment on curved numbers applies the slope of its own layers. Otherwise it is `pull` that does.
  static constexpr bool applies_slope = Config::applies_slope && activation != Activation::None;
  // What it finds the slope from: the activation's outputs, all of its inputs, or just their signs.
  static constexpr bool reads_outputs = output_tells_slope(activation);
  static constexpr bool keeps_inputs = applies_slope && !is_piecewise_linear(activation) && !reads_outputs;
  static constexpr bool keeps_signs = applies_slope && is_piecewise_linear(activation);

  // With an `input_width`, these two are the caller's x and ddx.
  template <int Padding> using Input = PaddedInput<typename Config::Input, Config::input_width, Padding>;
  Choose<Config::input_width == 0, AnyArray<is_hidden, T, Config::width>, Input<1>> values;
  using Tangents = Choose<Config::input_width == 0, ScaledArray<Tangent, Config::width, is_hidden>,
                          ScaledArray<float, Config::width, false, Input<0>>>;
  LaterParts<Tangents, parts> tangents;
  AnyArray<is_hidden, float, Config::width> inputs[least(parts, 2)];
  LaterParts<ScaledArray<T, Config::width, is_hidden>, parts> input_tangents;  // of curved numbers, not `inputs[1]`
  SignBits<Config::width> signs;
  // By the activation's input, if it `applies_slope`. Those of the encoding are float, for the grid's sums.
  ScaledArray<typename Config::GradientType, Config::gradient_width, is_hidden> gradients[parts];
  // Where the encoding is an Identity, its gradient times `Config::dx_scale` is the caller's dx, and goes only there.
  RowMajor<typename Config::Input, Config::dx_width> dx;

  // `z` holds true values: the input of the activation. Its first part is not read if the boundary `has_values`
  // already.
  template <int N> NGPNET_FN void put(Rows rows, int first_column, Jet<Sums<N>, parts> z) const {
    Jet<Sums<N>, 1> kept = {z[0]};
    if constexpr (Config::has_values) kept[0] = load_kept<N>(rows, first_column, 0);
    keep(rows, first_column, z);
    const Operand<T, N> a = activated<T, activation>(kept, Config::activation_parameter)[0];
    if constexpr (reads_outputs && !Config::has_values) kept[0] = to_sums(a);
    // The slope shares most of the activation's work, which would spill if a store lay between the two.
    if constexpr (parts == 2)
      for_each_element<N>([&](int j, int h, int e) { z[1].at[j][h][e] *= slope(kept[0].at[j][h][e]); });
    store_values(rows, first_column, a);
    if constexpr (parts > 2) {
      assign(z, [&](int j, int h, int e) {
        return activate<activation>(element(z, j, h, e), Config::activation_parameter);
      });
    }
    if constexpr (parts > 1) store_later_parts(tangents, rows, first_column, z);
  }

  template <int N> NGPNET_FN void store_values(Rows rows, int first_column, const Operand<T, N>& a) const {
    if constexpr (Config::holds_values && !Config::has_values) values.store(rows, first_column, a);
  }

  // Stores what tells the slope, unless that is the activation's output.
  template <int N> NGPNET_FN void keep(Rows rows, int first_column, const Jet<Sums<N>, parts>& z) const {
    if constexpr (keeps_signs && !Config::has_values) signs.store(rows, first_column, z[0]);
    if constexpr (keeps_inputs && !Config::has_values) inputs[0].store(rows, first_column, to_operand<float>(z[0]));
    if constexpr (keeps_inputs && parts == 2) inputs[1].store(rows, first_column, to_operand<float>(z[1]));
    if constexpr (keeps_inputs && parts > 2) store_later_parts(input_tangents, rows, first_column, z);
  }

  // Separate from `pull`, so that the loads can be issued long before it.
  template <int N> NGPNET_FN Signs<N> fetch_signs(Rows rows, int first_column) const {
    return keeps_signs ? signs.template load<N>(rows, first_column) : Signs<N>{};
  }

  // Makes the gradient by the activation's output that by its input.
  template <int N>
  NGPNET_FN void apply_slope(Rows rows, int first_column, Jet<Sums<N>, parts>& p, JetScale<parts>& scale,
                             Signs<N> fetched) const {
    if constexpr (applies_slope) {
      constexpr int kept_parts = keeps_signs ? 1 : parts;
      Jet<Sums<N>, kept_parts> kept;
      NGPNET_UNROLL
      for (int part = 0; part < kept_parts; ++part)
        kept[part] = keeps_signs ? fetched.values() : load_kept<N>(rows, first_column, part);
      if constexpr (kept_parts > 1) p = true_values(p, scale), scale = {};
      assign(p, [&](int j, int h, int e) { return slope(element(kept, j, h, e)) * element(p, j, h, e); });
    }
  }

  // `p` is the gradient by the activation's output, or where this `Config::adds`, a further term of it.
  template <int N>
  NGPNET_FN void pull(Rows rows, int first_column, Jet<Sums<N>, parts> p, JetScale<parts> scale,
                      Signs<N> fetched) const {
    apply_slope(rows, first_column, p, scale, fetched);
    if constexpr (Config::dx_width > 0) {
      Sums<N> gradient = scaled(p[parts - 1], scale[parts - 1]);
      for_each_element<N>([&](int j, int h, int e) { gradient.at[j][h][e] *= Config::dx_scale; });
      if constexpr (Config::adds) add(gradient, dx.template load<N>(rows, first_column));
      dx.store(rows, first_column, gradient);
    } else {
      if constexpr (Config::adds) {
        p = true_values(p, scale), scale = {};
        NGPNET_UNROLL
        for (int part = 0; part < parts; ++part)
          add(p[part], gradients[part].template fetch<N>(rows, first_column).true_values());
      }
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) gradients[part].store(rows, first_column, p[part], scale[part]);
    }
  }

  // What tells the slope.
  NGPNET_FN void prefetch_kept(Rows rows) const {
    if constexpr (applies_slope) {
      if constexpr (keeps_signs) signs.prefetch(rows);
      if constexpr (reads_outputs) values.prefetch(rows);
      if constexpr (keeps_inputs) inputs[0].prefetch(rows);
      NGPNET_UNROLL
      for (int part = 1; part < parts; ++part) {
        if constexpr (reads_outputs) tangents[part - 1].array.prefetch(rows);
        if constexpr (keeps_inputs && parts == 2) inputs[1].prefetch(rows);
        if constexpr (keeps_inputs && parts > 2) input_tangents[part - 1].array.prefetch(rows);
      }
    }
  }

  // What a reverse sweep that starts here will read.
  NGPNET_FN void prefetch(Rows rows) const {
    NGPNET_UNROLL
    for (int part = 0; part < parts; ++part) gradients[part].array.prefetch(rows);
  }

  template <int Threads> NGPNET_FN void finish() const {}

 private:
  template <class Arrays, int N>
  static NGPNET_FN void store_later_parts(const Arrays& to, Rows rows, int first_column, const Jet<Sums<N>, parts>& x) {
    NGPNET_UNROLL
    for (int part = 1; part < parts; ++part) to[part - 1].store(rows, first_column, x[part], {});
  }

  // Without the branch, ptxas starts each load only just before its use.
  template <int N> NGPNET_FN Operand<T, N> load_outputs(Rows rows, int first_column) const {
    Operand<T, N> x = {};
    if (rows.any()) x = values.template load<N>(rows, first_column);
    return x;
  }

  // One part of what tells the slope.
  template <int N> NGPNET_FN Sums<N> load_kept(Rows rows, int first_column, int part) const {
    if constexpr (keeps_signs) return signs.template load<N>(rows, first_column).values();
    else if constexpr (!keeps_inputs && !reads_outputs) return {};
    else if (keeps_inputs && (part == 0 || parts == 2))
      return to_sums(inputs[part].template load<N>(rows, first_column));
    else if (keeps_inputs) return input_tangents[part - 1].template fetch<N>(rows, first_column).true_values();
    else if (part == 0) return to_sums(load_outputs<N>(rows, first_column));
    else return tangents[part - 1].template fetch<N>(rows, first_column).true_values();
  }

  template <class S> static NGPNET_FN S slope(S kept) {
    constexpr bool is_rough = !is_float<T> && parts <= 2;
    if constexpr (reads_outputs) return slope_from_output<activation, is_rough>(kept, Config::activation_parameter);
    else return activation_slope<activation>(kept, Config::activation_parameter);
  }
};

}  // namespace ngpnet
