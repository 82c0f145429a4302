// Makes one tile's records for one region, and sorts them by slice in shared memory (see records.cuh).
#pragma once

#include "kernels/table_gradient/records.cuh"

namespace ngpnet {

template <class Config> struct Bin : Scatter<Config> {
  using Base = Scatter<Config>;
  using Grid = typename Config::Grid;
  using S = typename Base::S;
  using Format = Records<Config>;
  using Record = typename Format::Record;
  static constexpr int D = Base::D, F = Base::F, threads = Config::threads;
  // A thread makes `per_row` records for each of R consecutive rows. With many corners, threads share a row.
  static constexpr int R = Config::rows_per_thread, per_row = Format::capacity / threads / R;
  static constexpr int row_threads = Config::tile_rows / R;
  // A bin for each slice, one for strays, and one for each lane's unwanted records, which is cheaper than
  // branching around them. Each lane of one warp adds up the counts of a run of bins.
  static constexpr int bins_per_lane = divide_up(Config::most_slices + 1 + 32, 32) | 1;

  Format out;

  struct Shared {
    alignas(16) Record sorted[Format::capacity];
    u32 counts[32 * bins_per_lane];  // and then each bin's first place
    u32 largest[32];                 // by warp, and so are the totals
    float totals[32];
  };

  NGPNET_FN void run() {
    out.n_tiles = divide_up(this->batch.rows, Config::tile_rows);
    const int r = out.first_region + u32(block_index()) / out.n_tiles, tile = u32(block_index()) % out.n_tiles;
    const Region region = Config::region(r);
    if (region.level >= this->active_levels) return;
    Level level = Grid::level(region.level);
    if constexpr (Config::levels_are_hashed) level.hashed = true;
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());

    const int n = this->batch.size(), first_in_tile = thread_index() % row_threads * R,
              first = tile * Config::tile_rows + first_in_tile;
    S points[R][D] = {}, gradients[F][R] = {};
    if (first < n) {
      this->load_points(first, n, points);
      for (int f = 0; f < F; ++f) this->load_gradients(first, region.level, f, gradients[f]);
    }
    for_each_slot<32 * bins_per_lane>([&](int bin) { shared.counts[bin] = 0; });

    u32 magnitudes[R] = {};
    NGPNET_UNROLL
    for (int i = 0; i < R; ++i) {
      for (int f = 0; f < F; ++f)
        magnitudes[i] = greatest(magnitudes[i], bits_of(Base::magnitude(gradients[f][i], points[i], level)));
      const float fault = Base::position_fault(locate<Grid>(points[i], level));
      if (magnitudes[i] != 0) magnitudes[i] = greatest(magnitudes[i], magnitude_bits(fault));
    }
    const TileBound bound = measure(shared, magnitudes, out.bounds + out.tile_at(r, tile));
    const float factor = Config::floating ? 1.f : power_of_two(-bound.exponent());

    Record records[R][per_row];
    u32 bins[R][per_row], ranks[R][per_row];
    const u32 stray_bin = divide_up(region.n_entries, Format::slice_entries);
    const int swapped = (thread_index() / row_threads * per_row + lane_index() % per_row) * Format::sides;
    NGPNET_UNROLL
    for (int i = 0; i < R; ++i) {
      const Corners<D, S> corners(this->cell(first + i, points[i], level), swapped);
      const auto flipped_at = [&](int k) {
        return corners.entry(level, Grid::hash, k) ^ corners.entry(level, Grid::hash, k + Format::sides - 1);
      };
      NGPNET_UNROLL
      for (int j = 0; j < per_row; ++j) {
        const int k = j * Format::sides;
        // The hash flips the same bits in all of a cell's pairs.
        const u32 entry = corners.entry(level, Grid::hash, k), flipped = flipped_at(Config::levels_are_hashed ? 0 : k);
        float values[Format::n_values] = {};
        NGPNET_UNROLL
        for (int v = 0; v < (Format::splits ? F : Format::sides * F); ++v) {
          values[v] = highest_order(corners.weighted(factor * gradients[v % F][i], k + v / F, Format::splits));
        }
        records[i][j] = Format::pack(entry, flipped, primal(corners.weights[0][1]), values);
        u32 bin = (entry - region.first_entry) / Format::slice_entries;
        if (!Format::can_pair(flipped)) records[i][j][0] = (first_in_tile + i) << 8 | (k ^ swapped), bin = stray_bin;

        const bool is_inside =
            Config::regions_are_whole ||
            least(entry - region.first_entry, (entry ^ flipped) - region.first_entry) < region.n_entries;
        if (magnitudes[i] == 0 || !is_inside) bin = stray_bin + 1 + lane_index();
        bins[i][j] = bin, ranks[i][j] = atomic_add(shared.counts + bin, 1u);
      }
    }
    sync_block();
    if (thread_index() < 32) count_to_places(shared.counts + lane_index() * bins_per_lane);
    sync_block();

    NGPNET_UNROLL
    for (int k = 0; k < R * per_row; ++k)
      ranks[k / per_row][k % per_row] += shared.counts[bins[k / per_row][k % per_row]];
    NGPNET_UNROLL
    for (int k = 0; k < R * per_row; ++k)
      shared.sorted[ranks[k / per_row][k % per_row]] = records[k / per_row][k % per_row];
    Span* spans = out.spans_of(r, 0) + tile;
    for_each_slot<Config::most_slices + 1>([&](u32 bin) {
      if (bin <= stray_bin)
        spans[bin * out.n_tiles] = {u16(shared.counts[bin]), u16(shared.counts[bin + 1] - shared.counts[bin])};
    });
    sync_block();

    using Run = Vector<u32, 4>;
    Run* to = reinterpret_cast<Run*>(out.records + out.tile_at(r, tile) * Format::capacity);
    const int n_words = shared.counts[stray_bin + 1] * Format::n_words;
    for_each_slot<Format::capacity * Format::n_words / 4>([&](int i) {
      if (4 * i < n_words) to[i] = reinterpret_cast<const Run*>(shared.sorted)[i];
    });
  }

