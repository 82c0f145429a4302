// What follows sweeps on curved numbers that move along axes. Their heads leave each row of results as *planes* of
// `n_outputs` floats: the values, and then the other parts of each sweep in turn.
#pragma once

#include "math/objective.cuh"
#include "tile/buffers.cuh"

namespace ngpnet {

// After a sweep along axes i and j. A thread takes one output of one row.
template <class Config> struct StoreHessian {
  static constexpr int D = Config::n_inputs, n_outputs = Config::n_outputs;
  Batch batch;
  int i, j;
  RowMajor<float, 4 * n_outputs> results;
  float *y, *first, *second;  // [n, n_outputs], with one more axis of D, and with two

  NGPNET_FN void run() const {
    const int index = block_index() * Config::threads + thread_index(), row = index / n_outputs;
    if (row >= batch.size()) return;
    const auto plane = [&](int p) { return results.at(row, p * n_outputs + index % n_outputs); };
    const i64 at = i64(index) * D;
    if (i == 0 && j == 0) y[index] = plane(0);
    if (i == j) first[at + i] = plane(1);
    second[(at + i) * D + j] = second[(at + j) * D + i] = plane(3);
  }
};

// The turning point of a step with a loss on the Laplacian. Each sweep has moved along three more axes, so the
// Laplacian is twice the sum of their bends. This puts the objective's derivative by each plane in the same plane of
// `seeds`. A reverse sweep that starts from those, each as the partner of its part, gives the gradient of all terms
// and all outputs at once. A thread takes a row.
template <class Config> struct LaplacianTerms {
  static constexpr int D = Config::n_inputs, n_outputs = Config::n_outputs, n_sweeps = divide_up(D, 3);
  static constexpr int n_terms = n_loss_terms + 1;
  Batch batch;
  Objective objective;
  RowMajor<float, (1 + 4 * n_sweeps) * n_outputs> results, seeds;
  float* shares;  // [blocks][n_terms]

  NGPNET_FN void run() const {
    const int row = block_index() * Config::threads + thread_index(), n = batch.size();
    float terms[n_terms] = {};
    NGPNET_ROLLED
    for (int output = 0; output < n_outputs && row < n; ++output) add_terms(row, output, terms);
    NGPNET_UNROLL
    for (int k = 0; k < n_terms; ++k) {
      const float sum = block_sum<Config::threads>(terms[k], shared_memory());
      if (thread_index() == 0) shares[block_index() * n_terms + k] = sum;
    }
  }

 private:
  NGPNET_FN void add_terms(int row, int output, float (&terms)[n_terms]) const {
    const auto slope_at = [&](int axis) { return (1 + axis / 3 * 4 + axis % 3) * n_outputs + output; };
    const auto bend_at = [&](int sweep) { return (4 + 4 * sweep) * n_outputs + output; };
    const auto gradient = [&](int axis) { return results.at(row, slope_at(axis)); };
    const auto emit = [&](int axis, float value) { seeds.at(row, slope_at(axis)) = value; };

    float bends = 0.f;
    for (int sweep = 0; sweep < n_sweeps; ++sweep) bends += results.at(row, bend_at(sweep));
    const LossTerm term = objective.laplacian_term(n_outputs, row, output, 2.f * bends);
    const ObjectiveShare share =
        objective.evaluate(Config::loss, D, n_outputs, row, output, &results.at(row, 0), gradient, emit);
    seeds.at(row, output) = share.dy;
    for (int axis = D; axis < 3 * n_sweeps; ++axis) emit(axis, 0.f);
    for (int sweep = 0; sweep < n_sweeps; ++sweep) seeds.at(row, bend_at(sweep)) = 2.f * term.gradient;
    for (int k = 0; k < n_loss_terms; ++k) terms[k] += share.terms[k];
    terms[n_loss_terms] += term.value;
  }
};

}  // namespace ngpnet
