// All of a pass on one tile, but for the work that goes level by level: grid features and table gradients.
#pragma once

#include <optional>

#include "encoding.h"
#include "interruption.h"
#include "math/objective.cuh"
#include "network.h"

namespace ngpnet::cpu {

// The buffers of a pass, row-major and null where absent.
struct Call {
  i64 n;
  Parameters parameters;
  const void *x, *ddx;          // [n, n_input_dims] of `input_dtype`
  void* y;                      // [n, n_output_dims] of `output_dtype`; the higher orders put `ddy` here
  const void *dy, *dy_tangent;  // likewise; the second may be null
  void* dx;                     // like `x`
  float* dparams;               // [n_params]
  bool accumulate;
  u64 seed;
  // A loss takes the place of `dy`.
  std::optional<Loss> loss;
  Objective objective;  // of which only the value term counts
  // Or `dy` is 1 for this output and 0 for the others, and `dy_tangent` is [n] floats.
  std::optional<int> output;
  // Or each output takes its turn.
  float* jacobian;  // [n, n_output_dims, n_input_dims]
  Interruption* interruption;
  // Of a sweep on curved numbers. Their tangents are `u` and `v`, or without those two axes.
  const void *u, *v;  // like `x`
  int axes[2];
  float *y_values, *y_slopes;  // [n, n_output_dims]: the first two parts of the result
  const float* dy_slope;       // likewise, the second part of `dy`

  bool should_stop(int worker) const { return interruption && interruption->should_stop(worker); }
  bool wants_input_gradient() const { return dx || jacobian; }
  bool differentiates() const { return wants_input_gradient() || dparams || loss; }
  bool needs_features(const Description& field) const {
    return y || loss || !field.layers.empty() || !field.reductions.empty();
  }
};

// Some rows of the input, with their tangents.
template <class S> void load_inputs(const Description& field, const Call& call, Rows rows, Column<S>* x) {
  if (has_tangents<S> && !call.ddx) clear(x, field.n_input_dims);
  load_rows(call.x, field.input_dtype, field.n_input_dims, rows, values(x));
  if (call.ddx) load_rows(call.ddx, field.input_dtype, field.n_input_dims, rows, highest_orders(x));
  if constexpr (is_same<S, Curved<2>>) {
    for (int k = 0; k < 2; ++k) {
      const FloatView tangents = view_of(x, 1 + k);
      if (call.u) load_rows(k == 0 ? call.u : call.v, field.input_dtype, field.n_input_dims, rows, tangents);
      else std::fill_n(tangents[call.axes[k]], rows.count, 1.f);
    }
  }
}

template <class S> class FieldTile {
 public:
  EncodingTile<S> encoding;

  FieldTile(const Description& field, const Call& call)
      : encoding(field, call.parameters, call.differentiates()),
        field(field),
        call(call),
        network(field, call.parameters, call.differentiates()),
        x(field.n_mapped_inputs()),
        dy(field.layers.empty() ? 0 : field.n_output_dims),
        dx(call.wants_input_gradient() ? field.n_mapped_inputs() : 0) {}

  // The rows' inputs, followed by the results of all maps.
  const Column<S>* map_inputs(Rows rows) {
    load_inputs(field, call, rows, x.data());
    for (const InputMap& map : field.maps) apply_map(map, x.data());
    return x.data();
  }

  // Takes the grids' features from `encoding`, and leaves their gradients there. Writes the rows' `y` and `dx`, adds to
  // `network_sums` unless it is null, and returns the rows' share of the loss.
  double run(Rows rows, float* network_sums) {
    map_inputs(rows);
    if (call.needs_features(field)) encoding.forward(x.data());
    Column<S>* y = network.forward(encoding.columns.data());
    if (call.y) store_rows(highest_orders(y), rows, field.n_output_dims, field.output_dtype, call.y);
    if constexpr (is_same<S, Curved<2>>) {
      if (call.y_values) store_rows(values(y), rows, field.n_output_dims, Dtype::Float32, call.y_values);
      if (call.y_slopes) store_rows(view_of(y, 1), rows, field.n_output_dims, Dtype::Float32, call.y_slopes);
    }
    if (call.jacobian) store_jacobian(rows);
    if (call.jacobian || !call.differentiates()) return 0;

    Column<S>* seed = cleared_seed();
    double loss = 0;
    if (call.loss) {
      loss = evaluate_loss(values(y), rows, values(seed));
    } else if (call.output) {
      load_rows(static_cast<const float*>(call.dy_tangent), 1, rows, highest_orders(seed + *call.output));
      std::fill_n(values(seed)[*call.output], rows.count, 1.f);
    } else {
      load_rows(call.dy, field.output_dtype, field.n_output_dims, rows, values(seed));
      if (call.dy_tangent)
        load_rows(call.dy_tangent, field.output_dtype, field.n_output_dims, rows, highest_orders(seed));
      if constexpr (is_same<S, Curved<2>>) {
        if (call.dy_slope) load_rows(call.dy_slope, field.n_output_dims, rows, view_of(seed, 1));
      }
    }
    backward(rows, network_sums);
    if (call.dx) store_rows(highest_orders(dx.data()), rows, field.n_input_dims, field.input_dtype, call.dx);
    return loss;
  }

 private:
  const Description& field;
  const Call& call;
  NetworkTile<S> network;
  Columns<S> x, dy, dx;

  Column<S>* cleared_seed() {
    Column<S>* seed = field.layers.empty() ? encoding.gradients.data() : dy.data();
    clear(seed, field.n_output_dims);
    return seed;
  }

  void backward(Rows rows, float* network_sums) {
    const bool reaches_encoding = call.wants_input_gradient() || !field.grids.empty();
    network.backward(encoding.columns.data(), dy.data(), rows.count, network_sums,
                     reaches_encoding ? &encoding.gradients : nullptr);
    if (reaches_encoding) encoding.backward_through_reductions();
    if (call.wants_input_gradient()) encoding.input_gradient(x.data(), dx.data());
  }

  void store_jacobian(Rows rows) {
    for (int output = 0; output < field.n_output_dims; ++output) {
      std::fill_n(values(cleared_seed())[output], rows.count, 1.f);
      backward(rows, nullptr);
      for (int row = 0; row < rows.count; ++row) {
        float* to = call.jacobian + ((rows.first + row) * field.n_output_dims + output) * field.n_input_dims;
        for (int d = 0; d < field.n_input_dims; ++d) to[d] = primal(dx[d][row]);
      }
    }
  }

  double evaluate_loss(FloatView y, Rows rows, FloatView gradient) const {
    const int n_outputs = field.n_output_dims;
    const double share = 1. / (double(call.n) * n_outputs);
    double sum = 0;
    for (int row = 0; row < rows.count; ++row) {
      float luminance = 0.f;
      for (int c = 0; c < n_outputs && luminance_weight(c, n_outputs) > 0.f; ++c) {
        luminance += luminance_weight(c, n_outputs) * y[c][row];
      }
      for (int c = 0; c < n_outputs; ++c) {
        const i64 i = (rows.first + row) * n_outputs + c;
        const LossTerm term = weighted(call.objective.value_weights.at(rows.first + row),
                                       call.objective.value_loss(*call.loss, i, y[c][row], luminance));
        sum += term.value;
        gradient[c][row] = term.gradient * float(share);
      }
    }
    return sum * share;
  }
};

}  // namespace ngpnet::cpu
