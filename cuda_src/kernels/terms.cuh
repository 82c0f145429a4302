// The turning point of a step with losses on the input gradient g. The first-order sweep has left y and g for one
// output. The objective's derivatives by them, dy and v, make its gradient by the parameters
//
//   d/dparams (dy y + v . g),
//
// which is what a dual sweep gives from the input's tangent v and the seed (1, dy).
#pragma once

#include "kernels/encoding/slopes.cuh"
#include "math/objective.cuh"

namespace ngpnet {

// A thread takes a row. With `Config::pulls` the encoding has only grids, and g is still to be made from `gradients`.
template <class Config> struct Terms {
  using Encoding = typename Config::Encoding;
  static constexpr int D = Encoding::n_inputs, n_outputs = Config::n_outputs;
  Batch batch;
  int output;
  Objective objective;
  Inputs<Encoding> inputs;      // only contractions read them
  Gathered<Encoding> gathered;  // receives the features' tangents
  typename RowSlopes<Encoding>::Gradients gradients;
  RowMajor<float, n_outputs> y;
  RowMajor<float, 1> dy;       // for this `output`
  RowMajor<float, D> dx, ddx;  // g, and v
  float* shares;               // [blocks][n_loss_terms]

  NGPNET_FN void run() const {
    const int row = block_index() * Config::threads + thread_index(), n = batch.size();
    ObjectiveShare share = {};
    if (row < n) {
      share = run_row(row);
    } else if (row < round_up(n, warp_rows)) {
      for (int c = 0; c < Encoding::feature_width; ++c) gathered.features.tangents[0].at(row, c) = 0.f;
    }
    NGPNET_UNROLL
    for (int k = 0; k < n_loss_terms; ++k) {
      const float sum = block_sum<Config::threads>(share.terms[k], shared_memory());
      if (thread_index() == 0) shares[block_index() * n_loss_terms + k] = sum;
    }
  }

 private:
  // The objective reads its optional arrays one after another, and should not wait for memory each time.
  NGPNET_FN void prefetch(int row) const {
    const auto request = [&](const float* array, int width) {
      if (array) prefetch_to_l2(array + row * width);
    };
    request(objective.target, n_outputs);
    request(objective.pdf, n_outputs);
    request(objective.target_gradient, n_outputs * D);
    request(objective.value_weights.rows, 1);
    request(objective.gradient_weights.rows, 1);
    request(objective.eikonal_weights.rows, 1);
  }

  NGPNET_FN ObjectiveShare run_row(int row) const {
    prefetch(row);
    const RowSlopes<Encoding> slopes(gathered, row);
    // Without `pulls` there may be too many inputs for registers.
    float g[Config::pulls ? D : 1] = {}, v[Config::pulls ? D : 1];
    if constexpr (Config::pulls) slopes.pull_to_inputs(inputs, gradients, g);
    const auto gradient = [&](int d) { return Config::pulls ? g[d] : dx.at(row, d); };
    const auto emit = [&](int d, float value) { (Config::pulls ? v[d] : ddx.at(row, d)) = value; };
    const ObjectiveShare share =
        objective.evaluate(Config::loss, D, n_outputs, row, output, &y.at(row, 0), gradient, emit);

    dy.at(row, 0) = share.dy;
    NGPNET_UNROLL
    for (int d = 0; d < (Config::pulls ? D : 0); ++d) ddx.at(row, d) = v[d];
    for_each_grid<Encoding>(
        [&](auto grid) { slopes.template push<decltype(grid)>(inputs, Config::pulls ? v : &ddx.at(row, 0)); });
    return share;
  }
};

// One block adds up the shares, in a fixed order.
template <class Config> struct SumTerms {
  static constexpr int n_terms = Config::n_terms;
  Batch batch;
  int output;
  const float* shares;
  float* terms;  // [n_terms]; added to, after the first chunk's first output

  NGPNET_FN void run() const {
    float sums[n_terms] = {};
    for (int i = thread_index(); i < divide_up(batch.rows, int(Config::rows_per_share)); i += Config::threads) {
      for (int k = 0; k < n_terms; ++k) sums[k] += shares[i * n_terms + k];
    }
    NGPNET_UNROLL
    for (int k = 0; k < n_terms; ++k) {
      const float sum = block_sum<Config::threads>(sums[k], shared_memory());
      if (thread_index() == 0) terms[k] = batch.first_row > 0 || output > 0 ? terms[k] + sum : sum;
    }
  }
};

}  // namespace ngpnet
