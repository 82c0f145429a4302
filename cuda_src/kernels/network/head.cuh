// An end of a field: the outputs that come from one layer, or from the encoding. It applies their activations, stores
// the result, and seeds the reverse sweep.
#pragma once

#include "kernels/network/boundary.cuh"
#include "kernels/network/outputs.cuh"
#include "math/objective.cuh"

namespace ngpnet {

// Where the gradient by the outputs comes from. `One` is 1 for a single output, and 0 for the others.
enum class Upstream { None, Given, Loss, One };

template <class Config> struct Head {
  static constexpr int parts = Config::parts, n_outputs = Config::n_outputs;
  using Outputs = typename Config::Outputs;
  template <int N> using Fetched = Jet<Sums<N>, Outputs::size>;  // dy or the target, for each run of outputs
  static constexpr Upstream upstream = Config::upstream;
  static constexpr bool is_head = true;
  static constexpr bool needs_values = Config::needs_values;  // or else the last layer's product can be left out

  template <class T> using Array = RowMajor<T, n_outputs, 0, Config::pitch>;
  Array<typename Config::Output> result;                            // y, or else ddy; read if `Config::has_result`
  LaterParts<Array<float>, parts> lower_results;                    // the parts before that; may be null
  Array<typename Config::Given> given;                              // dy, or the target
  LaterParts<Array<typename Config::Given>, parts> given_tangents;  // of dy; may be null
  RowMajor<float, n_outputs> pdf;                                   // may be null
  RowMajor<float, 1> upstream_tangent;                              // Upstream::One with two parts
  // What `put` leaves.
  ScaledArray<typename Config::GradientType, Config::gradient_width, Config::follows_layer> gradients[parts];
  int output;          // of Upstream::One
  RowWeights weights;  // of the loss, with `Config::weighs`
  i64 batch_rows;
  float* losses;  // [blocks][warps]: each warp's share of the mean
  float loss;

  NGPNET_FN void prefetch(Rows rows) const {
    if constexpr (upstream == Upstream::Given || upstream == Upstream::Loss) given.prefetch(rows);
    if (parts == 2 && given_tangents[0].data) given_tangents[0].prefetch(rows);
  }

  // Separate from `apply`, so that the loads can be issued long before it.
  template <int N> NGPNET_FN Fetched<N> fetch(Rows rows, int first_column) const {
    Fetched<N> x = {};
    for_each_run([&](auto run, int i) {
      if constexpr (upstream == Upstream::Given || upstream == Upstream::Loss) {
        x[i] = run.of(given).template load<N>(rows, first_column);
      } else if constexpr (upstream == Upstream::One && parts == 2) {
        const float tangents[] = {upstream_tangent.at(rows.clamp(rows.of_lane(0)), 0),
                                  upstream_tangent.at(rows.clamp(rows.of_lane(1)), 0)};
        for_each_element<N>([&](int j, int h, int e) { x[i].at[j][h][e] = tangents[h]; });
      }
    });
    return x;
  }

  // Takes the true values of the layer's sums, and returns the gradient by them.
  template <int N>
  NGPNET_FN Jet<Sums<N>, parts> apply(Rows rows, int first_column, const Jet<Sums<N>, parts>& z,
                                      const Fetched<N>& fetched) {
    Jet<Sums<N>, parts> sum = no_terms<N, parts>();
    for_each_run([&](auto run, int i) { add(sum, this->apply_run(run, rows, first_column, z, fetched[i])); });
    return sum;
  }

  template <int N> NGPNET_FN void put(Rows rows, int first_column, const Jet<Sums<N>, parts>& z) {
    put(rows, first_column, z, fetch<N>(rows, first_column));
  }

  // `apply`, which also leaves the gradient for later kernels.
  template <int N>
  NGPNET_FN Jet<Sums<N>, parts> put(Rows rows, int first_column, const Jet<Sums<N>, parts>& z,
                                    const Fetched<N>& fetched) {
    const Jet<Sums<N>, parts> gradient = apply(rows, first_column, z, fetched);
    if constexpr (Config::stores_gradients) {
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) gradients[part].store(rows, first_column, gradient[part], {});
    }
    return gradient;
  }

