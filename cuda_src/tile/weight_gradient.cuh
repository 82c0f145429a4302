// The gradient of a weight matrix: the sum over rows of (output gradient)^T (input).
//
// A team puts its rows of both in shared memory. Each warp then owns 16 rows of
// the result, and keeps them in registers for as long as the kernel runs.
#pragma once

#include "tile/engines.cuh"
#include "tile/teams.cuh"

namespace ngpnet {

// All of a team's sums share one exponent, the greatest of any row so far.
template <class T> struct RunningExponent {
  int value = is_half<T> ? lowest_exponent : 0;

  template <class Gradients> NGPNET_FN void cover(int exponent, Gradients& gradients) {
    if (!is_half<T> || exponent <= value) return;
    const float factor = power_of_two(value - exponent);
    gradients.for_each_sum([&](float& sum) { sum *= factor; });
    value = exponent;
  }

  // Gives the sums their true values. A step that applies gradients as they are finished must know
  // beforehand if any is not finite, and whatever spoils a table's has spoilt these first. So this sets
  // `*found_inf`, if that is not null, for a sum that is not finite, or so large that later ones might not be.
  template <class Gradients> NGPNET_FN void settle(Gradients& gradients, u32* found_inf) const {
    const float factor = power_of_two(value);
    u32 largest = bits_of(factor);
    gradients.for_each_sum([&](float& sum) { largest = greatest(largest, magnitude_bits(sum *= factor)); });
    if (found_inf && largest >= bits_of(0x1p64f)) atomic_max(found_inf, 1u);
  }
};

// For [Out, In] weights. The warps split the outputs, or with `ByInputs` the inputs.
template <class Engine, int Warps, int Out, int In, bool ByInputs, bool Bias> struct WeightGradient {
  using T = typename Engine::Type;
  static constexpr int split = ByInputs ? In : Out, whole = ByInputs ? Out : In;
  static constexpr int bias_blocks = Bias ? divide_up(Out / 8, Warps) : 0;
  static_assert(split <= warp_rows * Warps && Warps % 2 == 0);

  Sums<whole> weights = {};
  float bias[greatest(bias_blocks, 1)][2] = {};  // a lane sums one row in eight

  NGPNET_FN void add(int warp, Matrix<T, Out> gradient, Matrix<T, In> input) {
    if (!has_rows(warp)) return;
    constexpr int rows = warp_rows * Warps;
    if constexpr (ByInputs) Engine::template outer<rows>(weights, input, warp_rows * warp, gradient);
    else Engine::template outer<rows>(weights, gradient, warp_rows * warp, input);
  }

  NGPNET_FN void add_bias(int warp, Matrix<T, Out> gradient) {
    for_each_bias_block(warp, [&](int k, int j) {
      NGPNET_UNROLL
      for (int i = 0; i < 2 * Warps; i += 4) {
        Pair<T> pairs[4];
        gradient.load_down(i, j, pairs);
        for (const Pair<T>& pair : pairs) {
          for (int e = 0; e < 2; ++e) bias[k][e] += from_pair<T>(pair)[e];
        }
      }
    });
  }

  NGPNET_FN void wait() { Engine::template wait<0>(weights); }

  template <class Visit> NGPNET_FN void for_each_sum(const Visit& visit) {
    for_each_element<whole>([&](int j, int h, int e) { visit(weights.at[j][h][e]); });
    NGPNET_UNROLL
    for (int i = 0; i < 2 * bias_blocks; ++i) visit(bias[i / 2][i % 2]);
  }

  // Writes the piece at (first_out, first_in) of a copy of the layer's weights followed by its biases. Pieces
  // `ByInputs` may overlap, and then stop at `end_out`.
  template <class Layer>
  NGPNET_FN void store(int warp, float* to, int first_out = 0, int first_in = 0, int end_out = Layer::n_out) const {
    constexpr bool is_ragged = Layer::n_out % Out != 0 || Layer::n_in % In != 0 || (ByInputs && Layer::n_out > Out);
    const int own = warp_rows * warp + lane_index() / 4, other = column_of_lane(0);
    const int lane_out = first_out + (ByInputs ? other : own), lane_in = first_in + (ByInputs ? own : other);
    float* const corner = to + lane_out * Layer::n_in + lane_in;
    if (has_rows(warp)) {
      for_each_element<whole>([&](int j, int h, int e) {
        const int out = ByInputs ? 8 * j + e : 8 * h, in = ByInputs ? 8 * h : 8 * j + e;
        float* const at = corner + out * Layer::n_in + in;
        if constexpr (!Layer::is_plain) {
          if (lane_out + out < end_out && Layer::reads(lane_in + in))
            to[(lane_out + out) * Layer::n_in + Layer::weight_column(lane_in + in)] = weights.at[j][h][e];
        } else if constexpr (!is_ragged && !ByInputs) {
          if (e == 0) store_run(at, weights.at[j][h]);
        } else if (!is_ragged || (lane_out + out < end_out && lane_in + in < Layer::n_in)) {
          *at = weights.at[j][h][e];
        }
      });
    }
    for_each_bias_block(warp, [&](int k, int j) {
      for (int e = 0; e < 2; ++e) {
        const float sum = sum_over_lanes<4>(bias[k][e]);
        const int out = first_out + column_of_lane(j, e);
        if (lane_index() < 4 && first_in == 0 && out < end_out) to[round_up(Layer::n_out * Layer::n_in, 4) + out] = sum;
      }
    });
  }

 private:
  static NGPNET_FN bool has_rows(int warp) { return split == warp_rows * Warps || warp_rows * warp < split; }

  template <class Visit> static NGPNET_FN void for_each_bias_block(int warp, const Visit& visit) {
    NGPNET_UNROLL
    for (int k = 0; k < bias_blocks; ++k) {
      if (k * Warps + warp < Out / 8) visit(k, k * Warps + warp);
    }
  }
};

}  // namespace ngpnet
