// What a step reads: a range of the field's inputs, or of the results of its `Map`. A map is a generated struct with
// the members of the layout's InputMap, and reads the results of its `Parent`. Each kernel evaluates the maps that it
// needs in registers, where indices that are known when compiling cost nothing.
#pragma once

#include "math/input_maps.cuh"
#include "tile/buffers.cuh"

namespace ngpnet {

// The field's inputs, with which every chain of maps starts.
struct Unmapped {
  static constexpr bool is_affine = true;  // so derivatives need no values
};

template <int N> NGPNET_FN Vector<int, N> consecutive(int first) {
  Vector<int, N> indices;
  NGPNET_UNROLL
  for (int d = 0; d < N; ++d) indices[d] = first + d;
  return indices;
}

// Both sweeps through a map and those before it. read(i) gives the field's input i.
template <class Map> struct MapChain {
  using Before = MapChain<typename Map::Parent>;
  static constexpr int size = Map::size;

  template <int N, class S, class Read>
  static NGPNET_FN void evaluate(const Read& read, Vector<int, N> results, S (&values)[N]) {
    if constexpr (Map::contraction == Contraction::None) {
      placed(read, results, values);
    } else {
      S q[size];
      placed(read, consecutive<size>(0), q);
      const Contractor<S> contract(Map::contraction, size, q);
      NGPNET_UNROLL
      for (int d = 0; d < N; ++d) {
        S own = q[0];
        NGPNET_UNROLL
        for (int k = 1; k < size; ++k) own = results[d] == k ? q[k] : own;
        values[d] = contract(own);
      }
    }
  }

  // Takes the gradient by some results to the field's inputs, and calls add(input, term) for each term of it.
  template <int N, class S, class Read, class Add>
  static NGPNET_FN void pull(const Read& read, Vector<int, N> results, const S (&gradient)[N], const Add& add) {
    if constexpr (Map::contraction == Contraction::None) {
      pull_placed(read, results, gradient, add);
    } else {
      S q[size], by_result[size] = {}, by_q[size];
      placed(read, consecutive<size>(0), q);
      NGPNET_UNROLL
      for (int i = 0; i < size * N; ++i) {
        if (results[i % N] == i / N) by_result[i / N] = by_result[i / N] + gradient[i % N];
      }
      NGPNET_UNROLL_BY(size <= 4 ? size : 1)
      for (int k = 0; k < size; ++k) by_q[k] = contraction_gradient<size>(Map::contraction, size, q, k, by_result);
      pull_placed(read, consecutive<size>(0), by_q, add);
    }
  }

 private:
  template <int N> static NGPNET_FN Vector<int, N> sources(Vector<int, N> results) {
    NGPNET_UNROLL
    for (int d = 0; d < N; ++d) results[d] = Map::source(results[d]);
    return results;
  }

  template <int N, class S, class Read>
  static NGPNET_FN void placed(const Read& read, Vector<int, N> results, S (&values)[N]) {
    Before::evaluate(read, sources(results), values);
    NGPNET_UNROLL
    for (int d = 0; d < N; ++d) values[d] = place(values[d], Map::origin(results[d]), Map::scale(results[d]));
  }

  template <int N, class S, class Read, class Add>
  static NGPNET_FN void pull_placed(const Read& read, Vector<int, N> results, const S (&gradient)[N], const Add& add) {
    S scaled[N];
    NGPNET_UNROLL
    for (int d = 0; d < N; ++d) scaled[d] = gradient[d] * Map::scale(results[d]);
    Before::pull(read, sources(results), scaled, add);
  }
};

template <> struct MapChain<Unmapped> {
  template <int N, class S, class Read>
  static NGPNET_FN void evaluate(const Read& read, Vector<int, N> inputs, S (&values)[N]) {
    NGPNET_UNROLL
    for (int d = 0; d < N; ++d) values[d] = read(inputs[d]);
  }

  template <int N, class S, class Read, class Add>
  static NGPNET_FN void pull(const Read&, Vector<int, N> inputs, const S (&gradient)[N], const Add& add) {
    NGPNET_UNROLL
    for (int d = 0; d < N; ++d) add(inputs[d], gradient[d]);
  }
};

// The field's input, and its tangents. `first` counts among the results of `Map`.
template <class Encoding> struct Inputs {
  using S = Scalar<Encoding::parts>;
  RowMajor<typename Encoding::Input, Encoding::n_inputs> x, ddx, u, v;
  int axes[3];  // the tangents of curved numbers that move `along_axes`, in place of u and v

  NGPNET_FN S at(int row, int input) const {
    return make_scalar<Encoding::parts>([&](int part) {
      if (part == 0) return widen(x.at(row, input));
      if (part == Encoding::parts - 1) return Encoding::has_ddx ? widen(ddx.at(row, input)) : 0.f;
      return Encoding::along_axes ? float(input == axes[part - 1]) : widen((part == 1 ? u : v).at(row, input));
    });
  }

  template <class Map, int N> NGPNET_FN void load(int row, int first, S (&point)[N]) const {
    MapChain<Map>::evaluate([&](int input) { return at(row, input); }, consecutive<N>(first), point);
  }

  template <class Map, int N, class Add>
  NGPNET_FN void pull(int row, int first, const S (&gradient)[N], const Add& add) const {
    MapChain<Map>::pull([&](int input) { return at(row, input); }, consecutive<N>(first), gradient, add);
  }

  // The tangents of a point whose row moves along `v`.
  template <class Map, int N> NGPNET_FN void push(int row, int first, const float* v, float (&tangents)[N]) const {
    const auto read = [&](int input) { return Dual<float>(Map::is_affine ? 0.f : primal(at(row, input)), v[input]); };
    Dual<float> point[N];
    MapChain<Map>::evaluate(read, consecutive<N>(first), point);
    NGPNET_UNROLL
    for (int d = 0; d < N; ++d) tangents[d] = point[d].tangent;
  }
};

}  // namespace ngpnet
