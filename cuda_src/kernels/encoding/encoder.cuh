// Runs an encoding's steps for a warp's 16 rows. Steps are generated structs, in `Config::Steps`.
//
// `Columns` is where the results go: `set(row, column, value)` for a row in [0, 16), `fill(column,
// width, value)` by the whole warp, `get` for reductions, and `set_run` for grids gathered on the spot.
#pragma once

#include "kernels/encoding/tables.cuh"
#include "math/encodings.cuh"

namespace ngpnet {

// Spreads a [16, Count] array over the warp, and calls visit(row, i) for each element.
template <int Count, class Visit> NGPNET_FN void for_each_item(const Visit& visit) {
  NGPNET_UNROLL_BY(8)
  for (int k = 0; k < divide_up(warp_rows * Count, 32); ++k) {
    const u32 item = 32 * k + lane_index();
    if (Count % 2 == 0 || item < warp_rows * Count) visit(item / Count, item % Count);
  }
}

// Likewise, but neighbouring lanes take neighbouring rows, as they lie in a `TiledArray`.
template <int Count, class Visit> NGPNET_FN void for_each_item_by_column(const Visit& visit) {
  NGPNET_UNROLL_BY(8)
  for (int first = 0; first < Count; first += 2) {
    const int i = first + lane_index() / warp_rows;
    if (Count % 2 == 0 || i < Count) visit(lane_index() % warp_rows, i);
  }
}

template <class Step> struct FormulaItems {
  using Map = typename Step::Map;
  static constexpr FormulaKind kind = Step::formula().kind;
  static constexpr int inputs = inputs_per_item(kind), count = Step::formula().n_inputs / inputs;
  static constexpr int outputs = Step::formula().width / count;
  static NGPNET_FN int first_input(int item) { return Step::formula().first_input + item * inputs; }
  static NGPNET_FN int column(int item) { return Step::formula().column + item * outputs; }

  // Calls visit(row, item) for the reverse sweep. Items that add to the same input of the field take turns in one lane.
  template <class Visit> static NGPNET_FN void for_each_in_reverse_sweep(const Visit& visit) {
    if constexpr (Step::is_one_to_one) {
      for_each_item<count>(visit);
    } else if (lane_index() < warp_rows) {
      NGPNET_ROLLED
      for (int item = 0; item < count; ++item) visit(lane_index(), item);
    }
  }

  // Calls add(input, term) for the item's share of the input gradient. gradient(c) is by the encoding's column c.
  template <class Source, class Gradient, class Add>
  static NGPNET_FN void pull(const Source& source, int row, int item, const Gradient& gradient, const Add& add) {
    typename Source::S x[inputs];
    source.template load<Map>(row, first_input(item), x);
    const auto by_output = [&](int k) { return gradient(column(item) + k); };
    NGPNET_ROLLED
    for (int axis = 0; axis < inputs; ++axis) {
      const typename Source::S by_axis[] = {item_input_gradient<kind>(Step::formula(), x, axis, by_output)};
      source.template pull<Map>(row, first_input(item) + axis, by_axis, add);
    }
  }
};

template <class Config> struct Encoder {
  using S = Scalar<Config::parts>;
  int active_levels;
  Inputs<Config> inputs;
  Tables<typename Config::Param, Config::parts, Config::has_ddparams> tables;
  Gathered<Config> gathered;

  template <class Columns> NGPNET_FN void run(Rows rows, const Columns& columns) const {
    Config::Steps::for_each([&](auto step) {
      using Step = decltype(step);
      if constexpr (Step::kind == StepKind::Fill) fill<Step>(columns);
      if constexpr (Step::kind == StepKind::Formula) evaluate<Step>(rows, columns);
      if constexpr (Step::kind == StepKind::Reduction) reduce<Step>(rows, columns);
      if constexpr (Step::kind == StepKind::Grid) {
        if constexpr (Config::gathers) gather<Step>(rows, columns);
        else if constexpr (Step::column < Config::held_columns) copy_gathered<Step>(rows, columns);
      }
    });
    sync_warp();
  }

  // Column k of a reduction's operand i. One that is not held is a run of gathered features, and then zeros.
  template <class Step, class Columns>
  NGPNET_FN S operand(Rows rows, const Columns& columns, int row, int i, int k) const {
    if constexpr (Config::held_columns == Config::n_columns) return columns.get(row, Step::operand(i) + k);
    else if (Step::n_gathered < Step::width && k >= Step::n_gathered) return 0.f;
    else return gathered.features.at(rows.first + row, Step::operand_feature(i) + k);
  }

 private:
  template <class Step, class Columns> NGPNET_FN void fill(const Columns& columns) const {
    if constexpr (Step::column < Config::held_columns) columns.template fill<Step::column, Step::width>(Step::value);
  }

  template <class Step, class Columns> NGPNET_FN void evaluate(Rows rows, const Columns& columns) const {
    using Items = FormulaItems<Step>;
    if constexpr (is_sparse(Items::kind)) {
      columns.template fill<Step::formula().column, Step::formula().width>(0.f);
      sync_warp();
    }
    if constexpr (Items::kind == FormulaKind::Identity && Items::count >= 24 && Step::Map::is_affine)
      return copy_inputs<Step>(rows, columns);
    for_each_item<Items::count>([&](int row, int item) {
      S x[Items::inputs];
      inputs.template load<typename Step::Map>(rows.clamp(rows.first + row), Items::first_input(item), x);
      encode_item<Items::kind>(Step::formula(), x,
                               [&](int k, S value) { columns.set(row, Items::column(item) + k, value); });
    });
  }

  // With many inputs, an Identity is bound by its loads. A lane takes one input, of all rows at once.
  template <class Step, class Columns> NGPNET_FN void copy_inputs(Rows rows, const Columns& columns) const {
    using Items = FormulaItems<Step>;
    NGPNET_UNROLL_BY(Config::parts == 1 ? 5 : 2)
    for (int first = 0; first < Items::count; first += 32) {
      const int item = first + lane_index(), input = Items::first_input(least(item, Items::count - 1));
      S x[warp_rows][1];
      NGPNET_UNROLL
      for (int row = 0; row < warp_rows; ++row)
        inputs.template load<typename Step::Map>(rows.clamp(rows.first + row), input, x[row]);
      NGPNET_UNROLL
      for (int row = 0; row < warp_rows; ++row) {
        encode_item<Items::kind>(Step::formula(), x[row], [&](int, S value) {
          if (item < Items::count) columns.set(row, Items::column(item), value);
        });
      }
    }
  }

  template <class Step, class Columns> NGPNET_FN void reduce(Rows rows, const Columns& columns) const {
    sync_warp();
    for_each_item_by_column<Step::width>([&](int row, int k) {
      S total = operand<Step>(rows, columns, row, 0, k);
      for (int i = 1; i < Step::n_operands; ++i) {
        const S next = operand<Step>(rows, columns, row, i, k);
        total = Step::product ? total * next : total + next;
      }
      columns.set(row, Step::column + k, total);
    });
  }

  template <class Grid, class Columns> NGPNET_FN void copy_gathered(Rows rows, const Columns& columns) const {
    const int row = lane_index() % warp_rows, first = rows.readable().first;
    NGPNET_UNROLL_BY(8)
    for (int k = lane_index() / warp_rows; k < Grid::n_levels * Grid::n_features; k += 2) {
      columns.set(row, Grid::column + k, gathered.features.at(first + row, Grid::feature_column + k));
    }
  }

  // The usual call has its levels compiled in, and all their loads in flight together.
  template <class Grid, class Columns> NGPNET_FN void gather(Rows rows, const Columns& columns) const {
    using T = typename Config::Type;
    const int row = lane_index() / 2;
    S point[Grid::n_inputs];
    inputs.template load<typename Grid::Map>(rows.clamp(rows.first + row), Grid::first_input, point);
    const auto put = [&](int l, const S(&features)[Grid::n_features]) {
      if (lane_index() % 2 == 0) columns.set_run(row, Grid::column + l * Grid::n_features, features);
    };
    if (active_levels >= Grid::n_levels && tables.template is_aligned<Grid>()) {
      NGPNET_UNROLL
      for (int l = 0; l < Grid::n_levels; ++l) {
        put(l, tables.template gather_by_lane_pair<Grid, T, true, false>(point, Grid::level(l)).value);
      }
    } else {
      NGPNET_ROLLED
      for (int l = 0; l < Grid::n_levels; ++l) {
        Features<Grid::n_inputs, Grid::n_features, S> features = {};
        if (l < active_levels)
          features = tables.template gather_by_lane_pair<Grid, T, false, false>(point, Grid::level(l));
        put(l, features.value);
      }
    }
  }
};

}  // namespace ngpnet
