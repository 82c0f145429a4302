// The activations. `k` is Softplus's and Squareplus's sharpness, and Sine's frequency.
#pragma once

#include "math/curved.cuh"

namespace ngpnet {

enum class Activation { None, ReLU, LeakyReLU, SiLU, Exponential, Sine, Sigmoid, Tanh, Squareplus, Softplus, TruncExp };

// These keep the sign of their input and have a slope that depends on that sign alone.
NGPNET_CONSTEXPR bool is_piecewise_linear(Activation a) {
  return a == Activation::None || a == Activation::ReLU || a == Activation::LeakyReLU;
}

// Only exp(-|z|) is formed, so neither this nor its derivatives can overflow.
template <class S> NGPNET_FN S sigmoid(S z) {
  const bool negative = primal(z) < 0.f;
  const S e = exponential(negative ? z : -z);
  return (negative ? e : S(1.f)) * reciprocal(1.f + e);
}

// TruncExp's value is exp z, but each of its derivatives is that of a bounded z.
template <bool IsDerivative> NGPNET_FN float truncated_exponential(float z) {
  return exponential(IsDerivative ? least(greatest(z, -15.f), 15.f) : z);
}

template <bool IsDerivative, class S> NGPNET_FN Dual<S> truncated_exponential(Dual<S> z) {
  return {truncated_exponential<IsDerivative>(z.value), truncated_exponential<true>(z.value) * z.tangent};
}

template <bool IsDerivative, int K> NGPNET_FN Curved<K> truncated_exponential(Curved<K> z) {
  return chain(z, truncated_exponential<IsDerivative>(variable_at(z)));
}

template <Activation A, class S> NGPNET_FN S activate(S z, float k) {
  if constexpr (A == Activation::None) {
    return z;
  } else if constexpr (A == Activation::ReLU) {
    return primal(z) <= 0.f ? S(0.f) : z;  // NaN passes through
  } else if constexpr (A == Activation::LeakyReLU) {
    return primal(z) <= 0.f ? .01f * z : z;
  } else if constexpr (A == Activation::SiLU) {
    return z * sigmoid(z);
  } else if constexpr (A == Activation::Exponential) {
    return exponential(z);
  } else if constexpr (A == Activation::TruncExp) {
    return truncated_exponential<false>(z);
  } else if constexpr (A == Activation::Sine) {
    return sin_pi(z * (k / pi));
  } else if constexpr (A == Activation::Sigmoid) {
    return sigmoid(z);
  } else if constexpr (A == Activation::Tanh) {
    return hyperbolic_tangent(z);
  } else if constexpr (A == Activation::Squareplus) {
    // (X + root) / 2k, which for X < 0 is written without the cancellation.
    const S x = k * z, root = square_root(x * x + 4.f);
    return (primal(z) < 0.f ? 4.f * reciprocal(root - x) : x + root) * (.5f / k);
  } else {
    const S x = k * z;
    const bool negative = primal(x) < 0.f;
    const S tail = log_one_plus(exponential(negative ? x : -x)) * (1.f / k);
    return negative ? tail : z + tail;
  }
}

// The last case serves any activation. The others spare the usual two its products with the zeros in S(1).
template <Activation A, class S> NGPNET_FN S activation_slope(S z, float k) {
  if constexpr (A == Activation::Softplus) return sigmoid(k * z);
  else if constexpr (A == Activation::Tanh) return 1.f - hyperbolic_tangent(z) * hyperbolic_tangent(z);
  else return activate<A>(Dual<S>(z, S(1.f)), k).tangent;
}

// One use of the chain rule costs less than one for each step of a formula.
template <Activation A, int K> NGPNET_FN Curved<K> activate(Curved<K> z, float k) {
  if constexpr (A == Activation::None) return z;
  else return chain(z, activate<A>(primal(z), k), activation_slope<A>(variable_at(z), k).value);
}

template <Activation A, int K> NGPNET_FN Curved<K> activation_slope(Curved<K> z, float k) {
  return chain(z, activation_slope<A>(variable_at(z), k));
}

// Whether the slope follows from the output `a` without a loss of digits, so that the input need not be kept.
NGPNET_CONSTEXPR bool output_tells_slope(Activation a) { return a == Activation::Softplus; }

// Where `a` has only 16 bits, a `Rough` slope and its first derivative will do: they are right to 5e-5.
template <Activation A, bool Rough, class S> NGPNET_FN S slope_from_output(S a, float k) {
  static_assert(A == Activation::Softplus);
  if constexpr (!Rough) return one_minus_decay(k * a);
  const S series = a * (k - .5f * k * k * a), difference = 1.f - exponential(-k * a);
  return primal(a) < 1.f / (128 * k) ? series : difference;
}

}  // namespace ngpnet
