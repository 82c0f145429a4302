// Products with the grids' Jacobian J, from the slopes that the gather kernel left. A thread takes a row, so a warp
// reads and writes whole lines of each column. Inactive levels have slopes of zero, and need no branch.
#pragma once

#include "kernels/encoding/tables.cuh"

namespace ngpnet {

template <class Encoding, class Visit> NGPNET_FN void for_each_grid(const Visit& visit) {
  Encoding::Steps::for_each([&](auto step) {
    if constexpr (decltype(step)::kind == StepKind::Grid) visit(step);
  });
}

// Slopes that fit a thread's registers are loaded all at once, and then serve both products.
template <class Encoding> constexpr bool slopes_fit = Encoding::parts == 1 && Encoding::slope_width <= 96;

template <class Encoding, bool Held = slopes_fit<Encoding>> struct RowSlopes {
  using T = typename Encoding::Type;
  using S = Scalar<Encoding::parts>;
  using Storage = TiledArray<T, Encoding::slope_width>;
  using Gradients = JetArray<float, Encoding::n_columns, Encoding::parts>;

  NGPNET_FN RowSlopes(const Gathered<Encoding>& gathered, int row) : gathered(gathered), row(row) {
    NGPNET_UNROLL
    for (int i = 0; i < (Held ? Storage::row_words : 0); ++i) words[i] = *gathered.slopes.values.word(row, i);
  }

  // Adds J^T p to `sum`, which is by the grid's own inputs, over every `Stride`-th level from `first_level` on.
  template <class Grid, int Stride = 1> NGPNET_FN void pull(const Gradients& p, S* sum, int first_level = 0) const {
    for_each_level<Grid, Stride>(first_level, [&](int l) {
      NGPNET_UNROLL_BY(Held ? 32 : 8)
      for (int f = 0; f < Grid::n_features; ++f) {
        const S gradient = p.at(row, Grid::column + l * Grid::n_features + f);
        NGPNET_UNROLL
        for (int d = 0; d < Grid::n_inputs; ++d)
          sum[d] = sum[d] + Grid::level(l).scale(d) * gradient * slope<Grid>(l, d, f);
      }
    });
  }

  // Adds all the grids' shares to `dx`, which is by the field's inputs.
  NGPNET_FN void pull_to_inputs(const Inputs<Encoding>& inputs, const Gradients& p, S* dx) const {
    for_each_grid<Encoding>([&](auto grid) {
      using Grid = decltype(grid);
      if constexpr (is_same<typename Grid::Map, Unmapped>) {
        pull<Grid>(p, dx + Grid::first_input);
      } else {
        S sum[Grid::n_inputs] = {};
        pull<Grid>(p, sum);
        inputs.template pull<typename Grid::Map>(row, Grid::first_input, sum,
                                                 [&](int input, S term) { dx[input] = dx[input] + term; });
      }
    });
  }

  // Stores J v as the features' tangents. `v` is a tangent of the field's inputs.
  template <class Grid> NGPNET_FN void push(const Inputs<Encoding>& inputs, const float* v) const {
    constexpr bool is_even = Grid::Level::is_even;
    float moved[Grid::n_inputs];
    inputs.template push<typename Grid::Map>(row, Grid::first_input, v, moved);
    for_each_level<Grid, 1>(0, [&](int l) {
      float tangents[Grid::n_features] = {};
      NGPNET_UNROLL
      for (int f = 0; f < Grid::n_features; ++f) {
        NGPNET_UNROLL
        for (int d = 0; d < Grid::n_inputs; ++d)
          tangents[f] += slope<Grid>(l, d, f) * (is_even ? moved[d] : moved[d] * Grid::level(l).scale(d));
        if (is_even) tangents[f] *= Grid::level(l).scale(0);
      }
      gathered.features.tangents[0].store_row(row, Grid::feature_column + l * Grid::n_features, tangents);
    });
  }

 private:
  const Gathered<Encoding>& gathered;
  const int row;
  u32 words[Held ? greatest(Storage::row_words, 1) : 1];

  template <class Grid> NGPNET_FN S slope(int l, int axis, int feature) const {
    const u32 column = gathered.template slope_column<Grid>(l, axis) + feature,
              word_column = column / Storage::per_word;
    const u32 word = Held ? words[word_column] : *gathered.slopes.values.word(row, word_column);
    float value = float_from_bits(word);
    if constexpr (!is_float<T>) value = column % 2 ? unpack_pair<T>(word)[1] : unpack_pair<T>(word)[0];
    return make_scalar<Encoding::parts>(
        [&](int part) { return part == 0 ? value : gathered.slopes.tangents[part - 1].at(row, column); });
  }

  template <class Grid, int Stride, class Visit> static NGPNET_FN void for_each_level(int first, const Visit& visit) {
    if constexpr (Held) {
      NGPNET_UNROLL
      for (int l = first; l < Grid::n_levels; l += Stride) visit(l);
    } else {
      NGPNET_UNROLL_BY(Grid::n_features <= 8 ? 4 : 1)
      for (int l = first; l < Grid::n_levels; l += Stride) visit(l);
    }
  }
};

// The whole reverse sweep of an encoding that has only grids.
template <class Config> struct GridPullback {
  using Encoding = typename Config::Encoding;
  using Input = typename Encoding::Input;
  Batch batch;
  Inputs<Encoding> inputs;  // only contractions read them
  Gathered<Encoding> gathered;
  typename RowSlopes<Encoding>::Gradients gradients;
  RowMajor<Input, Config::dx_width> dx;
  int output;  // which of a Jacobian's rows to write

  NGPNET_FN void run() const {
    const int row = block_index() * Config::threads + thread_index();
    if (row >= batch.size()) return;
    const RowSlopes<Encoding> slopes(gathered, row);
    Scalar<Encoding::parts> sum[Encoding::n_inputs] = {};
    slopes.pull_to_inputs(inputs, gradients, sum);
    NGPNET_UNROLL
    for (int d = 0; d < Encoding::n_inputs; ++d)
      dx.at(row, output * Encoding::n_inputs + d) = narrow<Input>(highest_order(sum[d]));
  }
};

}  // namespace ngpnet
