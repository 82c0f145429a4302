// The weighted objective of a field trained on its values, and on their gradient g and Laplacian L by the input:
//
//   value weight * loss(y, target)  +  gradient weight * |g - target gradient|^2  +  eikonal weight * (|g| - 1)^2
//     +  Laplacian weight * (L - target Laplacian)^2
//
// Each term is a mean over the rows and the outputs. A weight of 0 ignores its target, whatever that holds.
#pragma once

#include "math/losses.cuh"

namespace ngpnet {

struct RowWeights {
  const float* rows;  // [n], or null if all rows have the same weight
  u32 bits;           // of that weight

  NGPNET_FN float at(i64 row) const { return rows ? rows[row] : float_from_bits(bits); }
};

NGPNET_FN float weighted(float weight, float x) { return weight == 0.f ? 0.f : weight * x; }
NGPNET_FN LossTerm weighted(float weight, LossTerm term) {
  return {weighted(weight, term.value), weighted(weight, term.gradient)};
}

constexpr int n_loss_terms = 3;  // without the Laplacian's, which follows them

struct ObjectiveShare {
  float terms[n_loss_terms];
  float dy;  // the objective's derivative by y
};

struct Objective {
  const float *target, *pdf;     // [n, n_outputs], or null
  const float* target_gradient;  // [n, n_outputs, n_inputs], or null
  RowWeights value_weights, gradient_weights, eikonal_weights;
  i64 batch_rows;
  const float* target_laplacian;  // [n, n_outputs], or null
  RowWeights laplacian_weights;

  // Of element i of the outputs, before its weight.
  NGPNET_FN LossTerm value_loss(Loss loss, i64 i, float y, float luminance) const {
    return loss_term(loss, y, target ? target[i] : 0.f, pdf ? pdf[i] : 1.f, luminance);
  }

  // What one output of one row adds. `y` has the row's outputs, `gradient(d)` gives g, and `emit(d, value)` receives
  // the objective's derivative by g.
  template <class Gradient, class Emit>
  NGPNET_FN ObjectiveShare evaluate(Loss loss, int n_inputs, int n_outputs, i64 row, int output, const float* y,
                                    const Gradient& gradient, const Emit& emit) const {
    const float mean = 1.f / (float(batch_rows) * n_outputs);
    const float gradient_weight = mean * gradient_weights.at(row), eikonal_weight = mean * eikonal_weights.at(row);
    const i64 i = row * n_outputs + output;
    const auto error = [&](int d) { return target_gradient ? gradient(d) - target_gradient[i * n_inputs + d] : 0.f; };

    float luminance = 0.f;
    for (int c = 0; loss == Loss::RelativeL2Luminance && luminance_weight(c, n_outputs) > 0.f; ++c) {
      luminance += luminance_weight(c, n_outputs) * y[c];
    }
    const LossTerm value = weighted(mean * value_weights.at(row), value_loss(loss, i, y[output], luminance));

    float squared_error = 0.f, squared_norm = 0.f;
    for (int d = 0; d < n_inputs; ++d) {
      squared_error += error(d) * error(d);
      squared_norm += gradient(d) * gradient(d);
    }
    const float norm = sqrtf(squared_norm), excess = norm - 1.f;
    const float stretch = norm < 0x1p-60f ? 0.f : excess / norm;  // a gradient of zero has no direction to grow in
    for (int d = 0; d < n_inputs; ++d) {
      emit(d, 2.f * (weighted(gradient_weight, error(d)) + weighted(eikonal_weight, stretch * gradient(d))));
    }
    return {{value.value, weighted(gradient_weight, squared_error), weighted(eikonal_weight, excess * excess)},
            value.gradient};
  }

  // What `evaluate` leaves out.
  NGPNET_FN LossTerm laplacian_term(int n_outputs, i64 row, int output, float laplacian) const {
    const float error = target_laplacian ? laplacian - target_laplacian[row * n_outputs + output] : 0.f;
    return weighted(laplacian_weights.at(row) / (float(batch_rows) * n_outputs), LossTerm{error * error, 2.f * error});
  }
};

}  // namespace ngpnet
