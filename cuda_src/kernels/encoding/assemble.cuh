// An encoding on its own: wherever a segment cannot compute it inline, and for all its derivatives.
// A warp takes 16 rows at a time, and holds their columns in float.
#pragma once

#include "kernels/encoding/encoder.cuh"
#include "kernels/network/head.cuh"
#include "kernels/encoding/slopes.cuh"

namespace ngpnet {

// [part][column][row], in shared memory or, for the widest encodings, in scratch.
template <int Width, int Parts> struct FloatColumns {
  using S = Scalar<Parts>;
  static constexpr int pitch = warp_rows + 1, floats = Parts * Width * pitch;
  float* data;

  NGPNET_FN S get(int row, int column) const {
    return make_scalar<Parts>([&](int part) { return at(part, row, column); });
  }

  NGPNET_FN void set(int row, int column, S value) const {
    for_each_index<Parts>([&](auto part) { at(part.value, row, column) = part_of(value, part.value); });
  }

  template <int First, int Count> NGPNET_FN void fill(float value) const {
    for_each_item<Count>([&](int row, int k) { set(row, First + k, value); });
  }

 private:
  NGPNET_FN float& at(int part, int row, int column) const { return data[(part * Width + column) * pitch + row]; }
};

template <class Config> struct RowwiseKernel {
  using Encoding = typename Config::Encoding;
  using Columns = FloatColumns<Encoding::held_columns, Encoding::parts>;
  static constexpr int warps = Config::threads / 32;
  Batch batch;
  Encoder<Encoding> encoder;
  float* spill;  // the warps' columns, if they are not in shared memory

  template <class Visit> NGPNET_FN void for_each_warp_of_rows(const Visit& visit) const {
    const int warp = thread_index() / 32, n = batch.size(), first = block_index() * warps + warp;
    const Columns columns = {Config::spills ? spill + i64(first) * Columns::floats
                                            : reinterpret_cast<float*>(shared_memory()) + warp * Columns::floats};
    for (Rows rows = {first * warp_rows, n}; rows.any(); rows.first += block_count() * warps * warp_rows) {
      visit(rows, columns);
      sync_warp();
    }
  }
};

// Hands the encoding to `exit`: the boundary before a network, or the head of a bare encoding. A head that does not
// need the values, after an encoding or a wide layer, only passes dy on.
// With `copies_features`, the gathered features are the encoding already, and with `copies_inputs` the inputs are.
template <class Config> struct Assemble : RowwiseKernel<Config> {
  using Encoding = typename Config::Encoding;
  static constexpr int width = Config::width, piece = least<int>(round_up(width, 16), Config::most_columns);
  typename Config::Exit exit;

  NGPNET_FN void run() {
    this->for_each_warp_of_rows([&](Rows rows, auto columns) {
      if constexpr (Config::evaluates) this->encoder.run(rows, columns);
      NGPNET_ROLLED
      for (int first = 0; first < width; first += piece) {
        Jet<Sums<piece>, Encoding::parts> values;
        if constexpr (Config::copies_features) {
          const auto& features = this->encoder.gathered.features;
          values[0] = to_sums(features.values.template load<piece>(rows, first));
          NGPNET_UNROLL
          for (int part = 1; part < Encoding::parts; ++part)
            values[part] = to_sums(features.tangents[part - 1].template load<piece>(rows, first));
        } else if constexpr (Config::copies_inputs) {
          using Input = typename Encoding::Input;
          const auto& inputs = this->encoder.inputs;
          values[0] =
              to_sums(PaddedInput<Input, Encoding::n_inputs, 1>{inputs.x.data}.template load<piece>(rows, first));
          if constexpr (Encoding::parts == 2)
            values[1] = Encoding::has_ddx ? inputs.ddx.template load<piece>(rows, first) : Sums<piece>{};
        } else {
          assign(values, [&](int j, int h, int e) {
            const int column = first + column_of_lane(j, e);
            const bool known = Config::evaluates && column < width;
            return known ? columns.get(rows.of_lane(h) - rows.first, column) : Scalar<Encoding::parts>(0.f);
          });
        }
        exit.put(rows, first, values);
      }
    });
    exit.template finish<Config::threads>();
  }
};

// The encoding's reverse sweep. It extends `gradients` from the result's columns to those of the
// reductions' operands, where the grids' sums find them, and writes dx if that is wanted.
template <class Config> struct Pullback : RowwiseKernel<Config> {
  using Encoding = typename Config::Encoding;
  using Steps = typename Encoding::Steps;
  using Input = typename Encoding::Input;
  using S = Scalar<Encoding::parts>;
  JetArray<float, Encoding::n_columns, Encoding::parts> gradients;
  RowMajor<Input, Config::dx_width> dx;
  int output;  // which of a Jacobian's rows to write

  NGPNET_FN void run() const {
    this->for_each_warp_of_rows([&](Rows rows, auto columns) {
      if constexpr (Config::evaluates) this->encoder.run(rows, columns);
      if constexpr (Config::wants_dx && !Config::inputs_are_partitioned) {
        for_each_item<Encoding::n_inputs>([&](int row, int input) {
          if (rows.first + row < rows.n) dx_at(rows.first + row, input) = {};
        });
      }
      for_each_index<Steps::size>([&](auto i) {
        using Step = typename Steps::template At<Steps::size - 1 - decltype(i)::value>;
        sync_warp();
        if constexpr (Step::kind == StepKind::Reduction) through_reduction<Step>(rows, columns);
        if constexpr (Step::kind == StepKind::Formula && Config::wants_dx) through_formula<Step>(rows);
        if constexpr (Step::kind == StepKind::Grid && Config::wants_dx) through_grid<Step>(rows);
      });
    });
  }

 private:
  NGPNET_FN Input& dx_at(int row, int input) const { return dx.at(row, output * Encoding::n_inputs + input); }

  NGPNET_FN void deliver(int row, int input, float gradient) const {
    dx_at(row, input) = narrow<Input>(gradient + (Config::inputs_are_partitioned ? 0.f : widen(dx_at(row, input))));
  }

  template <class Step, class Columns> NGPNET_FN void through_reduction(Rows rows, const Columns& columns) const {
    for_each_item_by_column<Step::width>([&](int row, int k) {
      const S by_result = gradients.at(rows.first + row, Step::column + k);
      S operands[Step::n_operands];
      for (int i = 0; Step::product && i < Step::n_operands; ++i) {
        operands[i] = this->encoder.template operand<Step>(rows, columns, row, i, k);
      }
      for (int i = 0; i < Step::n_operands; ++i) {
        S gradient[1] = {by_result};
        for (int other = 0; Step::product && other < Step::n_operands; ++other) {
          if (other != i) gradient[0] = gradient[0] * operands[other];
        }
        gradients.store_row(rows.first + row, Step::operand(i) + k, gradient);
      }
    });
  }

  template <class Step> NGPNET_FN void through_formula(Rows rows) const {
    FormulaItems<Step>::for_each_in_reverse_sweep([&](int row, int item) {
      if ((row += rows.first) >= rows.n) return;
      FormulaItems<Step>::pull(
          this->encoder.inputs, row, item, [&](int column) { return gradients.at(row, column); },
          [&](int input, S term) { deliver(row, input, highest_order(term)); });
    });
  }

  // The two halves of the warp take alternate levels.
  template <class Grid> NGPNET_FN void through_grid(Rows rows) const {
    const int row = rows.first + lane_index() % warp_rows;
    S sum[Grid::n_inputs] = {};
    RowSlopes<Encoding, false>(this->encoder.gathered, row)
        .template pull<Grid, 2>(gradients, sum, lane_index() / warp_rows);
    const auto add = [&](int input, S term) {
      const float total = sum_over_lanes<warp_rows>(highest_order(term));
      if (lane_index() < warp_rows && row < rows.n) deliver(row, input, total);
    };
    this->encoder.inputs.template pull<typename Grid::Map>(rows.clamp(row), Grid::first_input, sum, add);
  }
};

}  // namespace ngpnet
