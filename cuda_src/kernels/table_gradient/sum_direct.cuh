// The gradient of levels that shared memory can hold in a few pieces. A block owns one feature of
// one piece, goes through its share of the rows, and leaves a partial table for the join kernel.
//
// With 16-bit precisions a sum has one word, which cannot span the range of a batch's gradients. So a sweep
// takes only the rows that are bright enough for its unit, and leaves the faint ones to another sweep with a
// smaller unit. They are usually few, and then that sweep takes them from a list.
#pragma once

#include "kernels/table_gradient/scatter.cuh"
#include "tile/integer_sums.cuh"

namespace ngpnet {

// Its sums go to partials[share][partial_at + feature * (the level's size, rounded up to 4) + entry].
struct TablePiece {
  int level;
  u32 first_entry, n_entries, partial_at;
};

template <class Config> struct SumDirect : Scatter<Config> {
  using Base = Scatter<Config>;
  using Grid = typename Config::Grid;
  using Level = typename Grid::Level;
  using S = typename Base::S;
  static constexpr int D = Base::D, threads = Config::threads, owners = Config::n_pieces * Base::F;
  using Sums = Choose<Config::floating, FloatingSums<threads, Config::capacity>, NarrowSums<threads, Config::capacity>>;
  // A thread takes R consecutive rows at once, and so the block a stripe of rows.
  static constexpr int R = Config::rows_per_thread, stripe = R * threads;
  // Sums start anew after so many stripes, which leaves the mean corner 13 bits or more at any batch size.
  static constexpr int round_stripes = Config::floating ? 1 << 12 : (1 << 18) / greatest(Base::corners, 4) / stripe;
  // A row is faint if its mean corner would have fewer bits than this. Where outliers set the unit, most rows may be
  // near that limit, and it is higher.
  static constexpr int least_bits = 3, least_bits_beside_outliers = 8;
  // Rows this many octaves below a round's brightest get no sweep of their own.
  static constexpr int range_bits = 42;

  float* partials;  // [shares][Config::partial_floats]

  struct Shared {
    Sums sums;
    u32 exchange[32];
    u32 n_faint;
    u16 faint[Config::most_listed];  // by their place in the round
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes);

  NGPNET_FN void run() const {
    const TablePiece piece = Config::piece(block_index() % owners / Base::F);
    if (piece.level >= this->active_levels) return;
    const int feature = block_index() % Base::F, share = block_index() / owners;
    const int n = this->batch.size(), step = block_count() / owners * stripe;
    float* const to = partials + share * Config::partial_floats + piece.partial_at +
                      feature * round_up(Grid::level(piece.level).size, 4u) + piece.first_entry;
    Worker worker = {*this, piece, feature, to, step, share * stripe};
    shared().sums.clear(round_up(piece.n_entries, 32u) + 32);
    NGPNET_ROLLED
    do {
      worker.end = int(least<i64>(worker.begin + i64(round_stripes) * step, n));
      if constexpr (Config::floating) worker.sum_at_once();
      else worker.sum_by_brightness();
    } while ((worker.begin = worker.end) < n);
  }

 private:
  static NGPNET_FN Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

  // A dense level's strides can put a whole face of the cube into four banks, so each 32 slots are shuffled by fours.
  static NGPNET_FN u32 swizzled(u32 slot, const Level& level) {
    return D < 3 || level.hashed ? slot : slot ^ (slot / 32 * hash_prime(1) >> 27 & 28);
  }

  // Of some rows' magnitudes. Those are compared by their bits, so that a NaN is the largest.
  struct Bound {
    // Magnitudes are totalled under this factor, so that they cannot overflow a float.
    static constexpr int total_exponent = -22;
    u32 largest = 0;
    float total = 0.f;

    NGPNET_FN void cover(float magnitude) {
      largest = greatest(largest, bits_of(magnitude));
      total = multiply_add(magnitude, power_of_two(total_exponent), total);
    }

    // Of the least units for which no value overflows, and no sum, with 5% to spare for the roundings.
    NGPNET_FN int for_values() const { return exponent_above(float_from_bits(largest)) - Sums::value_bits; }
    NGPNET_FN int for_sums() const { return exponent_above(1.05f * total) - total_exponent - Sums::total_bits; }
  };

  template <int N> struct Rows {
    S points[N][D], gradients[N];
  };

  struct Worker {
    const SumDirect& kernel;
    TablePiece piece;
    int feature;
    float* to;
    int step, begin, end;  // the round's stripes start at begin, begin + step and so on, before end
    bool has_stored;

    NGPNET_FN void sum_at_once() {
      sync_block();
      float fault = 0.f;
      shared().sums.accumulate([&](const auto& add) {
        for_each_row([&](int row, int, const S(&point)[D], S gradient, const Level& level) {
          if (Base::magnitude(gradient, point, level) != 0.f) fault += scatter(row, point, gradient, level, add);
        });
      });
      flush(1.f + block_sum<threads>(fault, shared().exchange));
    }

    NGPNET_FN void sum_by_brightness() {
      Bound bound = measure();
      const float deepest = float_from_bits(bound.largest) * power_of_two(-range_bits);
      u32 ceiling = ~0u, n_listed = 0;
      NGPNET_ROLLED
      do {
        const int exponent = clamp_exponent(greatest(bound.for_values(), bound.for_sums()));
        const int bits = bound.for_values() > bound.for_sums() ? least_bits_beside_outliers : least_bits;
        const float factor = power_of_two(-exponent), least = power_of_two(exponent) * (Base::corners << bits);
        const u32 floor = least > deepest && bits_of(least) <= bound.largest ? bits_of(least) : 1;
        Bound faint;
        float fault = 0.f * float_from_bits(bound.largest);
        shared().sums.accumulate([&](const auto& add) {
          const auto visit = [&](int row, int place, const S(&point)[D], S gradient, const Level& level) {
            const float magnitude = Base::magnitude(gradient, point, level);
            if (bits_of(magnitude) - floor < ceiling - floor) {
              fault += scatter(row, point, factor * gradient, level, add);
            } else if (bits_of(magnitude) - 1 < floor - 1) {
              faint.cover(magnitude);
              if (n_listed == 0) list(place);
            }
          };
          if (n_listed > 0) for_each_listed_row(n_listed, visit);
          else for_each_row(visit);
        });
        if (shared().n_faint <= Config::most_listed) n_listed = shared().n_faint;
        bound.largest = block_max<threads>(greatest(faint.largest, magnitude_bits(fault)), shared().exchange);
        const bool is_sound = is_finite(float_from_bits(bound.largest));
        if (thread_index() == 0 && n_listed == 0) shared().n_faint = 0;
        flush(is_sound ? power_of_two(exponent) : not_a_number());
        if (!is_sound) break;
        // A list's order varies from run to run, and so would a sum over it.
        bound.total = float_from_bits(bound.largest) * power_of_two(Bound::total_exponent) * n_listed;
        if (bound.largest > 0 && n_listed == 0) bound.total = block_sum<threads>(faint.total, shared().exchange);
        else sync_block();
        ceiling = floor;
      } while (bound.largest > 0);
    }

    NGPNET_FN Bound measure() const {
      constexpr int together = Config::measured_stripes;
      Bound bound;
      NGPNET_ROLLED
      for (int first = begin + R * thread_index(); first < end; first += together * step) {
        Rows<R> rows[together];
        NGPNET_UNROLL
        for (int k = 0; k < together; ++k) rows[k] = load<R, (Base::parts > 1)>(first + k * step);
        NGPNET_UNROLL
        for (int i = 0; i < together * R; ++i)
          bound.cover(
              Base::magnitude(rows[i / R].gradients[i % R], rows[i / R].points[i % R], Grid::level(piece.level)));
      }
      if (thread_index() == 0) shared().n_faint = 0;
      return {block_max<threads>(bound.largest, shared().exchange), block_sum<threads>(bound.total, shared().exchange)};
    }

    static NGPNET_FN void list(int place) {
      const u32 at = atomic_add(&shared().n_faint, 1u);
      if (at < Config::most_listed) shared().faint[at] = place;
    }

    template <int N, bool WithPoints = true> NGPNET_FN Rows<N> load(int first) const {
      Rows<N> rows = {};
      if (first < end) {
        if constexpr (WithPoints) kernel.load_points(first, end, rows.points);
        kernel.load_gradients(first, piece.level, feature, rows.gradients);
      }
      return rows;
    }

    // Calls visit(row, its place in the round, point, gradient, level).
    template <class Visit> NGPNET_FN void for_each_row(const Visit& visit) const {
      specialise(Grid::level(piece.level), [&](const Level& level) {
        int place = R * thread_index();
        NGPNET_ROLLED
        for (int first = begin + place; first < end; first += step, place += stripe) {
          const Rows<R> rows = load<R>(first);
          // Otherwise `measure` has just read them.
          if (Config::floating && R * thread_index() % Base::prefetched_rows == 0 && first + step < end)
            kernel.prefetch_gradients(first + step, piece.level, feature);
          NGPNET_UNROLL
          for (int r = 0; r < R; ++r) visit(first + r, place + r, rows.points[r], rows.gradients[r], level);
        }
      });
    }

    template <class Visit> NGPNET_FN void for_each_listed_row(u32 count, const Visit& visit) const {
      NGPNET_ROLLED
      for (u32 i = thread_index(); i < count; i += threads) {
        const u32 place = shared().faint[i], row = begin + place / stripe * step + place % stripe;
        const Rows<1> rows = load<1>(row);
        visit(row, place, rows.points[0], rows.gradients[0], Grid::level(piece.level));
      }
    }

    // Returns the position's fault.
    template <class Add>
    NGPNET_FN float scatter(int row, const S (&point)[D], S value, const Level& level, const Add& add) const {
      const Cell<D, S> cell = kernel.cell(row, point, level);
      const Corners<D, S> corners(cell, lane_index() % Base::corners);
      NGPNET_UNROLL_BY(D <= 4 ? 16 : 4)
      for (int k = 0; k < Base::corners; ++k) {
        u32 slot = corners.entry(level, Grid::hash, k);
        // What belongs to other pieces goes to a spare slot of the lane's, which is cheaper than a branch.
        if constexpr (!Config::levels_are_whole) slot = least(slot - piece.first_entry, piece.n_entries + lane_index());
        add(swizzled(slot, level), Vector<float, 1>{highest_order(corners.weighted(value, k))});
      }
      return Base::position_fault(cell);
    }

    // Moves the sums to the partial table.
    NGPNET_FN void flush(float unit) {
      if (has_stored && is_finite(unit)) add_totals(unit);
      else store_totals(unit);
      has_stored = true;
    }

    NGPNET_FN void store_totals(float unit) const {
      NGPNET_UNROLL_BY(2)
      for (u32 i = 4 * thread_index(); i < piece.n_entries; i += 4 * threads) {
        Vector<float, 4> totals = shared().sums.take_four(swizzled(i, Grid::level(piece.level)));
        for (int k = 0; k < 4; ++k) totals[k] *= unit;
        *reinterpret_cast<Vector<float, 4>*>(to + i) = totals;
      }
    }

    // Faint rows reach few entries. Only this thread adds to its own, so the order is fixed.
    NGPNET_FN void add_totals(float unit) const {
      NGPNET_UNROLL_BY(Config::floating ? 1 : 8)
      for (u32 i = 4 * thread_index(); i < piece.n_entries; i += 4 * threads) {
        const u32 slot = swizzled(i, Grid::level(piece.level));
        if (!shared().sums.any_of_four(slot)) continue;
        const Vector<float, 4> totals = shared().sums.take_four(slot);
        for (int k = 0; k < 4; ++k) {
          if (totals[k] != 0.f) atomic_add(to + i + k, unit * totals[k]);
        }
      }
    }
  };
};

}  // namespace ngpnet
