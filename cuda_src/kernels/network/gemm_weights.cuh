// The weight gradient of a layer that is too wide for a segment. A block is one team: it owns an [outs, ins] piece, for
// its share of the rows.
#pragma once

#include "kernels/network/remade.cuh"
#include "tile/split_products.cuh"
#include "tile/weight_gradient.cuh"

namespace ngpnet {

template <class Config> struct GemmWeights {
  using Engine = typename Config::Engine;
  using T = typename Config::Type;
  using Layer = typename Config::Layer;
  // Each is an endpoint, or else `Remade`.
  using Input = typename Config::Input;
  using Exit = typename Config::Exit;
  using Team = WarpTeam<Config::threads / 32>;
  static constexpr int parts = Config::parts, outs = Config::outs, ins = Config::ins;
  // The outputs are cut as `Gemm` cuts its result.
  static constexpr int slices = Config::slices, stride = Config::stride;
  static constexpr int across = divide_up(Layer::in, ins), pieces = slices * across;
  static constexpr bool is_split = !is_same<T, typename Engine::Type>;
  using Gradient = WeightGradient<Engine, Team::warps, outs, ins, Config::by_inputs, (Layer::bias_offset >= 0)>;

  Batch batch;
  bool backwards;
  Input input;
  Exit exit;
  float* partials;  // [splits][Config::partial_floats]
  u32* found_inf;

  NGPNET_FN void run() const {
    const Team team;
    const int n = batch.size(), splits = block_count() / pieces, split = block_index() / pieces;
    const int first_out = block_index() % pieces / across * stride, first_in = block_index() % across * ins;
    Gradient sums;
    RunningExponent<T> running;

    // Each part of the gradient meets its partner in the input: d^T a, or d^T a' + d'^T a, and so on.
    decltype(fetch_gradient({}, 0, 0)) d;
    decltype(fetch_input({}, 0, 0)) a;
    const auto fetch = [&](int first, int part) {
      const Rows rows = team.rows_at(first, n, backwards);
      d = fetch_gradient(rows, first_out, part), a = fetch_input(rows, first_in, part);
    };
    const int step = splits * Team::rows;
    if (split * Team::rows < n) fetch(split * Team::rows, 0);
    if constexpr (Config::remakes_exit) exit.template stage<Team::threads>(staged_exit(), first_out);
    if constexpr (Config::remakes_input) input.template stage<Team::threads>(staged_input(), first_in);

    for (int first = split * Team::rows; first < n; first += step) {
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) {
        const bool meets_values = part == parts - 1;
        const RowScale of_input = meets_values ? RowScale{} : a.scale();
        const RowScale product = covering(d.scale() + of_input, both_rows(lowest_exponent));
        running.cover(team.template greatest_exponent<T>(product, reinterpret_cast<int*>(shared_memory())), sums);
        const RowScale wanted = both_rows(running.value) - of_input;
        if constexpr (Config::remakes_exit) d.make(staged_exit(), wanted, storing(gradient_matrix(), team));
        else store(gradient_matrix(), team, d.under(wanted));
        if constexpr (Config::remakes_input) a.make(staged_input(), {}, storing(input_matrix(), team));
        else store(input_matrix(), team, meets_values ? a.values : a.under(of_input));
        Engine::publish();
        if constexpr (is_split) sync_warp();  // or ptxas starts the loads below while these floats hold their registers

        // The next operands arrive while these are multiplied. Prefetching later ones is slower.
        if (part + 1 < parts) fetch(first, part + 1);
        else if (first + step < n) fetch(first + step, 0);
        team.sync();
        add(sums, team.warp, meets_values && first_in == 0);
      }
    }

    running.settle(sums, found_inf);
    const int end_out = stride < outs && first_out < (slices - 1) * stride ? first_out + stride : Layer::n_out;
    sums.template store<Layer>(team.warp, partials + split * Config::partial_floats, first_out, first_in, end_out);
  }

 private:
  NGPNET_FN auto fetch_gradient(Rows rows, int first, int part) const {
    if constexpr (Config::remakes_exit) return exit.template fetch<outs>(rows, first);
    else return exit.gradients[part].template fetch<outs>(rows, first);
  }

  NGPNET_FN auto fetch_input(Rows rows, int first, int part) const {
    if constexpr (Config::remakes_input) {
      return input.template fetch<ins>(rows, first);
    } else {
      if constexpr (parts > 1) {
        if (part < parts - 1) return input.tangents[partner_part(part, parts) - 1].template fetch<ins>(rows, first);
      }
      return ScaledOperand<T, ins>{input.values.template load<ins>(rows, first)};
    }
  }

  // Shared memory: 128 bytes for the team's exponents, then its rows of the gradient and of the input, and last
  // what remakes either.
  template <int N> static NGPNET_FN auto matrix_after(int columns) {
    char* const data = shared_memory() + 128 + Team::rows * columns * sizeof(T);
    if constexpr (is_split) return SplitMatrix<N>{{data}, {data + Team::rows * N * sizeof(BFloat)}};
    else return Matrix<T, N>{data};
  }
  static NGPNET_FN auto gradient_matrix() { return matrix_after<outs>(0); }
  static NGPNET_FN auto input_matrix() { return matrix_after<ins>(outs); }
  static NGPNET_FN auto& staged_exit() {
    return *reinterpret_cast<typename Exit::template Staged<outs>*>(matrix_after<ins>(outs + ins).data);
  }
  static NGPNET_FN auto& staged_input() {
    char* first = matrix_after<ins>(outs + ins).data;
    if constexpr (Config::remakes_exit) first += sizeof(staged_exit());
    return *reinterpret_cast<typename Input::template Staged<ins>*>(first);
  }

  template <class To, int N> static NGPNET_FN void store(To to, const Team& team, const Operand<T, N>& x) {
    if constexpr (is_split) to.template store<Engine::stores_matrices>(team.warp * warp_rows, x);
    else to.from_row(team.warp * warp_rows).template store<Engine::stores_matrices>(x);
  }

  template <int N> static NGPNET_FN auto storing(Matrix<T, N> to, const Team& team) {
    return [=](int first, const auto& group) { store(to.from_column(first), team, group); };
  }

  static NGPNET_FN void add(Gradient& sums, int warp, bool with_bias) {
    if constexpr (is_split) {
      split_outer<Engine, Team::rows>(sums.weights, gradient_matrix(), warp * warp_rows, input_matrix());
      if (with_bias) sums.add_bias(warp, gradient_matrix().low), sums.add_bias(warp, gradient_matrix().high);
    } else {
      sums.add(warp, gradient_matrix(), input_matrix());
      if (with_bias) sums.add_bias(warp, gradient_matrix());
      sums.wait();
    }
  }
};

}  // namespace ngpnet
