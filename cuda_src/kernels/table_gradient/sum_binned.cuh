// Sums one slice's records from all tiles (see records.cuh), and hands the finished gradient to the sink.
#pragma once

#include "kernels/table_gradient/records.cuh"
#include "kernels/sinks.cuh"

namespace ngpnet {

template <class Config> struct SumBinned : Scatter<Config> {
  using Base = Scatter<Config>;
  using Grid = typename Config::Grid;
  using S = typename Base::S;
  using Format = Records<Config>;
  using Record = typename Format::Record;
  static constexpr int F = Base::F, threads = Config::threads, slice_entries = Format::slice_entries;
  // Each feature has its own run of slots. The gap spreads an entry's features over the banks.
  static constexpr int pitch = slice_entries + 4;
  using Table = IntegerSums<Config::floating, threads, F * pitch>;

  Format in;
  typename Config::Sink sink;

  NGPNET_FN void run() {
    in.n_tiles = divide_up(this->batch.rows, Config::tile_rows);
    // The regions that were binned last come first, while their records are still in L2.
    const u32 index = Config::region(in.first_region).first_slice + block_count() - 1 - block_index();
    const int r = last_at_most<Config::n_regions>(index, [](int i) { return Config::region(i).first_slice; });
    const Region region = Config::region(r);
    const u32 slice = index - region.first_slice, first_entry = region.first_entry + slice * slice_entries;
    const int n_tiles = region.level < this->active_levels ? in.n_tiles : 0;
    const Span* spans = in.spans_of(r, slice);
    const Span* strays = in.spans_of(r, divide_up<u32>(region.n_entries, slice_entries));
    const TileBound* bounds = in.bounds + in.tile_at(r, 0);
    const u32 first_param = Grid::level(region.level).offset + first_entry * F;
    const int n_params = least<u32>(region.n_entries - slice * slice_entries, slice_entries) * F;
    Table sums(shared_memory() + 128, F * pitch);

    if constexpr (Table::needs_bound) {
      u32 largest = 0;
      float total = 0.f;
      NGPNET_ROLLED
      for (int tile = thread_index(); tile < n_tiles; tile += threads) {
        const TileBound bound = bounds[tile];
        const int count = spans[tile].count + strays[tile].count;
        if (count > 0) largest = greatest(largest, bits_of(bound.largest));
        total += count > 0 ? fminf(bound.total, bound.largest * power_of_two(total_exponent) * count) : 0.f;
      }
      // Rounding to float16 may have carried a value just past the largest.
      largest = block_max<threads>(largest, shared_memory());
      sums.bound(float_from_bits(largest < 0x7f000000u ? largest + 0x4000u : largest),
                 block_sum<threads>(total, shared_memory()));
    }

    sums.accumulate([&](const auto& add_to_slot) {
      const auto add = [&](int feature, u32 slot, float value) { add_to_slot(feature * pitch + slot, value); };
      const int lane = thread_index() % lanes;
      const Record* const first_tile = in.records + in.tile_at(r, 0) * Format::capacity;
      const auto open = [&](int tile) {
        Opening opening = {};
        if (tile < n_tiles)
          opening.span = spans[tile], opening.stray = strays[tile], opening.bound.largest = bounds[tile].largest;
        const Record* first = first_tile + (tile * Format::capacity + opening.span.first + lane);
        NGPNET_UNROLL
        for (int k = 0; k < together; ++k) {
          if (lane + k * lanes < opening.span.count) opening.records[k] = first[k * lanes];
        }
        return opening;
      };
      Opening next = open(thread_index() / lanes);
      NGPNET_ROLLED
      for (int tile = thread_index() / lanes; tile < n_tiles; tile += threads / lanes) {
        const Opening opening = next;
        const Span span = opening.span, stray = opening.stray;
        const Record* records = first_tile + tile * Format::capacity;
        const float factor = Config::floating ? 1.f : sums.factor * power_of_two(opening.bound.exponent());
        next = open(tile + threads / lanes);
        NGPNET_UNROLL
        for (int k = 0; k < together; ++k) {
          if (lane + k * lanes < span.count) Format::unpack(opening.records[k], factor, lane_index() % 2, add);
        }
        NGPNET_UNROLL_BY(2)
        for (int i = lane + together * lanes; i < span.count; i += lanes) {
          Format::unpack(Record(records[span.first + i]), factor, lane_index() % 2, add);
        }
        if constexpr (Config::paired) {
          NGPNET_ROLLED
          for (int i = lane; i < stray.count; i += lanes) {
            const u32 name = records[stray.first + i][0];
            add_stray(tile * Config::tile_rows + (name >> 8), name & 0xff, region.level, first_entry, sums.factor, add);
          }
        }
      }
    });

    const auto writer = sink.open();
    NGPNET_ROLLED
    for (int first = 4 * thread_index(); first < n_params; first += 4 * threads) {
      Quad gradient;
      NGPNET_UNROLL
      for (u32 i = 0; i < 4; ++i) gradient[i] = sums.total((first + i) % F * pitch + (first + i) / F);
      writer.put(first_param + first, gradient, n_params - first);
    }
  }

 private:
  // A few lanes share a span. These are each one's first records, which are usually all.
  static constexpr int lanes = Config::lanes_per_span, together = Config::records_in_flight;
  struct Opening {
    Span span, stray;
    TileBound bound;
    Record records[together];
  };

  template <class Add>
  NGPNET_FN void add_stray(int row, int corner, int l, u32 first_entry, float factor, const Add& add) const {
    S point[Base::D];
    this->inputs.load(row, Grid::first_input, point);
    const Corners<Base::D, S> corners(this->cell(row, point, Grid::level(l)), corner);
    for (int side = 0; side < 2; ++side) {
      const u32 slot = corners.entry(Grid::level(l), Grid::hash, side) - first_entry;
      if (slot >= slice_entries) continue;
      for (int f = 0; f < F; ++f) {
        add(f, slot, highest_order(corners.weighted(factor * this->gradients.at(row, Grid::column + l * F + f), side)));
      }
    }
  }
};

}  // namespace ngpnet
