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

  static constexpr u32 held = Config::held_records;  // in shared memory; a tile's later ones go straight out

  Tiles out;

  struct Shared {
    alignas(16) Item sorted[held];
    alignas(16) u32 counts[Tiles::n_bands * Tiles::band];  // and then each slice's next place, and at last its end
    BlockReduction<threads, Largest> largest;
    u32 exchange[32];
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes);

  NGPNET_FN void run() const {
    // The coarsest level comes last. It is summed first, while its records are still in L2.
    const u32 tile = block_count() - 1 - block_index(), index = tile / n_tiles();
    const int l = Config::level(out.first_level + index);
    if (l >= this->active_levels) return;
    specialise(Grid::level(l), [&](const Level& level) { sort_tile(tile, l, level); });

    const Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    NGPNET_ROLLED
    for (u32 slice = 8 * thread_index(); slice < Slices(this->batch.rows).count(); slice += 8 * threads) {
      const auto ends = *reinterpret_cast<const Vector<u32, 8>*>(shared.counts + slice);
      Vector<u32, 4> packed;
      for (int i = 0; i < 4; ++i) packed[i] = ends[2 * i] | ends[2 * i + 1] << 16;
      *reinterpret_cast<Vector<u32, 4>*>(&out.end(index, tile % n_tiles(), n_tiles(), slice)) = packed;
    }
  }

 private:
  NGPNET_FN u32 n_tiles() const { return divide_up<u32>(this->batch.rows, Config::tile_rows); }
  static NGPNET_FN int first_row(u32 tile) { return tile * Config::tile_rows + thread_index() % row_threads * R; }

  // A thread's corners of one row, which it keeps from one visit to the next. They come in pairs, or with one
  // side singly.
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
      const int share = threads > row_threads ? thread_index() / row_threads : 0;
      const int first = share * per_row + lane_index() * sides % per_row;
      return {cell, first | (Item::splits && primal(cell.weight[0]) > .5f)};
    }

    NGPNET_FN bool is_paired(int p) const { return sides == 2 && Slices::can_pair(flips[p]); }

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

  NGPNET_FN void prefetch_tile(u32 tile) const {
    const int l = Config::level(out.first_level + tile / n_tiles()), row = first_row(tile % n_tiles());
    for (int f = 0; f < F && row < this->batch.rows; ++f) this->template prefetch_gradients<R>(row, l, f);
  }

  NGPNET_FN void sort_tile(u32 tile, int l, const Level& level) const {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const Slices slices(this->batch.rows);
    const int n = this->batch.size(), first = first_row(tile % n_tiles());
    S points[R][D] = {}, gradients[F][R] = {};
    if (first < n) {
      this->load_points(first, n, points);
      for (int f = 0; f < F; ++f) this->load_gradients(first, l, f, gradients[f]);
    }
    if (tile >= Config::tiles_ahead) prefetch_tile(tile - Config::tiles_ahead);
    clear_words<threads>(shared.counts, round_up(slices.count(), 8u));
    sync_block();
    const auto count = [&](u32 entry) { return atomic_add(shared.counts + slices.slice_of(entry), 1u); };

    Row rows[R];
    u32 magnitudes[R] = {}, largest = 0;
    NGPNET_UNROLL
    for (int i = 0; i < R; ++i) {
      for (int f = 0; f < F; ++f)
        magnitudes[i] = greatest(magnitudes[i], bits_of(Base::magnitude(gradients[f][i], points[i], level)));
      if (magnitudes[i] == 0) continue;
      const float fault = Base::position_fault(locate<Grid>(points[i], level));
      largest = greatest(largest, greatest(magnitudes[i], magnitude_bits(fault)));
      rows[i] = {this->cell(first + i, points[i], level), level};
      NGPNET_UNROLL
      for (const u32 entry : rows[i].entries) count(entry);
      rows[i].for_each_unpaired([&](int, u32 entry) { count(entry); });
    }
    shared.largest.offer(largest);
    sync_block();
    const u32 n_records = counts_to_places(shared, slices.count());
    const float bound = float_from_bits(shared.largest.get());
    const int exponent = greatest(exponent_above(bound) - Item::value_bits, Item::least_exponent);
    if (thread_index() == 0) out.exponents[tile] = is_finite(bound) ? exponent + 127 : Tiles::not_finite;
    sync_block();
    if (n_records == 0) return;

    Item* const records = out.records + tile * Tiles::room;
    NGPNET_UNROLL
    for (int i = 0; i < R; ++i) {
      if (magnitudes[i] == 0) continue;
      const Row& row = rows[i];
      const Corners<D, S> corners = row.corners();
      const typename Item::Scale scale(float_from_bits(magnitudes[i]), exponent);
      S scaled[F];
      for (int f = 0; f < F; ++f) scaled[f] = gradients[f][i] * scale.factor;
      const auto put = [&](u32 place, int k, u32 entry, u32 flipped) {
        const Item item(slices.slot_of(entry), flipped, scale.is_faint, corners, k, scaled);
        if (held == Tiles::room || place < held) shared.sorted[place] = item;
        else item.store(records, place);
      };
      u32 places[pairs];
      NGPNET_UNROLL
      for (int p = 0; p < pairs; ++p) places[p] = count(row.entries[p]);
      NGPNET_UNROLL
      for (int p = 0; p < pairs; ++p) put(places[p], sides * p, row.entries[p], row.is_paired(p) ? row.flips[p] : 0);
      row.for_each_unpaired([&](int k, u32 entry) { put(count(entry), k, entry, 0); });
    }
    copy_out_of_shared<threads>(records, shared.sorted, round_up<u32>(least(n_records, held) * sizeof(Item), 16));
  }

  // Replaces each count by the sum of those before it. Returns the sum of all.
  static NGPNET_FN u32 counts_to_places(Shared& shared, int n_counts) {
    constexpr int per_thread = round_up(divide_up(1 << Config::most_slice_bits, threads), 4);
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
    }
    return prefix.total;
  }
};

}  // namespace ngpnet
