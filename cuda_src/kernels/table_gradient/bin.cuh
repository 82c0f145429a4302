// Makes one tile's records for one level, and sorts them by slice in shared memory (see records.cuh).
// It counts each slice's records, and then makes each record in its place.
#pragma once

#include "kernels/table_gradient/tile_share.cuh"
#include "tile/integer_sums.cuh"

namespace ngpnet {

template <class Config> struct Bin : Scatter<Config> {
  using Grid = typename Config::Grid;
  using Level = typename Grid::Level;
  using Tiles = BinnedTiles<Config>;
  using Share = TileShare<Config>;
  using Item = Record<Config>;
  static constexpr int threads = Config::threads;
  // Shared memory may hold fewer records than a tile has room for. Those that are left over belong after
  // the others, so another round sorts them alone.
  static constexpr u32 held = Config::held_records;
  static constexpr bool holds_all = held == Tiles::room;
  static_assert(held * sizeof(Item) % 16 == 0);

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
    const u32 tile = block_count() - 1 - block_index();
    if (level_of(tile) >= this->active_levels) return;
    specialise(Grid::level(level_of(tile)), [&](const Level& level) {
      Round round;
      NGPNET_ROLLED
      do round = sort(tile, level, round);
      while (!holds_all && round.first > 0);
    });
  }

 private:
  struct Round {
    u32 first = 0;     // of the tile's places
    u32 wanted = ~0u;  // a bit for each of the thread's records
  };

  static NGPNET_FN Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
  NGPNET_FN u32 n_tiles() const { return divide_up<u32>(this->batch.rows, Config::tile_rows); }
  NGPNET_FN int level_of(u32 tile) const { return Config::level(out.first_level + tile / n_tiles()); }

  // Returns the next round, or if there is none, one that starts at 0.
  NGPNET_FN Round sort(u32 tile, const Level& level, Round round) const {
    const Slicing<Config> slices(this->batch.rows);
    const auto is_wanted = [&](int number) { return round.wanted >> number & 1; };
    const auto count = [&](int number, u32 entry) {
      return atomic_add(shared().counts + slices.slice_of(entry), is_wanted(number));
    };
    Share share(*this, tile % n_tiles(), level_of(tile));
    if (tile >= Config::tiles_ahead) prefetch(tile - Config::tiles_ahead);
    if (round.first > 0) sync_block();
    clear_words<threads>(shared().counts, round_up(slices.count(), 8u));
    sync_block();

    shared().largest.offer(share.locate(*this, level, count));
    sync_block();
    const u32 n_records = counts_to_places(slices.count());
    const float bound = float_from_bits(shared().largest.get());
    const int exponent = greatest(exponent_above(bound) - Item::value_bits, Item::least_exponent);
    if (thread_index() == 0) out.exponents[tile] = is_finite(bound) ? exponent + 127 : Tiles::not_finite;
    sync_block();

    u32 left_over = 0;
    share.make_records(slices, exponent, count, [&](int number, u32 place, const Item& item) {
      const bool fits = holds_all || place < held;
      if (fits && is_wanted(number)) shared().sorted[place] = item;
      left_over |= u32(!fits) << number;
    });
    if (n_records > 0) {
      copy_out_of_shared<threads>(out.records + (tile * Tiles::room + round.first), shared().sorted,
                                  round_up<u32>(least(n_records, held) * sizeof(Item), 16));
    }
    if (round.first == 0) store_ends(tile, slices.count());
    return {n_records > held ? round.first + held : 0, round.wanted & left_over};
  }

  NGPNET_FN void prefetch(u32 tile) const {
    constexpr int F = Share::F, each = Bin::prefetched_rows;
    NGPNET_ROLLED
    for (int i = thread_index(); i < Config::tile_rows / each * F; i += threads) {
      const int row = tile % n_tiles() * Config::tile_rows + i / F * each;
      if (row < this->batch.rows) this->prefetch_gradients(row, level_of(tile), i % F);
    }
  }

  NGPNET_FN void store_ends(u32 tile, u32 n_slices) const {
    NGPNET_ROLLED
    for (u32 slice = 8 * thread_index(); slice < n_slices; slice += 8 * threads) {
      const auto ends = *reinterpret_cast<const Vector<u32, 8>*>(shared().counts + slice);
      Vector<u32, 4> packed;
      for (int i = 0; i < 4; ++i) packed[i] = ends[2 * i] | ends[2 * i + 1] << 16;
      *reinterpret_cast<Vector<u32, 4>*>(&out.end(tile / n_tiles(), tile % n_tiles(), n_tiles(), slice)) = packed;
    }
  }

  // Replaces each count by the sum of those before it. Returns the sum of all. A barrier must follow.
  static NGPNET_FN u32 counts_to_places(int n_counts) {
    constexpr int per_thread = round_up(divide_up(1 << Config::most_slice_bits, threads), 4);
    using Four = Vector<u32, 4>;
    const int first = thread_index() * per_thread;
    Four counts[per_thread / 4];
    u32 own = 0;
    NGPNET_UNROLL
    for (int i = 0; i < per_thread; i += 4) {
      counts[i / 4] = first + i < n_counts ? *reinterpret_cast<const Four*>(shared().counts + first + i) : Four{};
      for (int k = 0; k < 4; ++k) own += counts[i / 4][k];
    }
    Prefix prefix = block_prefix<threads>(own, shared().exchange, false);
    NGPNET_UNROLL
    for (int i = 0; i < per_thread; i += 4) {
      if (first + i >= n_counts) break;
      Four places;
      for (int k = 0; k < 4; ++k) places[k] = prefix.before, prefix.before += counts[i / 4][k];
      *reinterpret_cast<Four*>(shared().counts + first + i) = places;
    }
    return prefix.total;
  }
};

}  // namespace ngpnet
