// Makes one tile's records for one level, and sorts them by slice in shared memory (see records.cuh).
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
    alignas(16) u32 counts[Tiles::n_starts];  // and then each slice's first place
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
  // A record that waits for the tile's counts.
  struct Ranked {
    u32 words[Item::n_words];
    u32 slice_and_rank;  // 16 bits each; the rank is among the slice's records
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

    u32 magnitudes[R] = {}, largest = 0;
    NGPNET_UNROLL
    for (int i = 0; i < R; ++i) {
      for (int f = 0; f < F; ++f)
        magnitudes[i] = greatest(magnitudes[i], bits_of(Base::magnitude(gradients[f][i], points[i], level)));
      const float fault = Base::position_fault(locate<Grid>(points[i], level));
      if (magnitudes[i] != 0) largest = greatest(largest, greatest(magnitudes[i], magnitude_bits(fault)));
    }
    const float bound = float_from_bits(block_max<threads>(largest, shared.exchange));
    const int exponent = greatest(exponent_above(bound) - Item::value_bits, Item::least_exponent);
    if (thread_index() == 0) out.exponents[tile] = is_finite(bound) ? exponent + 127 : Tiles::not_finite;

    // Second corners that need a record of their own are rare, and wait in local memory.
    Ranked usual[R][pairs], unpaired[R * pairs];
    int n_unpaired = 0;
    const int swapped = thread_index() / row_threads * per_row + lane_index() * sides % per_row;
    NGPNET_UNROLL
    for (int i = 0; i < R; ++i) {
      if (magnitudes[i] == 0) continue;
      const Cell<D, S> cell = this->cell(first_row + i, points[i], level);
      const Corners<D, S> corners(cell, swapped | (Item::splits && primal(cell.weight[0]) > .5f));
      const typename Item::Scale scale(float_from_bits(magnitudes[i]), exponent);
      S scaled[F];
      for (int f = 0; f < F; ++f) scaled[f] = gradients[f][i] * scale.factor;

      const auto entry = [&](int k) { return corners.entry(level, Grid::hash, k); };
      // The hash flips the same bits in all of a cell's pairs.
      const auto flipped = [&](int k) {
        const u32 bits = level.hashed ? entry(0) ^ entry(1) : entry(k) ^ entry(k + 1);
        return sides == 2 && Slices::can_pair(bits) ? bits : 0;
      };
      const auto rank = [&](int k, u32 flipped) {
        const u32 slice = slices.slice_of(entry(k));
        const Item record(slices.slot_of(entry(k)), flipped, scale.is_faint, corners, k, scaled);
        Ranked ranked;
        for (int w = 0; w < Item::n_words; ++w) ranked.words[w] = record.words[w];
        ranked.slice_and_rank = slice << 16 | atomic_add(shared.counts + slice, 1u);
        return ranked;
      };
      bool all_are_pairs = true;
      NGPNET_UNROLL
      for (int k = 0; k < per_row; k += sides)
        usual[i][k / sides] = rank(k, flipped(k)), all_are_pairs &= flipped(k) != 0;
      if (sides == 1 || all_are_pairs) continue;
      NGPNET_ROLLED
      for (int k = 0; k < per_row; k += 2) {
        if (flipped(k) == 0) unpaired[n_unpaired++] = rank(k + 1, 0);
      }
    }
    // The first of them come back while the block counts.
    Ranked waiting[pairs];
    const auto recall = [&](int first) {
      if (first >= n_unpaired) return;
      NGPNET_UNROLL
      for (int k = 0; k < pairs; ++k) waiting[k] = unpaired[least(first + k, n_unpaired - 1)];
    };
    recall(0);
    sync_block();
    const int n_records = counts_to_places(shared, slices.count() + 1, out.starts + tile * Tiles::n_starts);
    sync_block();

    const auto put = [&](const Ranked& ranked) {
      Item record;
      for (int w = 0; w < Item::n_words; ++w) record.words[w] = ranked.words[w];
      shared.sorted[shared.counts[ranked.slice_and_rank >> 16] + (ranked.slice_and_rank & 0xffff)] = record;
    };
    NGPNET_UNROLL
    for (int i = 0; i < R; ++i) {
      if (magnitudes[i] == 0) continue;
      NGPNET_UNROLL
      for (int k = 0; k < pairs; ++k) put(usual[i][k]);
    }
    NGPNET_ROLLED
    for (int first = 0; first < n_unpaired; recall(first += pairs)) {
      NGPNET_UNROLL
      for (int k = 0; k < pairs; ++k) put(waiting[k]);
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
