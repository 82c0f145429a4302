// One run of a field's outputs, seen from the layer whose sums they are made of.
//
// An `Output` is a generated struct. The layer's `width` columns from `column` on go through the layer's activation and
// then the output's own, and are the field's outputs from `first_output` on.
#pragma once

#include "math/activations.cuh"
#include "tile/buffers.cuh"

namespace ngpnet {

template <class Layer, class Output> struct OutputRun {
  static constexpr int begin = Output::column, end = begin + Output::width, shift = Output::first_output - begin;
  static constexpr bool is_linear = Layer::activation == Activation::None && Output::activation == Activation::None;

  // Their part of one of the caller's arrays, under the layer's numbers for the columns.
  template <class T, int Width, int Pitch>
  static NGPNET_FN RowMajor<T, end, begin, Pitch> of(RowMajor<T, Width, 0, Pitch> all) {
    return {all.data + shift};
  }

  static NGPNET_FN bool holds(Rows rows, int first_column, int j, int h, int e) {
    const int column = first_column + column_of_lane(j, e);
    return 8 * j + e < end && column < end && (begin == 0 || column >= begin) && rows.of_lane(h) < rows.n;
  }

  template <class S> static NGPNET_FN S value(S z) {
    const S own = activate<Layer::activation>(z, Layer::activation_parameter);
    return activate<Output::activation>(own, Output::activation_parameter);
  }

  template <class S> static NGPNET_FN S slope(S z) { return value(Dual<S>(z, S(1.f))).tangent; }

  template <int N, int Parts> static NGPNET_FN Jet<Sums<N>, Parts> values(Jet<Sums<N>, Parts> z) {
    assign(z, [&](int j, int h, int e) { return value(element(z, j, h, e)); });
    return z;
  }
};

}  // namespace ngpnet
