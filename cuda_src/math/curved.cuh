// Numbers that carry a second derivative: a value, K tangents, and the *bend*
//
//   1/2 sum over k of D_k D_partner(k),
//
// where D_k differentiates along tangent k. Two tangents u and v are each other's partners, so their bend is u^T H v,
// and `triple_backward` is `backward` on these. Three tangents are their own, so along three axes it is half a
// Laplacian.
//
// With these and duals, a scalar has 1, 2, 4 or 5 *parts*. In all four the last part of a product is the sum over p
// of a[p] b[partner_part(p)], which is why the last part of `backward`'s results is the gradient of that of <dy, y>.
#pragma once

#include "math/dual.cuh"

namespace ngpnet {

NGPNET_CONSTEXPR int partner_part(int part, int parts) {
  return parts == 5 && part > 0 && part < 4 ? part : parts - 1 - part;
}

template <int K> struct Curved {
  static_assert(K == 2 || K == 3);
  static constexpr int parts = K + 2, bend = K + 1;
  float part[parts];

  Curved() = default;
  NGPNET_FN Curved(float constant) : part{constant} {}

  template <class Part> static NGPNET_FN Curved of(const Part& part_at) {
    Curved x;
    NGPNET_UNROLL
    for (int p = 0; p < parts; ++p) x.part[p] = part_at(p);
    return x;
  }

  // What the tangents of a and b add to the bend of their product.
  static NGPNET_FN float paired(const Curved& a, const Curved& b) {
    float sum = a.part[1] * b.part[partner_part(1, parts)];
    NGPNET_UNROLL
    for (int p = 2; p <= K; ++p) sum += a.part[p] * b.part[partner_part(p, parts)];
    return sum;
  }

  friend NGPNET_FN Curved operator+(Curved a, Curved b) {
    NGPNET_UNROLL
    for (int p = 0; p < parts; ++p) a.part[p] += b.part[p];
    return a;
  }
  friend NGPNET_FN Curved operator*(Curved a, float b) {
    NGPNET_UNROLL
    for (int p = 0; p < parts; ++p) a.part[p] *= b;
    return a;
  }
  friend NGPNET_FN Curved operator*(Curved a, Curved b) {
    Curved product = a * b.part[0];
    NGPNET_UNROLL
    for (int p = 1; p < parts; ++p) product.part[p] += a.part[0] * b.part[p];
    product.part[bend] += paired(a, b);
    return product;
  }
  friend NGPNET_FN Curved operator+(Curved a, float b) { return a.part[0] += b, a; }
  friend NGPNET_FN Curved operator-(Curved a) { return a * -1.f; }
  friend NGPNET_FN Curved operator-(Curved a, Curved b) { return a + -b; }
  friend NGPNET_FN Curved operator-(Curved a, float b) { return a + -b; }
  friend NGPNET_FN Curved operator-(float a, Curved b) { return -b + a; }
  friend NGPNET_FN Curved operator+(float a, Curved b) { return b + a; }
  friend NGPNET_FN Curved operator*(float a, Curved b) { return b * a; }
};

template <int K> NGPNET_FN float primal(Curved<K> x) { return x.part[0]; }
template <int K> NGPNET_FN float highest_order(Curved<K> x) { return x.part[x.bend]; }

template <int K> NGPNET_FN Curved<K> multiply_add(Curved<K> a, Curved<K> b, Curved<K> c) { return a * b + c; }

template <int K> NGPNET_FN Curved<K> multiply_add(float a, Curved<K> b, float c) {
  Curved<K> result = a * b;
  result.part[0] = multiply_add(a, b.part[0], c);
  return result;
}

// The chain rule for a function f of one number: `chain(x, f(variable_at(x)))`. Duals supply f' and f''.
template <int K> NGPNET_FN Dual<Dual<float>> variable_at(Curved<K> x) { return {{x.part[0], 1.f}, {1.f, 0.f}}; }

template <int K> NGPNET_FN Curved<K> chain(Curved<K> x, float value, Dual<float> slope) {
  Curved<K> result = x * slope.value;
  result.part[0] = value;
  result.part[x.bend] += slope.tangent * (.5f * Curved<K>::paired(x, x));
  return result;
}

template <int K> NGPNET_FN Curved<K> chain(Curved<K> x, Dual<Dual<float>> f) {
  return chain(x, f.value.value, {f.value.tangent, f.tangent.tangent});
}

#define NGPNET_BY_CHAIN_RULE(name) \
  template <int K> NGPNET_FN Curved<K> name(Curved<K> x) { return chain(x, name(variable_at(x))); }
NGPNET_BY_CHAIN_RULE(reciprocal)
NGPNET_BY_CHAIN_RULE(square_root)
NGPNET_BY_CHAIN_RULE(exponential)
NGPNET_BY_CHAIN_RULE(log_one_plus)
NGPNET_BY_CHAIN_RULE(one_minus_decay)
NGPNET_BY_CHAIN_RULE(hyperbolic_tangent)
NGPNET_BY_CHAIN_RULE(sin_pi)
NGPNET_BY_CHAIN_RULE(cos_pi)
#undef NGPNET_BY_CHAIN_RULE

// ---- Any scalar, by its parts.

template <class S> constexpr int n_parts_of = sizeof(S) / sizeof(float);

NGPNET_FN float part_of(float x, int) { return x; }
NGPNET_FN float part_of(Dual<float> x, int part) { return part == 0 ? x.value : x.tangent; }
template <int K> NGPNET_FN float part_of(const Curved<K>& x, int part) { return x.part[part]; }

template <int Parts, class Part> NGPNET_FN auto make_scalar(const Part& part_at) {
  if constexpr (Parts == 1) return float(part_at(0));
  else if constexpr (Parts == 2) return Dual<float>{part_at(0), part_at(1)};
  else return Curved<Parts - 2>::of(part_at);
}

}  // namespace ngpnet
