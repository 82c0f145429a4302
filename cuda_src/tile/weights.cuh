// Brings a layer's parameters from the caller's flat vector into shared memory, as operands.
//
// A `Layer` is a generated struct. `n_in` and `n_out` are its stored sizes, `in` and `out` those of
// its operand and its sums, and `weight_offset` and `bias_offset` (-1 if none) its places in the vector.
//
// If it `reads(column)` of its operand, that meets the stored `weight_column(column)`. It `is_plain` if those are the
// same and leave nothing out, and `has_whole_runs` if they go in aligned runs of 8.
#pragma once

#include "tile/matrix.cuh"
#include "tile/row_scale.cuh"

namespace ngpnet {

// Eight weights of one row, from a column that is a multiple of 8. Past the layer's edges they are zero.
template <class Layer, class P> NGPNET_FN void load_weights(const P* params, int row, int column, float (&run)[8]) {
  const auto at = [&](int e) {
    return params + Layer::weight_offset + row * Layer::n_in + Layer::weight_column(column + e);
  };
  const auto is_inside = [&](int e) { return row < Layer::n_out && Layer::reads(column + e); };
  if (Layer::has_whole_runs && is_inside(0) && is_aligned_for<Vector<P, 8>>(at(0))) return load_run<true>(at(0), run);
  for (int e = 0; e < 8; ++e) run[e] = is_inside(e) ? widen(*at(e)) : 0.f;
}

// Copies the [Rows, Columns] piece at (first_row, first_column), times `factor`. Past the layer's
// edges it is zero, so padded neurons neither give nor take anything.
template <class Layer, int Rows, int Threads, class T, int Columns, class P>
NGPNET_FN void stage_weights(Matrix<T, Columns> to, const P* params, int first_row, int first_column,
                             float factor = 1.f) {
  const P* weights = params + Layer::weight_offset;
  constexpr int n_runs = Rows * Columns / 8, rounds = divide_up(n_runs, Threads), together = least(rounds, 4);
  // Run i is row i % 8 of block i / 8, so threads store to consecutive addresses.
  const auto row_of = [&](int i) { return first_row + i / Columns * 8 + i % 8; };
  const auto column_of = [&](int i) { return first_column + i % Columns / 8 * 8; };

  if (Layer::has_whole_runs && is_aligned_for<Vector<P, 8>>(weights)) {
    for (int first = thread_index(); first < n_runs; first += together * Threads) {
      float run[together][8] = {};
      NGPNET_UNROLL
      for (int k = 0; k < together; ++k) {
        const int i = first + k * Threads, row = row_of(i), column = column_of(i);
        if (i < n_runs && row < Layer::n_out && Layer::reads(column))
          load_run<true>(weights + row * Layer::n_in + Layer::weight_column(column), run[k]);
      }
      NGPNET_UNROLL
      for (int k = 0; k < together; ++k) {
        for (int e = 0; e < 8; ++e) run[k][e] *= factor;
        if (first + k * Threads < n_runs) store_run(to.block(0, 0) + 8 * (first + k * Threads), run[k]);
      }
    }
  } else {
    // A stray alignment is rare, but an odd width always comes this way.
    NGPNET_UNROLL_BY(Layer::has_whole_runs ? 1 : 16)
    for (int i = thread_index(); i < 8 * n_runs; i += Threads) {
      const int row = row_of(i / 8), column = column_of(i / 8) + i % 8;
      const bool inside = row < Layer::n_out && Layer::reads(column);
      const int at = row * Layer::n_in + Layer::weight_column(column);
      to.block(0, 0)[i] = narrow<T>(inside ? factor * widen(weights[at]) : 0.f);
    }
  }
}

// Likewise, the piece for a product that sums `Summed` columns and makes `Made`, on the way forward or back.
template <class Layer, bool Reverses, int Summed, int Made, int Threads, class T, class P>
NGPNET_FN void stage_piece(Matrix<T, Reverses ? Made : Summed> to, const P* params, int first_summed, int first_made,
                           float factor = 1.f) {
  if constexpr (Reverses) stage_weights<Layer, Summed, Threads>(to, params, first_summed, first_made, factor);
  else stage_weights<Layer, Made, Threads>(to, params, first_made, first_summed, factor);
}

// The exponent that fits a layer's tangent weights and biases into T. They can have any size.
template <class Layer, class T, int Threads>
NGPNET_FN int tangent_exponent(const float* ddparams, void* exchange, int weights_at = Layer::weight_offset,
                               int bias_at = Layer::bias_offset) {
  if constexpr (!is_half<T>) return 0;
  u32 largest = 0;
  const auto scan = [&](int first, int count) {
    NGPNET_UNROLL_BY(16)
    for (int i = thread_index(); i < count; i += Threads)
      largest = greatest(largest, magnitude_bits(ddparams[first + i]));
  };
  scan(weights_at, Layer::n_out * Layer::n_in);
  if (Layer::bias_offset >= 0) scan(bias_at, Layer::n_out);
  return fitting_exponent<T>(float_from_bits(block_max<Threads>(largest, exchange)));
}

template <class Layer, int Count, int Threads, class P>
NGPNET_FN void stage_bias(float* to, const P* params, int first, float factor = 1.f) {
  for (int i = thread_index(); i < Count; i += Threads) {
    to[i] = first + i < Layer::n_out ? factor * widen(params[Layer::bias_offset + first + i]) : 0.f;
  }
}

// The staged bias in every row, from which a product starts.
template <int N> NGPNET_FN Sums<N> bias_rows(const float* bias) {
  Sums<N> x;
  for_each_element<N>([&](int j, int h, int e) { x.at[j][h][e] = bias[column_of_lane(j, e)]; });
  return x;
}

}  // namespace ngpnet
