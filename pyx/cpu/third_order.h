// The passes on curved numbers. All use the kind with two tangents, so that the loops are compiled only once more.
#pragma once

#include "passes.h"

namespace ngpnet::cpu {

inline bool triple_backward(const Description& field, const uint64_t* bindings) noexcept {
  Call call = read_backward(bindings);
  call.u = address<const void>(bindings[BIND_U]);
  call.v = address<const void>(bindings[BIND_V]);
  call.y = address<void>(bindings[BIND_DDY]);
  return run<Curved<2>>(field, call);
}

// The outputs, their derivatives along axis i, and those of these along axis j. Each is [n, n_output_dims].
inline bool differentiate_twice(const Description& field, Call call, int i, int j, float* values, float* slopes,
                                float* bends) {
  call.axes[0] = i, call.axes[1] = j;
  call.y_values = values, call.y_slopes = slopes, call.y = bends;
  return run<Curved<2>>(field, call);
}

inline bool hessian(const Description& field, const uint64_t* bindings) noexcept try {
  const Call call = read_inputs(bindings);
  const i64 n_inputs = field.n_input_dims, count = call.n * field.n_output_dims;
  float *const y = address<float>(bindings[BIND_Y]), *const first = address<float>(bindings[BIND_DX]);
  float* const second = address<float>(bindings[BIND_HESSIAN]);
  const auto slopes = uninitialised<float>(count), bends = uninitialised<float>(count);
  for (int i = 0; i < n_inputs; ++i) {
    for (int j = i; j < n_inputs; ++j) {
      if (!differentiate_twice(field, call, i, j, y, slopes.get(), bends.get())) return false;
      for (i64 e = 0; e < count; ++e) {
        first[e * n_inputs + i] = slopes[e];
        second[(e * n_inputs + i) * n_inputs + j] = second[(e * n_inputs + j) * n_inputs + i] = bends[e];
      }
    }
  }
  return true;
} catch (const std::exception&) {
  return false;
}

// Two sweeps along each axis, one on either side of the objective; kernels/curvature.cuh has the formula.
inline bool laplacian_gradient(const Description& field, const uint64_t* bindings, Loss loss,
                               Interruption::Poll poll) noexcept try {
  const int n_inputs = field.n_input_dims, n_outputs = field.n_output_dims;
  const Objective objective = read_objective(bindings);
  Interruption interruption(poll);
  Call call = read_inputs(bindings);
  call.interruption = &interruption;
  const i64 count = call.n * n_outputs;
  const auto y = uninitialised<float>(count), dy = uninitialised<float>(count);
  // [axis][count]. They give way to the objective's derivatives by g, and by the Laplacian.
  const auto g = uninitialised<float>(n_inputs * count), bends = uninitialised<float>(n_inputs * count);
  for (int d = 0; d < n_inputs; ++d) {
    if (!differentiate_twice(field, call, d, d, y.get(), &g[d * count], &bends[d * count])) return false;
  }

  double terms[n_loss_terms + 1] = {};
  for (i64 row = 0; row < call.n; ++row) {
    if (row % tile_rows == 0 && interruption.should_stop(0)) return false;
    for (int output = 0; output < n_outputs; ++output) {
      const i64 e = row * n_outputs + output;
      const auto gradient = [&](int d) { return g[d * count + e]; };
      const auto emit = [&](int d, float value) { g[d * count + e] = value; };
      const auto share =
          objective.evaluate(loss, n_inputs, n_outputs, row, output, &y[row * n_outputs], gradient, emit);
      float laplacian = 0.f;
      for (int d = 0; d < n_inputs; ++d) laplacian += bends[d * count + e];
      const LossTerm term = objective.laplacian_term(n_outputs, row, output, laplacian);
      for (int k = 0; k < n_loss_terms; ++k) terms[k] += share.terms[k];
      terms[n_loss_terms] += term.value;
      dy[e] = share.dy, bends[e] = term.gradient;
    }
  }

  call.dparams = address<float>(bindings[BIND_DPARAMS]);
  for (int d = 0; d < n_inputs; ++d) {
    call.axes[0] = call.axes[1] = d;
    call.dy = bends.get(), call.dy_slope = &g[d * count], call.dy_tangent = d == 0 ? dy.get() : nullptr;
    call.accumulate = d > 0;
    if (!run<Curved<2>>(field, call)) return false;
  }
  std::copy_n(terms, n_loss_terms + 1, address<float>(bindings[BIND_LOSS]));
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace ngpnet::cpu
