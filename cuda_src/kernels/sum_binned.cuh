// Sums one slice's records from all tiles (see records.cuh), and hands the finished gradient to the sink.
//
// Sums are kept for *groups* of parameters: four, or all of a wider entry's. Where shared memory cannot hold
// all of a slice's groups, it holds those that the batch touches, by their rank. The planner sizes slices so
// that these usually fit; otherwise they take several turns.
#pragma once

#include "kernels/sinks.cuh"
#include "kernels/slice_records.cuh"
#include "tile/integer_sums.cuh"
#include "tile/ranked_set.cuh"

namespace ngpnet {

template <class Config> struct SumBinned {
  using Grid = typename Config::Grid;
  using Records = SliceRecords<Config>;
  using Item = Record<Config>;
  static constexpr int F = Grid::n_features, threads = Config::threads;
  static constexpr u32 group_size = greatest(F, 4), capacity = Config::capacity;
  // Each of a group's parameters has its own run of sums. The gap spreads a group over the banks.
  static constexpr u32 pitch = capacity + 4;
  using Sums = Choose<Config::floating, FloatingSums<threads, group_size * pitch>, WideSums<threads, group_size * pitch>>;

  Batch batch;
  int active_levels;
  BinnedTiles<Config> in;
  typename Config::Sink sink;

  struct Shared {
    Sums sums;
    typename Records::Spans spans;
    RankedSet<threads, Config::most_groups> touched;
    Choose<(Config::most_groups > 1 << 16), u32, u16> by_rank[capacity];
    u32 exchange[32];
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes);

  NGPNET_FN void run() const {
    const Slicing<Config> slices(batch.rows);
    const int index = block_index() >> slices.bits, n_tiles = divide_up(batch.rows, Config::tile_rows);
    if (index >= in.n_levels) return;
    const int l = Config::level(in.first_level + index);
    const u32 slice = block_index() & (slices.count() - 1);
    const Worker worker = {
        *this,
        Grid::level(l),
        slices,
        slice,
        slices.n_slots(Grid::level(l).size) * F / group_size,
        {in, index * n_tiles, l < active_levels ? n_tiles : 0, slice, shared().spans, shared().exchange}};
    worker.run();
  }

 private:
  static NGPNET_FN Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

  struct Worker {
    const SumBinned& kernel;
    const Level& level;
    Slicing<Config> slices;
    u32 slice, n_groups;
    Records records;

    NGPNET_FN void run() const {
      if (records.count == 0 && !kernel.sink.open().wants_zeros()) return;
      const bool ranks = Config::most_groups > capacity && n_groups > capacity;
      const u32 n_sums = ranks ? rank_touched_groups() : n_groups;
      u32 first = 0;
      NGPNET_ROLLED
      do {
        if (first > 0 || ranks) sync_block();
        shared().sums.clear(group_size * pitch);
        if (ranks) {
          shared().touched.for_each_member(n_groups, [&](u32 rank, u32 group) {
            if (rank - first < capacity) shared().by_rank[rank - first] = group;
          });
        }
        sync_block();
        if (ranks) add_records<true>(first);
        else add_records<false>(0);
        deliver(ranks, first, least(n_sums - first, capacity));
      } while ((first += capacity) < n_sums);
    }

    NGPNET_FN u32 rank_touched_groups() const {
      shared().touched.clear(n_groups);
      sync_block();
      records.for_each([&](const Item& item, u32) {
        item.for_each_corner(0.f, [&](u32 slot, const auto&) { shared().touched.insert(slot * F / group_size); });
      });
      sync_block();
      return shared().touched.count_members(n_groups, shared().exchange);
    }

    // The brightest tile's values are multiplied by 2 to this power: the most at which no sum can overflow.
    NGPNET_FN int shift() const {
      if constexpr (Config::floating) return 0;
      else return Sums::total_bits - 1 - Item::value_bits - bits_to_count(greatest(records.count, 1u));
    }

    template <bool Ranks> NGPNET_FN void add_records(u32 first) const {
      const int offset = shift() - records.greatest_exponent;
      shared().sums.accumulate([&](const auto& add) {
        records.for_each([&](const Item& item, u32 exponent) {
          const float factor = Config::floating ? 1.f : power_of_two(offset + exponent);
          item.for_each_corner(factor, [&](u32 slot, const float (&values)[F]) {
            const u32 group = slot * F / group_size, at = Ranks ? shared().touched.rank(group) - first : group;
            if (Ranks && at >= capacity) return;
            NGPNET_UNROLL
            for (int f = 0; f < F; ++f) add((slot * F % group_size + f) * pitch + at, values[f]);
          });
        });
      });
    }

    // Sums [0, count) are those of the groups with ranks from `first` on.
    NGPNET_FN void deliver(bool ranks, u32 first, u32 count) const {
      constexpr u32 quads = group_size / 4;
      const auto writer = kernel.sink.open();
      const bool lists = ranks && !writer.wants_zeros();
      // A tile's `not_finite` makes this infinite, and every total NaN or infinite.
      const float unit = power_of_two(-shift()), scale = float_from_bits(records.greatest_exponent << 23);
      const auto for_each_quad = [&](const auto& visit) {
        NGPNET_ROLLED
        for (u32 i = thread_index(); i < (lists ? count : n_groups) * quads; i += threads) {
          const u32 group = lists ? shared().by_rank[i / quads] : i / quads, in_group = i % quads * 4;
          const bool has_sums = lists || !ranks || shared().touched.contains(group);
          const u32 at = lists || !ranks ? i / quads : shared().touched.rank(group) - first;
          if (has_sums ? at >= count : first > 0) continue;
          Quad gradient = {};
          NGPNET_UNROLL
          for (int k = 0; k < 4 && has_sums; ++k) {
            gradient[k] = shared().sums.total((in_group + k) * pitch + at);
            if constexpr (!Config::floating) gradient[k] = gradient[k] * unit * scale;
          }
          const u32 param = slices.entry_at(slice, group * group_size / F) * F + in_group;
          if (param < level.size * F) visit(level.offset + param, gradient, level.size * F - param);
        }
      };
      if (Config::prefetches && writer.reads()) {
        for_each_quad([&](u32 param, const Quad& gradient, int) { writer.prefetch(param, gradient); });
      }
      for_each_quad([&](u32 param, const Quad& gradient, int left) { writer.put(param, gradient, left); });
    }
  };
};

}  // namespace ngpnet
