// One slice's records, which lie in a *span* of each tile, read as if they were one array. So every lane has
// a record whether the spans are long, short or mostly empty.
#pragma once

#include "kernels/table_gradient/records.cuh"

namespace ngpnet {

template <class Config> struct SliceRecords {
  using Tiles = BinnedTiles<Config>;
  using Item = Record<Config>;
  static constexpr int threads = Config::threads, together = Config::records_in_flight;

  // The slice's record i, in a span with end > i, is records[origin + i].
  struct alignas(8) Span {
    u32 end : 24, exponent : 8;
    u32 origin;
  };
  struct Shared {
    Span spans[Config::most_tiles + 32];        // those that are not empty, and then a warp's worth that never end
    BlockReduction<threads, Largest> exponent;  // of the spans' tiles
  };

  const Item* records;
  Span* spans;
  u32 count = 0, n_spans = 0;

  // A barrier must follow. `exchange` is as for `block_prefix`.
  NGPNET_FN SliceRecords(const Tiles& tiles, u32 level, u32 n_tiles, u32 slice, Shared& shared, void* exchange)
      : records(tiles.records), spans(shared.spans) {
    u32 greatest_exponent = 0;
    NGPNET_ROLLED
    for (u32 first = 0; first < n_tiles; first += threads) {
      const u32 own = first + thread_index(), tile = level * n_tiles + own;
      u32 start = 0, length = 0, exponent = 0;
      if (own < n_tiles) {
        const u32 earlier = slice > 0 ? tiles.end(level, own, n_tiles, slice - 1) : 0;
        start = tile * Tiles::room + earlier, length = tiles.end(level, own, n_tiles, slice) - earlier;
        exponent = tiles.exponents[tile];
      }
      const u32 n_ahead = length * n_tiles <= most_ahead ? length : 0;
      NGPNET_UNROLL
      for (u32 i = 0; i < lines_ahead * per_line; i += per_line) {
        if (i < n_ahead) prefetch_to_l2(records + start + i);
      }
      // One sum counts both the records and the spans.
      const Prefix prefix =
          block_prefix<threads>(length | u32(length > 0) << length_bits, exchange, first + threads < n_tiles);
      const u32 before = count + prefix.before % (1u << length_bits);
      if (length > 0) spans[n_spans + (prefix.before >> length_bits)] = {before + length, exponent, start - before};
      greatest_exponent = greatest(greatest_exponent, length > 0 ? exponent : 0);
      count += prefix.total % (1u << length_bits), n_spans += prefix.total >> length_bits;
    }
    if (thread_index() < 32) spans[n_spans + thread_index()] = {0xffffff, 0, 0};
    if constexpr (!Config::floating) shared.exponent.offer(greatest_exponent);
  }

  // Each warp reads consecutive records, and has the next few on their way while it visits some.
  struct Reader {
    const Item* records;
    const Span* spans;
    u32 first, end, span;  // `span` holds the first record that has not been fetched
    u32 stand_in;          // for records past the end, so that no load waits for a branch
    Item items[together];
    u32 exponents[together];

    NGPNET_FN explicit Reader(const SliceRecords& slice) : records(slice.records), spans(slice.spans) {
      const auto begin_of = [&](u32 warp) { return 32 * (divide_up(slice.count, 32u) * warp / (threads / 32)); };
      first = begin_of(thread_index() / 32), end = least(begin_of(thread_index() / 32 + 1), slice.count);
      span = slice.span_of(first), stand_in = spans[0].origin;
      if (first < end) fetch();
    }

    // The block's threads share the calls of visit(record, its tile's exponent).
    template <class Visit> NGPNET_FN void for_each(const Visit& visit) const {
      // A fetch under a condition would be awaited where the branches meet, so the last records have a turn apart.
      Reader ahead = *this;
      NGPNET_ROLLED
      while (ahead.first + 32 * together < end) {
        const Reader now = ahead;
        ahead.first += 32 * together;
        ahead.fetch();
        NGPNET_UNROLL
        for (int k = 0; k < together; ++k) visit(now.items[k], now.exponents[k]);
      }
      NGPNET_UNROLL
      for (int k = 0; k < together; ++k) {
        if (ahead.first + 32 * k + lane_index() < end) visit(ahead.items[k], ahead.exponents[k]);
      }
    }

   private:
    NGPNET_FN void fetch() {
      NGPNET_UNROLL
      for (int k = 0; k < together; ++k) {
        // Bit i says that a span ends with lane i's record.
        const u32 i = first + 32 * k, last_lane = spans[span + lane_index()].end - 1 - i;
        const u32 ends = warp_or(last_lane < 32 ? 1u << last_lane : 0);
        const Span own = spans[span + count_ones(ends & ((1u << lane_index()) - 1))];
        items[k] = records[i + lane_index() < end ? own.origin + i + lane_index() : stand_in];
        exponents[k] = own.exponent, span += count_ones(ends);
      }
    }
  };

 private:
  static constexpr int length_bits = 22;
  static constexpr u32 per_line = 128 / sizeof(Item), lines_ahead = 5;
  // Longer slices are not fetched ahead: the blocks would push each other's records out of L2 before their use.
  static constexpr u32 most_ahead = (192 << 10) / sizeof(Item);
  static_assert(threads * Tiles::room <= 1 << length_bits && threads < 1 << (32 - length_bits));
  static_assert(Config::most_tiles <= 32 * 32);

  // A search in two steps, each by a whole warp.
  NGPNET_FN u32 span_of(u32 record) const {
    const auto count_ended = [&](u32 span) { return count_ones(ballot(spans[least(span, n_spans)].end <= record)); };
    const u32 first = 32 * count_ended(32 * lane_index() + 31);
    return first + count_ended(first + lane_index());
  }
};

}  // namespace ngpnet