  // Called once, by every warp.
  template <int Threads> NGPNET_FN void finish() const {
    if constexpr (upstream == Upstream::Loss) {
      const float sum = sum_over_lanes(loss);
      if (lane_index() == 0) losses[(block_index() * Threads + thread_index()) / 32] = sum;
    }
  }

 private:
  template <class Visit> static NGPNET_FN void for_each_run(const Visit& visit) {
    for_each_index<Outputs::size>([&](auto index) {
      constexpr int i = decltype(index)::value;
      visit(OutputRun<Config, typename Outputs::template At<i>>(), i);
    });
  }

  template <class Run, int N>
  NGPNET_FN Jet<Sums<N>, parts> apply_run(Run, Rows rows, int first_column, Jet<Sums<N>, parts> z, Sums<N> fetched) {
    const Jet<Sums<N>, parts> y = Run::values(z);
    if constexpr (Config::stores) Run::of(result).store(rows, first_column, y[parts - 1]);
    for_each_index<parts - 1>([&](auto part) {
      const auto& array = lower_results[part.value];
      if (array.data) Run::of(array).store(rows, first_column, y[part.value]);
    });
    if constexpr (upstream == Upstream::Loss) fetched = loss_gradient<Run>(rows, first_column, y[0], fetched);
    Jet<Sums<N>, parts> seed = {fetched};
    for_each_index<parts, 1>([&](auto part) {
      const auto& array = given_tangents[part.value - 1];
      if (array.data) seed[part.value] = Run::of(array).template load<N>(rows, first_column);
    });
    assign(z, [&](int j, int h, int e) {
      Scalar<parts> gradient = element(seed, j, h, e);
      if constexpr (upstream == Upstream::One)
        gradient = make_scalar<parts>([&](int part) { return part == 0 ? 1.f : fetched.at[j][h][e]; });
      if constexpr (!Run::is_linear) gradient = Run::slope(element(z, j, h, e)) * gradient;
      const bool is_picked =
          upstream != Upstream::One || n_outputs == 1 || first_column + column_of_lane(j, e) + Run::shift == output;
      return is_picked && Run::holds(rows, first_column, j, h, e) ? gradient : Scalar<parts>(0.f);
    });
    return z;
  }

  template <class Run, int N>
  NGPNET_FN Sums<N> loss_gradient(Rows rows, int first_column, const Sums<N>& y, Sums<N> target) {
    float luminance[2] = {};
    if constexpr (Config::loss == Loss::RelativeL2Luminance) {
      const Sums<8> colours = Config::has_result ? result.template load<8>(rows, 0) : columns_of<0, 8>(y);
      for_each_element<8>([&](int, int h, int e) {
        luminance[h] += luminance_weight(column_of_lane(0, e), n_outputs) * colours.at[0][h][e];
      });
      for (int h = 0; h < 2; ++h) luminance[h] = sum_over_lanes<1, 2>(luminance[h]);
    }
    const float mean = reciprocal(float(batch_rows) * n_outputs);
    const auto add_terms = [&](const auto& density) {
      for_each_element<N>([&](int j, int h, int e) {
        LossTerm term = loss_term(Config::loss, y.at[j][h][e], target.at[j][h][e], density(j, h, e), luminance[h]);
        if constexpr (Config::weighs) term = weighted(weights.at(rows.clamp(rows.of_lane(h))), term);
        if (Run::holds(rows, first_column, j, h, e)) loss += mean * term.value;
        target.at[j][h][e] = mean * term.gradient;
      });
    };
    if (pdf.data) {
      const Sums<N> densities = Run::of(pdf).template load<N>(rows, first_column);
      add_terms([&](int j, int h, int e) { return densities.at[j][h][e]; });
    } else {
      add_terms([](int, int, int) { return 1.f; });
    }
    return target;
  }
};

}  // namespace ngpnet
