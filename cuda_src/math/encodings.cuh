// The encodings without a table. Only values are written out: derivatives come from duals.
//
// An encoding is a row of independent *items*. Spherical harmonics are one item of three inputs;
// every other kind has one item per input. `emit(k, value)` receives the item's output k.
#pragma once

#include "math/dual.cuh"

namespace ngpnet {

enum class FormulaKind { Identity, Frequency, TriangleWave, OneBlob, SphericalHarmonics };

struct Formula {
  FormulaKind kind;
  int first_input, n_inputs;
  int column, width;
  int count;  // frequencies, bins or degree
  float scale, offset;
};

NGPNET_CONSTEXPR int inputs_per_item(FormulaKind kind) { return kind == FormulaKind::SphericalHarmonics ? 3 : 1; }

// A sparse kind emits only the outputs that can differ from zero, each of them once.
NGPNET_CONSTEXPR bool is_sparse(FormulaKind kind) { return kind == FormulaKind::OneBlob; }

template <class S, class Emit> NGPNET_FN void frequency(int n_frequencies, S x, Emit emit) {
  for (int k = 0; k < n_frequencies; ++k, x = 2.f * x) {
    emit(2 * k, sin_pi(x));
    emit(2 * k + 1, cos_pi(x));
  }
}

template <class S, class Emit> NGPNET_FN void triangle_wave(int n_frequencies, S x, Emit emit) {
  x = .5f * x;
  for (int k = 0; k < n_frequencies; ++k, x = 2.f * x) {
    // Whole periods are removed before the phase is added, which would round them in.
    const S phase = x - floorf(primal(x)) + .25f * (k % 4);
    const S centred = phase - floorf(primal(phase)) - .5f;
    emit(k, 4.f * (primal(centred) < 0.f ? -centred : centred) - 1.f);
  }
}

// The integral of the quartic kernel up to u, for u in [-1, 1].
template <class S> NGPNET_FN S blob_integral(S u) {
  const S u2 = u * u;
  return .5f + u * (15.f / 16 + u2 * (-10.f / 16 + u2 * (3.f / 16)));
}

// A blob reaches one bin to each side of x, so it covers three bins. It is repeated one period to
// the left and to the right, and no further.
template <class S, class Emit> NGPNET_FN void one_blob(int n_bins, S x, Emit emit) {
  const S position = x * float(n_bins);
  const float corner = floorf(primal(position));
  const S fraction = position - corner;
  const S below = blob_integral(-fraction), above = blob_integral(1.f - fraction);
  S share[3] = {below, above - below, 1.f - above};
  const int first = truncate_to_int(fminf(fmaxf(corner, -n_bins - 2.f), 2.f * n_bins + 1.f)) - 1;
  NGPNET_UNROLL
  for (int i = 0; i < 3; ++i) {
    if (first + i < -n_bins || first + i >= 2 * n_bins) share[i] = 0.f * share[i];
  }
  // With one or two bins the blob wraps onto itself.
  if (n_bins == 1) share[0] = share[0] + share[1];
  if (n_bins <= 2) share[0] = share[0] + share[2];
  NGPNET_UNROLL
  for (int i = 0; i < 3; ++i) {
    if (i < n_bins) emit((first + i) & (n_bins - 1), share[i]);
  }
}

// Output l^2 + l + m is Q_l^|m|(z) times the real (m >= 0) or imaginary part of (x + iy)^|m|, where
// Q is the normalised |m|-th derivative of the Legendre polynomial, by its three-term recurrence.
template <class S, class Emit> NGPNET_FN void spherical_harmonics(int degree, const S* input, Emit emit) {
  const S x = 2.f * input[0] - 1.f, y = 2.f * input[1] - 1.f, z = 2.f * input[2] - 1.f;
  S real = 1.f, imaginary = 0.f;
  float diagonal = 0.28209479177387814f;  // Q_m^m, from 1 / sqrt(4 pi)
  NGPNET_UNROLL
  for (int m = 0; m < degree; ++m) {
    S previous = 0.f, q = diagonal;
    NGPNET_UNROLL
    for (int l = m; l < degree; ++l) {
      emit(l * l + l + m, q * real);
      if (m > 0) emit(l * l + l - m, q * imaginary);
      const float rise = sqrtf(float((2 * l + 1) * (2 * l + 3)) / float((l + 1) * (l + 1) - m * m));
      const float fall = l == m ? 0.f : sqrtf(float(l * l - m * m) / float(4 * l * l - 1));
      const S next = rise * (z * q - fall * previous);
      previous = q;
      q = next;
    }
    diagonal *= -sqrtf(float(2 * m + 3) / float(m == 0 ? 1 : 2 * m + 2));
    const S turned = real * x - imaginary * y;
    imaginary = real * y + imaginary * x;
    real = turned;
  }
}

template <FormulaKind Kind, class S, class Emit>
NGPNET_FN void encode_item(const Formula& formula, const S* x, Emit emit) {
  if constexpr (Kind == FormulaKind::Identity) emit(0, multiply_add(formula.scale, x[0], formula.offset));
  if constexpr (Kind == FormulaKind::Frequency) frequency(formula.count, x[0], emit);
  if constexpr (Kind == FormulaKind::TriangleWave) triangle_wave(formula.count, x[0], emit);
  if constexpr (Kind == FormulaKind::OneBlob) one_blob(formula.count, x[0], emit);
  if constexpr (Kind == FormulaKind::SphericalHarmonics) spherical_harmonics(formula.count, x, emit);
}

// The derivative of the sum of gradient(k) * output k by the item's input `axis`.
template <FormulaKind Kind, class S, class Gradient>
NGPNET_FN S item_input_gradient(const Formula& formula, const S* x, int axis, Gradient gradient) {
  Dual<S> duals[inputs_per_item(Kind)];
  NGPNET_UNROLL
  for (int d = 0; d < inputs_per_item(Kind); ++d) duals[d] = {x[d], S(d == axis ? 1.f : 0.f)};
  S sum = 0.f;
  encode_item<Kind>(formula, duals, [&](int k, Dual<S> output) { sum = sum + output.tangent * gradient(k); });
  return sum;
}

}  // namespace ngpnet
