// Sums one slice's records from all tiles (see records.cuh), and hands the finished gradient to the sink.
//
// Sums are kept for *groups* of parameters: four, or all of a wider entry's. Where shared memory cannot hold
// all of a slice's groups, it holds those that the batch touches, by their rank. The planner sizes slices so
// that these usually fit; otherwise it reads the records several times.
#pragma once

#include "kernels/sinks.cuh"
#include "kernels/table_gradient/slice_records.cuh"
#include "tile/integer_sums.cuh"
#include "tile/ranked_set.cuh"

namespace ngpnet {

template <class Config> struct SumBinned {
  using Grid = typename Config::Grid;
  using Records = SliceRecords<Config>;
  using Reader = typename Records::Reader;
  using Item = Record<Config>;
  static constexpr int F = Grid::n_features, threads = Config::threads;
  static constexpr u32 group_size = greatest(F, 4), group_slots = group_size / F, quads = group_size / 4;
  static constexpr u32 capacity = Config::capacity, n_sums = capacity * group_size;
  using Sums = Choose<Config::floating, FloatingSums<threads, n_sums>, WideSums<threads, n_sums>>;

  Batch batch;
  int active_levels;
  BinnedTiles<Config> in;
  typename Config::Sink sink;

  struct Shared {
    Sums sums;
    typename Records::Shared records;
    RankedSet<threads, Config::most_groups> touched;
    Choose<(Config::most_groups > 1 << 16), u32, u16> by_rank[capacity];
    u32 exchange[32];
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes);

  NGPNET_FN void run() const {
    const Slicing<Config> slices(batch.rows);
    // Neighbouring blocks take one level's slices, or where the config `mixes_levels`, one slice of each level.
    const u32 n_levels = block_count() >> slices.bits;
    const int index = Config::mixes_levels ? block_index() % n_levels : block_index() >> slices.bits;
    const u32 slice = Config::mixes_levels ? block_index() / n_levels : block_index() & (slices.count() - 1);
    const int l = Config::level(in.first_level + index);
    const int n_tiles = divide_up<u32>(batch.rows, Config::tile_rows);
    const Records records(in, index, l < active_levels ? n_tiles : 0, slice, shared().records, shared().exchange);
    if (records.count == 0 && !sink.open().wants_zeros()) return;
    const auto& level = Grid::level(l);
    const u32 n_groups = slices.n_slots(level.size) * F / group_size;
    const bool ranks = Config::most_groups > capacity && n_groups > capacity;
    if (ranks) shared().touched.clear(n_groups);
    shared().sums.clear((ranks ? least(Item::sides * records.count, capacity) : n_groups) * group_size);
    sync_block();
    const u32 greatest_exponent = Config::floating ? 0 : shared().records.exponent.get();
    const Worker worker = {*this, level, slices, slice, n_groups, greatest_exponent, records};
    if (ranks) worker.sum_touched_groups();
    else worker.sum_all_groups();
  }

 private:
  static NGPNET_FN Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

  struct Delivery {
    u32 group;
    Quad gradient;
    bool comes_later;  // since the block does not hold its sums yet
  };

  struct Worker {
    const SumBinned& kernel;
    const typename Grid::Level& level;
    Slicing<Config> slices;
    u32 slice, n_groups, greatest_exponent;
    const Records& records;

    NGPNET_FN void sum_all_groups() const {
      add_records(Reader(records), [](u32 slot) { return slot; }, [](u32) { return true; });
      deliver(n_groups, [&](u32 group, u32 quad) { return Delivery{group, totals(group * quads + quad)}; });
    }

    NGPNET_FN void sum_touched_groups() const {
      const auto& touched = shared().touched;
      const bool wants_zeros = kernel.sink.open().wants_zeros();
      u32 first = 0, n_touched = 0;
      NGPNET_ROLLED
      do {
        const Reader reader(records);
        if (first == 0) n_touched = rank_touched_groups(reader);
        const u32 n_held = least(n_touched - first, capacity);
        // Zeros go out among the first sums, or most sectors of memory would be written twice.
        const bool with_zeros = wants_zeros && first == 0;
        sync_block();
        if (first > 0) shared().sums.clear(n_held * group_size), sync_block();
        if (!with_zeros) {
          touched.for_each_member(n_groups, [&](u32 rank, u32 group) {
            if (rank - first < capacity) shared().by_rank[rank - first] = group;
          });
        }
        add_records(
            reader,
            [&](u32 slot) { return (touched.rank(slot / group_slots) - first) * group_slots + slot % group_slots; },
            [](u32 place) { return place < capacity * group_slots; });
        if (with_zeros) deliver_among_zeros(n_held);
        else deliver(n_held, [&](u32 i, u32 quad) { return Delivery{shared().by_rank[i], totals(i * quads + quad)}; });
      } while ((first += capacity) < n_touched);
    }

    // Few lanes would have a sum to convert, so each quad of totals first takes the place of its sums.
    NGPNET_FN void deliver_among_zeros(u32 n_held) const {
      Quad* const converted = reinterpret_cast<Quad*>(&shared().sums);
      NGPNET_ROLLED
      for (u32 i = thread_index(); i < n_held * quads; i += threads) converted[i] = totals(i);
      sync_block();
      deliver(n_groups, [&](u32 group, u32 quad) {
        const bool is_touched = shared().touched.contains(group);
        const u32 rank = shared().touched.rank(group);
        const bool is_held = is_touched && rank < capacity;
        return Delivery{group, is_held ? converted[rank * quads + quad] : Quad{}, is_touched && !is_held};
      });
    }

    // A warp calls this when it has added its records. Any earlier, and L2 would lose the lines before their use.
    NGPNET_FN void prefetch_slice() const {
      constexpr u32 line = 32;  // parameters
      const auto writer = kernel.sink.open();
      for (u32 i = line * thread_index(); i < n_groups * group_size; i += line * threads) {
        const u32 param = slices.entry_at(slice, i / F) * F;
        if (param < level.size * F) writer.prefetch(level.offset + param);
      }
    }

    NGPNET_FN u32 rank_touched_groups(const Reader& reader) const {
      reader.for_each([&](const Item& item, u32) {
        const u32 first = item.slot() / group_slots, other = (item.slot() ^ item.flipped()) / group_slots;
        shared().touched.insert(first);
        if (other != first) shared().touched.insert(other);
      });
      sync_block();
      return shared().touched.count_members(n_groups, shared().exchange);
    }

    // The brightest tile's values are multiplied by 2 to this power: the most at which no sum can overflow.
    NGPNET_FN int shift() const {
      if constexpr (Config::floating) return 0;
      else
        return least(Sums::total_bits - 1 - bits_to_count(greatest(records.count, 1u)), Sums::value_bits) -
               Item::value_bits;
    }

    template <class PlaceOf, class IsHeld>
    NGPNET_FN void add_records(const Reader& reader, const PlaceOf& place_of, const IsHeld& is_held) const {
      const int offset = shift() - greatest_exponent;
      int sweep = 0;
      shared().sums.accumulate([&](const auto& add) {
        reader.for_each([&](const Item& item, u32 exponent) {
          const float factor = Config::floating ? 1.f : power_of_two(offset + exponent);
          item.for_each_corner(factor, [&](u32 slot, u32 order, const Vector<float, F>& values) {
            const u32 place = place_of(slot);
            if (is_held(place)) add(place * F + order, values);
          });
        });
        if (++sweep == Sums::sweeps && n_groups <= capacity && records.count >= n_groups) prefetch_slice();
      });
    }

    // Of one quad of the sums. A tile's `not_finite` makes every total NaN or infinite.
    NGPNET_FN Quad totals(u32 quad) const {
      const float unit = power_of_two(-shift()), scale = float_from_bits(greatest_exponent << 23);
      Quad gradient = shared().sums.four_totals(4 * quad);
      for (int k = 0; k < (Config::floating ? 0 : 4); ++k) gradient[k] = gradient[k] * unit * scale;
      return gradient;
    }

    // Hands the sink take(i, quad) for each quad of `count` groups.
    template <class Take> NGPNET_FN void deliver(u32 count, const Take& take) const {
      const auto writer = kernel.sink.open();
      const u32 offset = level.offset, n_params = level.size * F;
      const u32 own = thread_index() / quads, quad = thread_index() % quads;
      // An `or` shows the compiler that a thread's groups all have the same low bits.
      static_assert(threads % quads == 0 && (threads & (threads - 1)) == 0);
      NGPNET_ROLLED
      for (u32 first = 0; (first | own) < count; first += threads / quads) {
        const Delivery taken = take(first | own, quad);
        const u32 param = slices.entry_at(slice, taken.group * group_slots) * F + 4 * quad;
        if (!taken.comes_later && param < n_params) writer.put(offset + param, taken.gradient, n_params - param);
      }
    }
  };
};

}  // namespace ngpnet
