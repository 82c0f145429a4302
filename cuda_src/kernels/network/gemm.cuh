// One layer that is too wide for a segment, with a kernel for each of its three products.
// Their members are a segment's, and so are the formulas (see resident_layers.cuh).
#pragma once

#include "kernels/network/head.cuh"
#include "tile/weight_gradient.cuh"
#include "tile/weights.cuh"

namespace ngpnet {

template <class Config> struct GemmArguments {
  Batch batch;
  bool backwards;
  const typename Config::Param* params;
  const float* ddparams;
  typename Config::Input input;
  typename Config::Exit exit;
  float* partials;  // [splits][Config::partial_floats]
  u32* found_inf;
};

// The forward product, or with `Config::reverses` the gradient by the layer's input. A block makes
// `slice` columns of the result. It holds the weights for `depth` of the summed columns, which are
// usually all of them, and its teams stream tiles past, 64 columns at a time.
template <class Config> struct Gemm : GemmArguments<Config> {
  using Engine = typename Config::Engine;
  using T = typename Engine::Type;
  using Layer = typename Config::Layer;
  static constexpr bool reverses = Config::reverses, biased = !reverses && Layer::bias_offset >= 0;
  static constexpr int parts = Config::parts, threads = Config::threads, slice = Config::slice, depth = Config::depth;
  // A head without an activation only passes dy on, unless the outputs are wanted too.
  static constexpr bool multiplies = reverses || Config::Exit::needs_values;
  static constexpr int piece = 64, summed = multiplies ? round_up(reverses ? Layer::out : Layer::in, piece) : 0;
  static constexpr int slices = divide_up(reverses ? Layer::in : Layer::out, slice);
  static constexpr int weight_parts = Config::has_ddparams ? 2 : 1;
  using Fetched = Jet<ScaledOperand<T, piece>, parts>;

  NGPNET_FN void run() {
    const WarpTeam<4> team;
    const int n = this->batch.size(), splits = block_count() / slices, split = block_index() / slices;
    const int first_column = block_index() % slices * slice;
    int exponent = 0;  // of V and c
    if constexpr (Config::has_ddparams) exponent = tangent_exponent<Layer, T, threads>(this->ddparams, shared_memory());
    if constexpr (depth >= summed) stage(first_column, 0, exponent);

    const int step = splits * threads / 2;
    Fetched ahead = {};
    if (n > 0) ahead = fetch(team.rows_at((split + team.index * splits) * tile_rows, n, this->backwards), 0);
    for (int first = split * tile_rows; first < n; first += step) {
      const int team_first = first + team.index * splits * tile_rows;
      // Restaging takes the whole block, so then a team without rows goes through the motions.
      if (depth >= summed && team_first >= n) break;
      const Rows rows = team.rows_at(team_first, n, this->backwards);
      const Rows next = team.rows_at(team_first + step, n, this->backwards);
      const JetScale<parts> scale = source_scale(rows);
      prefetch(next);

      Jet<Sums<slice>, parts> sums = {};
      Sums<slice> by_tangent_weights = {};
      NGPNET_UNROLL_BY(4)
      for (int k = 0; k < summed; k += piece) {
        if (depth < summed && k % depth == 0) stage(first_column, k, exponent);
        Jet<Operand<T, piece>, parts> x;
        for (int part = 0; part < parts; ++part)
          x[part] = reverses || part == 1 ? ahead[part].under(scale[part]) : ahead[part].values;
        if (k + piece < summed) ahead = fetch(rows, k + piece);
        else ahead = fetch(next, 0);
        for (int part = 0; part < parts; ++part)
          Engine::template multiply<reverses, true>(sums[part], x[part], weights(0, k % depth));
        if constexpr (Config::has_ddparams)
          Engine::template multiply<reverses, true>(by_tangent_weights, x[0], weights(1, k % depth));
        for (int part = 0; part < parts; ++part) Engine::template wait<0>(sums[part]);
        if constexpr (Config::has_ddparams) Engine::template wait<0>(by_tangent_weights);
      }

      JetScale<parts> result_scale = scale;
      if constexpr (!reverses || Config::has_ddparams) sums = true_values(sums, scale), result_scale = {};
      if constexpr (Config::has_ddparams)
        add(sums[1], scaled(scaled(by_tangent_weights, scale[0]), both_rows(exponent)));
      if constexpr (biased) {
        for (int part = 0; part < weight_parts; ++part) add(sums[part], bias_rows<slice>(bias(part)));
      }
      if constexpr (reverses) this->input.pull(rows, first_column, sums, result_scale);
      else this->exit.put(rows, first_column, sums);
    }
    if constexpr (!reverses) this->exit.template finish<threads>();
  }

 private:
  // Shared memory: 128 bytes for reductions, the biases, then a matrix for each piece of the depth.
  static NGPNET_FN float* bias(int part) { return reinterpret_cast<float*>(shared_memory() + 128) + part * slice; }

  static NGPNET_FN Matrix<T, reverses ? slice : piece> weights(int part, int k) {
    return {reinterpret_cast<char*>(bias(2)) + (part * depth + k) * slice * int(sizeof(T))};
  }

  NGPNET_FN void stage(int first_column, int first_summed, int exponent) const {
    const auto stage_part = [&](int part, const auto* params, float factor) {
      for (int k = 0; k < depth; k += piece) {
        if constexpr (reverses)
          stage_weights<Layer, piece, threads>(weights(part, k), params, first_summed + k, first_column, factor);
        else stage_weights<Layer, slice, threads>(weights(part, k), params, first_column, first_summed + k, factor);
      }
      if constexpr (biased) stage_bias<Layer, slice, threads>(bias(part), params, first_column);
    };
    sync_block();
    stage_part(0, this->params, 1.f);
    if constexpr (Config::has_ddparams) stage_part(1, this->ddparams, power_of_two(-exponent));
    Engine::publish();
    sync_block();
  }

  NGPNET_FN JetScale<parts> source_scale(Rows rows) const {
    JetScale<parts> scale = {};
    if constexpr (reverses) {
      for (int part = 0; part < parts; ++part) scale[part] = this->exit.gradients[part].scale(rows);
    } else if constexpr (parts == 2) {
      scale[1] = this->input.tangents.scale(rows);
    }
    return scale;
  }

  NGPNET_FN Fetched fetch(Rows rows, int k) const {
    Fetched x = {};
    if constexpr (reverses) {
      for (int part = 0; part < parts; ++part) x[part] = this->exit.gradients[part].template fetch<piece>(rows, k);
    } else {
      x[0].values = this->input.values.template load<piece>(rows, k);
      if constexpr (parts == 2) x[1] = this->input.tangents.template fetch<piece>(rows, k);
    }
    return x;
  }

  // The blocks of all slices are at about the same rows, so one of them fetches for all.
  NGPNET_FN void prefetch(Rows next) const {
    if (block_index() % slices != 0) return;
    if constexpr (reverses) this->exit.gradients[parts - 1].array.prefetch(next);
    else if constexpr (multiplies) this->input.values.prefetch(next);
    if constexpr (!reverses && Config::Exit::is_head) this->exit.prefetch(next);
    if constexpr (reverses && Config::Input::keeps_signs) this->input.signs.prefetch(next);
  }

  static NGPNET_FN void add(Sums<slice>& to, const Sums<slice>& more) {
    for_each_element<slice>([&](int j, int h, int e) { to.at[j][h][e] += more.at[j][h][e]; });
  }
};

// The weight gradient. A block is one team: it owns an [outs, ins] piece, for its share of the rows.
template <class Config> struct GemmWeights : GemmArguments<Config> {
  using Engine = typename Config::Engine;
  using T = typename Engine::Type;
  using Layer = typename Config::Layer;
  using Team = WarpTeam<Config::threads / 32>;
  static constexpr int parts = Config::parts, outs = Team::rows, ins = Config::slice;
  static constexpr int across = divide_up(Layer::in, ins), pieces = across * divide_up(Layer::out, outs);

  NGPNET_FN void run() const {
    const Team team;
    const int n = this->batch.size(), splits = block_count() / pieces, split = block_index() / pieces;
    const int first_out = block_index() % pieces / across * outs, first_in = block_index() % across * ins;
    const Matrix<T, outs> gradient_matrix = {shared_memory() + 128};
    const Matrix<T, ins> input_matrix = {gradient_matrix.from_row(Team::rows).data};
    WeightGradient<Engine, Team::warps, outs, ins, false, (Layer::bias_offset >= 0)> sums;
    RunningExponent<T> running;

    // Part k of the gradient meets the other part of the input: d^T a, or d^T a' + d'^T a.
    ScaledOperand<T, outs> gradient;
    ScaledOperand<T, ins> input;
    const auto fetch = [&](int first, int part) {
      const Rows rows = team.rows_at(first, n, this->backwards);
      gradient = this->exit.gradients[part].template fetch<outs>(rows, first_out);
      if (part == parts - 1) input = {this->input.values.template load<ins>(rows, first_in)};
      else if constexpr (parts == 2) input = this->input.tangents.template fetch<ins>(rows, first_in);
    };
    const int step = splits * Team::rows;
    if (split * Team::rows < n) fetch(split * Team::rows, 0);

    for (int first = split * Team::rows; first < n; first += step) {
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) {
        const RowScale of_input = part == parts - 1 ? RowScale{} : input.scale();
        const RowScale product = covering(gradient.scale() + of_input, both_rows(lowest_exponent));
        running.cover(team.template greatest_exponent<T>(product, reinterpret_cast<int*>(shared_memory())), sums);
        const int row = team.warp * warp_rows;
        gradient_matrix.from_row(row).template store<Engine::stores_matrices>(
            gradient.under(both_rows(running.value) - of_input));
        input_matrix.from_row(row).template store<Engine::stores_matrices>(part == parts - 1 ? input.values
                                                                                             : input.under(of_input));
        Engine::publish();

        // The next operands arrive while these are multiplied, and the ones after them reach L2.
        if (part + 1 < parts) fetch(first, part + 1);
        else if (first + step < n) fetch(first + step, 0);
        const Rows later = team.rows_at(first + 2 * step, n, this->backwards);
        if (first_in == 0) this->exit.gradients[part].array.template prefetch<outs>(later, first_out);
        if (first_out == 0 && part == 0) this->input.values.template prefetch<ins>(later, first_in);
        team.sync();
        sums.add(team.warp, gradient_matrix, input_matrix);
        if (part == parts - 1) sums.add_bias(team.warp, gradient_matrix);
        sums.wait();
      }
    }

    running.settle(sums, this->found_inf);
    sums.template store<Layer>(team.warp, this->partials + split * Config::partial_floats, first_out, first_in);
  }
};

}  // namespace ngpnet
