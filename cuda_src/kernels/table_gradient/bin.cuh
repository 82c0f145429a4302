// Makes one tile's records for one level, and sorts them by slice in shared memory (see records.cuh).
// It visits the corners twice: to count each slice's records, and then to make each record in its place.
#pragma once

#include "kernels/table_gradient/records.cuh"
#include "tile/integer_sums.cuh"

namespace ngpnet {

template <class Config> struct Bin : Scatter<Config> {
  using Base = Scatter<Config>;
  using Grid = typename Config::Grid;
  using Level = typename Grid::Level;
  using S = typename Base::S;
  using Tiles = BinnedTiles<Config>;
  using Slices = Slicing<Config>;
  using Item = Record<Config>;
  static constexpr int D = Base::D, F = Base::F, threads = Config::threads, sides = Item::sides;
  // A thread takes `per_row` corners of each of R consecutive rows. With many corners, threads share a row.
  static constexpr int R = Config::rows_per_thread, per_row = Tiles::room / threads / R;
  static constexpr int pairs = per_row / sides, row_threads = Config::tile_rows / R;

  Tiles out;

  struct Shared {
    alignas(16) Item sorted[Tiles::room];
    alignas(16) u32 counts[Tiles::n_starts];  // and then each slice's next place
    BlockReduction<threads, Largest> largest;
    u32 exchange[32];
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes);

  NGPNET_FN void run() const {
    // The coarsest level comes last. It is summed first, while its records are still in L2.
    const int n_tiles = divide_up(this->batch.rows, Config::tile_rows), tile = block_count() - 1 - block_index();
    const int l = Config::level(out.first_level + u32(tile) / n_tiles);
    if (l >= this->active_levels) return;
    specialise(Grid::level(l), [&](const Level& level) {
      sort_tile(tile, u32(tile) % n_tiles * Config::tile_rows + thread_index() % row_threads * R, l, level);
    });
  }

 private:
  // A thread's corners of one row.
  struct Row {
    const Level& level;
    Corners<D, S> corners;

    NGPNET_FN Row(const Cell<D, S>& cell, const Level& level)
        : level(level), corners(cell, first_corner() | (Item::splits && primal(cell.weight[0]) > .5f)) {}

    static NGPNET_FN int first_corner() {
      return thread_index() / row_threads * per_row + lane_index() * sides % per_row;
    }

    NGPNET_FN u32 entry(int k) const { return corners.entry(level, Grid::hash, k); }

    // As a record takes it, for corners k and k + 1. The hash flips the same bits in all of a cell's pairs.
    NGPNET_FN u32 flipped(int k) const {
      const u32 bits = level.hashed ? entry(0) ^ entry(1) : entry(k) ^ entry(k + 1);
      return sides == 2 && Slices::can_pair(bits) ? bits : 0;
    }

    // The second corners that need a record of their own, which are rare.
    template <class Visit> NGPNET_FN void for_each_unpaired(const Visit& visit) const {
      bool all_are_pairs = true;
      NGPNET_UNROLL
      for (int k = 0; k < per_row; k += 2) all_are_pairs &= sides == 1 || flipped(k) != 0;
      if (all_are_pairs) return;
      NGPNET_ROLLED
      for (int k = 0; k < per_row; k += 2) {
        if (flipped(k) == 0) visit(k + 1);
      }
    }
  };

  NGPNET_FN void sort_tile(int tile, int first_row, int l, const Level& level) const {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const Slices slices(this->batch.rows);
    const int n = this->batch.size();
    S points[R][D] = {}, gradients[F][R] = {};
    if (first_row < n) {
      this->load_points(first_row, n, points);
      for (int f = 0; f < F; ++f) this->load_gradients(first_row, l, f, gradients[f]);
    }
    clear_words<threads>(shared.counts, slices.count() + 1);
    sync_block();
    const auto count = [&](u32 entry) { return atomic_add(shared.counts + slices.slice_of(entry), 1u); };

    u32 magnitudes[R] = {}, largest = 0;
    NGPNET_UNROLL
    for (int i = 0; i < R; ++i) {
      for (int f = 0; f < F; ++f)
        magnitudes[i] = greatest(magnitudes[i], bits_of(Base::magnitude(gradients[f][i], points[i], level)));
      if (magnitudes[i] == 0) continue;
      const float fault = Base::position_fault(locate<Grid>(points[i], level));
      largest = greatest(largest, greatest(magnitudes[i], magnitude_bits(fault)));
      const Row row(this->cell(first_row + i, points[i], level), level);
      NGPNET_UNROLL
      for (int k = 0; k < per_row; k += sides) count(row.entry(k));
      row.for_each_unpaired([&](int k) { count(row.entry(k)); });
    }
    shared.largest.offer(largest);
    sync_block();
    const int n_records = counts_to_places(shared, slices.count() + 1, out.starts + tile * Tiles::n_starts);
    const float bound = float_from_bits(shared.largest.get());
    const int exponent = greatest(exponent_above(bound) - Item::value_bits, Item::least_exponent);
    if (thread_index() == 0) out.exponents[tile] = is_finite(bound) ? exponent + 127 : Tiles::not_finite;
    if (n_records == 0) return;
    sync_block();

    NGPNET_UNROLL
    for (int i = 0; i < R; ++i) {
      if (magnitudes[i] == 0) continue;
      const Row row(this->cell(first_row + i, points[i], level), level);
      const typename Item::Scale scale(float_from_bits(magnitudes[i]), exponent);
      S scaled[F];
      for (int f = 0; f < F; ++f) scaled[f] = gradients[f][i] * scale.factor;
      const auto put = [&](u32 place, int k, u32 flipped) {
        shared.sorted[place] = {slices.slot_of(row.entry(k)), flipped, scale.is_faint, row.corners, k, scaled};
      };
      u32 places[pairs];
      NGPNET_UNROLL
      for (int k = 0; k < per_row; k += sides) places[k / sides] = count(row.entry(k));
      NGPNET_UNROLL
      for (int k = 0; k < per_row; k += sides) put(places[k / sides], k, row.flipped(k));
      row.for_each_unpaired([&](int k) { put(count(row.entry(k)), k, 0); });
    }
    sync_block();

    using Run = Vector<u32, 4>;
    Run* const to = reinterpret_cast<Run*>(out.records + tile * Tiles::room);
    NGPNET_UNROLL_BY(4)
    for (int i = thread_index(); 4 * i < n_records * Item::n_words; i += threads)
      to[i] = reinterpret_cast<const Run*>(shared.sorted)[i];
  }

  // Replaces each count by the sum of those before it, which also goes to `starts`. Returns the sum of all.
  static NGPNET_FN u32 counts_to_places(Shared& shared, int n_counts, u16* starts) {
    constexpr int per_thread = round_up(divide_up(Tiles::n_starts, threads), 4);
    using Four = Vector<u32, 4>;
    const int first = thread_index() * per_thread;
    Four counts[per_thread / 4];
    u32 own = 0;
    NGPNET_UNROLL
    for (int i = 0; i < per_thread; i += 4) {
      counts[i / 4] = first + i < n_counts ? *reinterpret_cast<const Four*>(shared.counts + first + i) : Four{};
      for (int k = 0; k < 4; ++k) own += counts[i / 4][k];
    }
    Prefix prefix = block_prefix<threads>(own, shared.exchange);
    NGPNET_UNROLL
    for (int i = 0; i < per_thread; i += 4) {
      if (first + i >= n_counts) break;
      Four places;
      for (int k = 0; k < 4; ++k) places[k] = prefix.before, prefix.before += counts[i / 4][k];
      *reinterpret_cast<Four*>(shared.counts + first + i) = places;
      *reinterpret_cast<Vector<u32, 2>*>(starts + first + i) = {places[0] | places[1] << 16,
                                                                places[2] | places[3] << 16};
    }
    return prefix.total;
  }
};

}  // namespace ngpnet
