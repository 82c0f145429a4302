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
    const int index = block_index() >> slices.bits, l = Config::level(in.first_level + index);
    const int n_tiles = divide_up<u32>(batch.rows, Config::tile_rows);
    const u32 slice = block_index() & (slices.count() - 1);
    const Records records(in, index * n_tiles, l < active_levels ? n_tiles : 0, slice, shared().records,
                          shared().exchange);
    if (records.count == 0 && !sink.open().wants_zeros()) return;
    const auto& level = Grid::level(l);
    Worker worker = {*this, level, slices, slice, slices.n_slots(level.size) * F / group_size, records};
    if (Config::most_groups > capacity && worker.n_groups > capacity) worker.sum_touched_groups();
    else worker.sum_all_groups();
  }

 private:
  static NGPNET_FN Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

  struct Worker {
    const SumBinned& kernel;
    const typename Grid::Level& level;
    Slicing<Config> slices;
    u32 slice, n_groups;
    const Records& records;
    u32 greatest_exponent;  // known from `add_records` on

    NGPNET_FN void sum_all_groups() {
      shared().sums.clear(n_groups * group_size);
      sync_block();
      add_records([](u32 slot) { return slot; }, [](u32) { return true; });
      deliver(n_groups, [&](u32 group, u32 quad, const auto& put) { put(group, totals(group, quad)); });
    }

    NGPNET_FN void sum_touched_groups() {
      const auto& touched = shared().touched;
      const bool wants_zeros = kernel.sink.open().wants_zeros();
      const u32 n_touched = rank_touched_groups();
      u32 first = 0;
      NGPNET_ROLLED
      do {
        const u32 n_held = least(n_touched - first, capacity);
        // Zeros go out among the first sums, or most sectors of memory would be written twice.
        const bool with_zeros = wants_zeros && first == 0;
        if (first > 0) sync_block();
        shared().sums.clear(n_held * group_size);
        sync_block();
        if (!with_zeros) {
          touched.for_each_member(n_groups, [&](u32 rank, u32 group) {
            if (rank - first < capacity) shared().by_rank[rank - first] = group;
          });
        }
        add_records(
            [&](u32 slot) { return (touched.rank(slot / group_slots) - first) * group_slots + slot % group_slots; },
            [](u32 place) { return place < capacity * group_slots; });
        if (with_zeros) {
          deliver(n_groups, [&](u32 group, u32 quad, const auto& put) {
            const bool has_sums = touched.contains(group);
            const u32 rank = touched.rank(group);
            if (!has_sums || rank < capacity) put(group, has_sums ? totals(rank, quad) : Quad{});
          });
        } else {
          deliver(n_held, [&](u32 i, u32 quad, const auto& put) { put(shared().by_rank[i], totals(i, quad)); });
        }
      } while ((first += capacity) < n_touched);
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

    NGPNET_FN u32 rank_touched_groups() const {
      shared().touched.clear(n_groups);
      sync_block();
      records.for_each([&](const Item& item, u32) {
        item.for_each_corner(0.f, [&](u32 slot, const auto&) { shared().touched.insert(slot / group_slots); });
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

    template <class PlaceOf, class IsHeld> NGPNET_FN void add_records(const PlaceOf& place_of, const IsHeld& is_held) {
      if constexpr (!Config::floating) greatest_exponent = shared().records.exponent.get();
      const int offset = shift() - greatest_exponent;
      int sweep = 0;
      shared().sums.accumulate([&](const auto& add) {
        records.for_each([&](const Item& item, u32 exponent) {
          const float factor = Config::floating ? 1.f : power_of_two(offset + exponent);
          item.for_each_corner(factor, [&](u32 slot, const Vector<float, F>& values) {
            const u32 place = place_of(slot);
            if (is_held(place)) add(place * F + Item::lane_features(), values);
          });
        });
        if (++sweep == Sums::sweeps && n_groups <= capacity && records.count >= n_groups) prefetch_slice();
      });
    }

    // Of one quad of the group whose sums are at `place`. A tile's `not_finite` makes every total NaN or infinite.
    NGPNET_FN Quad totals(u32 place, u32 quad) const {
      const float unit = power_of_two(-shift()), scale = float_from_bits(greatest_exponent << 23);
      Quad gradient = shared().sums.four_totals(place * group_size + 4 * quad);
      for (int k = 0; k < (Config::floating ? 0 : 4); ++k) gradient[k] = gradient[k] * unit * scale;
      return gradient;
    }

    // Calls visit(i, quad, put) for each quad of `count` groups. put(group, gradient) hands that quad to the sink.
    template <class Visit> NGPNET_FN void deliver(u32 count, const Visit& visit) const {
      const auto writer = kernel.sink.open();
      const u32 offset = level.offset, n_params = level.size * F;
      NGPNET_ROLLED
      for (u32 i = thread_index(); i < count * quads; i += threads) {
        visit(i / quads, i % quads, [&](u32 group, const Quad& gradient) {
          const u32 param = slices.entry_at(slice, group * group_slots) * F + i % quads * 4;
          if (param < n_params) writer.put(offset + param, gradient, n_params - param);
        });
      }
    }
  };
};

}  // namespace ngpnet