 private:
  template <int Count, class Visit> static NGPNET_FN void for_each_slot(const Visit& visit) {
    NGPNET_UNROLL
    for (int first = 0; first < Count; first += threads) {
      if (first + threads <= Count || first + thread_index() < Count) visit(first + thread_index());
    }
  }

  // Stores the tile's bound, and returns it without its total. It is a barrier.
  static NGPNET_FN TileBound measure(Shared& shared, const u32 (&magnitudes)[R], TileBound* to) {
    u32 largest = 0;
    float total = 0.f;
    for (int i = 0; i < R; ++i) {
      largest = greatest(largest, magnitudes[i]);
      total = multiply_add(float_from_bits(magnitudes[i]), power_of_two(total_exponent), total);
    }
    largest = warp_max(largest), total = sum_over_lanes(thread_index() < row_threads ? total : 0.f);
    if (lane_index() == 0) shared.largest[thread_index() / 32] = largest, shared.totals[thread_index() / 32] = total;
    sync_block();

    const bool is_warp = lane_index() < threads / 32;
    const TileBound bound = {float_from_bits(warp_max(is_warp ? shared.largest[lane_index()] : 0)), 0.f};
    if (thread_index() < 32) {
      total = sum_over_lanes(is_warp ? shared.totals[lane_index()] : 0.f);
      if (lane_index() == 0) *to = {bound.largest, total};
    }
    return bound;
  }

  static NGPNET_FN void count_to_places(u32* own) {
    u32 total = 0;
    for (int i = 0; i < bins_per_lane; ++i) total += own[i];
    u32 place = sum_of_lower_lanes(total);
    for (int i = 0; i < bins_per_lane; ++i) {
      const u32 count = own[i];
      own[i] = place;
      place += count;
    }
  }
};

}  // namespace ngpnet
