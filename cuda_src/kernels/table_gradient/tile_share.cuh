// What one thread of `Bin` makes records of: `per_row` corners of each of R consecutive rows, at one level. With many
// corners, threads share a row.
#pragma once

#include "kernels/table_gradient/records.cuh"

namespace ngpnet {

template <class Config> struct TileShare {
  using Source = Scatter<Config>;
  using Grid = typename Config::Grid;
  using Level = typename Grid::Level;
  using S = typename Source::S;
  using Item = Record<Config>;
  static constexpr int D = Source::D, F = Source::F, R = Config::rows_per_thread, sides = Item::sides;
  static constexpr int per_row = BinnedTiles<Config>::room / Config::threads / R, pairs = per_row / sides;
  static constexpr int row_threads = Config::tile_rows / R;
  static_assert(R * per_row <= 32);

  // Its corners come in pairs, or with one side singly.
  struct Row {
    Cell<D, S> cell;
    u32 entries[pairs];  // of each pair's first corner
    u32 flips[pairs];    // the bits in which the second's differs

    Row() = default;

    NGPNET_FN Row(const Cell<D, S>& cell, const Level& level) : cell(cell) {
      const auto entry = [&](int k) { return corners().entry(level, Grid::hash, k); };
      NGPNET_UNROLL
      for (int p = 0; p < pairs; ++p) {
        entries[p] = entry(sides * p);
        // The hash flips the same bits in all of a cell's pairs.
        flips[p] = level.hashed && p > 0 ? flips[0] : entries[p] ^ entry(sides * p + 1);
      }
    }

    NGPNET_FN Corners<D, S> corners() const {
      const int first = thread_index() / row_threads * per_row + lane_index() * sides % per_row;
      return {cell, first | (Item::splits && primal(cell.weight[0]) > .5f)};
    }

    NGPNET_FN bool is_paired(int p) const { return sides == 2 && Slicing<Config>::can_pair(flips[p]); }

    // Calls visit(k, entry) for the second corners that need a record of their own, which are rare.
    template <class Visit> NGPNET_FN void for_each_unpaired(const Visit& visit) const {
      bool all_are_paired = true;
      NGPNET_UNROLL
      for (int p = 0; p < pairs; ++p) all_are_paired &= is_paired(p);
      if (sides == 1 || all_are_paired) return;
      NGPNET_UNROLL
      for (int p = 0; p < pairs; ++p) {
        if (!is_paired(p)) visit(2 * p + 1, entries[p] ^ flips[p]);
      }
    }
  };

  int first;
  S points[R][D] = {}, gradients[F][R] = {};
  // From `locate` on:
  u32 magnitudes[R] = {};
  Row rows[R] = {};  // those whose magnitude is not 0

  // Only starts the loads.
  NGPNET_FN TileShare(const Source& source, u32 tile, int l)
      : first(tile * Config::tile_rows + thread_index() % row_threads * R) {
    const int n = source.batch.size();
    if (first >= n) return;
    source.load_points(first, n, points);
    for (int f = 0; f < F; ++f) source.load_gradients(first, l, f, gradients[f]);
  }

  // Calls visit(number, entry) for each record; their numbers are below 32. Returns the bits of the largest magnitude,
  // or of a NaN for a faulty position.
  template <class Visit> NGPNET_FN u32 locate(const Source& source, const Level& level, const Visit& visit) {
    u32 largest = 0;
    NGPNET_UNROLL
    for (int i = 0; i < R; ++i) {
      for (int f = 0; f < F; ++f)
        magnitudes[i] = greatest(magnitudes[i], bits_of(Source::magnitude(gradients[f][i], points[i], level)));
      if (magnitudes[i] == 0) continue;
      const float fault = Source::position_fault(ngpnet::locate<Grid>(points[i], level));
      largest = greatest(largest, greatest(magnitudes[i], magnitude_bits(fault)));
      rows[i] = {source.cell(first + i, points[i], level), level};
      NGPNET_UNROLL
      for (int p = 0; p < pairs; ++p) visit(i * per_row + sides * p, rows[i].entries[p]);
      rows[i].for_each_unpaired([&](int k, u32 entry) { visit(i * per_row + k, entry); });
    }
    return largest;
  }

  // Calls put(number, take_place(number, entry), record) for each record.
  template <class TakePlace, class Put>
  NGPNET_FN void make_records(Slicing<Config> slices, int exponent, const TakePlace& take_place, const Put& put) const {
    NGPNET_UNROLL
    for (int i = 0; i < R; ++i) {
      if (magnitudes[i] == 0) continue;
      const Row& row = rows[i];
      const Corners<D, S> corners = row.corners();
      const typename Item::Scale scale(float_from_bits(magnitudes[i]), exponent);
      S scaled[F];
      for (int f = 0; f < F; ++f) scaled[f] = gradients[f][i] * scale.factor;
      const auto make = [&](u32 place, int k, u32 entry, u32 flipped) {
        put(i * per_row + k, place, Item(slices.slot_of(entry), flipped, scale.is_faint, corners, k, scaled));
      };
      u32 places[pairs];
      NGPNET_UNROLL
      for (int p = 0; p < pairs; ++p) places[p] = take_place(i * per_row + sides * p, row.entries[p]);
      NGPNET_UNROLL
      for (int p = 0; p < pairs; ++p) make(places[p], sides * p, row.entries[p], row.is_paired(p) ? row.flips[p] : 0);
      row.for_each_unpaired([&](int k, u32 entry) { make(take_place(i * per_row + k, entry), k, entry, 0); });
    }
  }
};

}  // namespace ngpnet
