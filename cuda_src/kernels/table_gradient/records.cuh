// The gradient of a large level takes two kernels, and these records pass between them. The table is
// dealt out to *slices*. `Bin` sorts the records of each tile of rows by slice, and `SumBinned` gives each
// slice to one block.
//
// A record serves the two corners that differ on axis 0, whose entries are nearly always neighbours. Where
// they are not, each corner gets a record of its own. So a tile has room for twice its usual records.
#pragma once

#include "kernels/table_gradient/scatter.cuh"

namespace ngpnet {

// Deals a table's runs of consecutive entries out to 2^bits slices, starting each round at another slice.
// So the entries near a face, a line or a surface belong to many slices, and not all to one.
template <class Config> struct Slicing {
  static constexpr int run_bits = Config::run_bits;
  static constexpr u32 run_entries = 1u << run_bits;
  int bits;

  // A smaller batch has fewer slices, and touches less of each.
  NGPNET_FN explicit Slicing(int rows)
      : bits(least(
            greatest(bits_to_count(divide_up(greatest(rows, 1), Config::rows_per_slice)), Config::least_slice_bits),
            Config::most_slice_bits)) {}

  NGPNET_FN u32 count() const { return 1u << bits; }
  NGPNET_FN u32 slice_of(u32 entry) const { return (entry >> run_bits ^ round_of(entry)) & (count() - 1); }

  // An entry's *slot* is its number within its slice. The last run of slots may lie past the table's end.
  NGPNET_FN u32 slot_of(u32 entry) const { return round_of(entry) << run_bits | entry % run_entries; }
  NGPNET_FN u32 n_slots(u32 table_size) const { return (round_of(table_size - 1) + 1) << run_bits; }

  NGPNET_FN u32 entry_at(u32 slice, u32 slot) const {
    const u32 round = slot >> run_bits;
    return (round << bits | ((slice ^ round) & (count() - 1))) << run_bits | slot % run_entries;
  }

  // Whether two entries, whose exclusive or is `flipped`, can share a record. Both an increment and the
  // hash flip the lowest few bits.
  static NGPNET_FN bool can_pair(u32 flipped) {
    return flipped - 1 < run_entries - 1 && (flipped & (flipped + 1)) == 0;
  }

 private:
  NGPNET_FN u32 round_of(u32 entry) const { return entry >> (run_bits + bits); }
};

// Word 0 holds, from the low bits:
//   the first corner's slot
//   4 bits   how many low bits the second corner's slot differs in, or 0 if there is none
//   1 bit    whether the row is faint
//   12 bits  if the record `splits` float16 values, the second corner's weight: a float with 3 bits of exponent
// The other words hold values. Those in float16 count units of 2^(the tile's exponent), or for a faint row units
// that are 2^faint_bits times smaller. Where it splits float values, their weight is a last word.
template <class Config> struct Record {
  using Value = Choose<Config::floating, float, Half>;
  static constexpr int F = Config::Grid::n_features, sides = Config::paired ? 2 : 1;
  // To first order, both corners take one value, split by their weights on axis 0. The second's is the lesser.
  static constexpr bool splits = Config::splits, packs_weight = splits && !Config::floating;
  static constexpr int n_values = round_up<int>(splits ? F : sides * F, 4 / sizeof(Value));
  static constexpr int value_words = n_values * sizeof(Value) / 4;
  static constexpr int n_words = 1 + value_words + (splits && !packs_weight), slot_bits = packs_weight ? 15 : 27;
  static constexpr int value_bits = 15, faint_bits = 20;
  static constexpr float weight_unit = 0x1p119f;  // brings the exponent of 1/2 down to 7

  // What brings a row's gradient to the units of its records.
  struct Scale {
    bool is_faint = false;
    float factor = 1.f;

    NGPNET_FN Scale(float magnitude, int tile_exponent) {
      if constexpr (Config::floating) return;
      is_faint = magnitude * power_of_two(-tile_exponent) < power_of_two(value_bits - faint_bits);
      factor = power_of_two(-tile_exponent) * (is_faint ? power_of_two(faint_bits) : 1.f);
    }
  };
  static constexpr int least_exponent = lowest_exponent + faint_bits;  // of a tile, so that a factor is finite

  Vector<u32, n_words> words;

  Record() = default;

  // For corner k and, unless `flipped` is 0, corner k + 1.
  template <int D, class S>
  NGPNET_FN Record(u32 slot, u32 flipped, bool is_faint, const Corners<D, S>& corners, int k, const S (&gradient)[F]) {
    float values[n_values] = {};
    NGPNET_UNROLL
    for (int f = 0; f < F; ++f) {
      if constexpr (splits) {
        values[f] = corners.weighted(gradient[f] * (flipped ? 1.f : corners.weights[0][k % 2]), k, 1);
      } else {
        values[f] = highest_order(corners.weighted(gradient[f], k));
        if constexpr (sides == 2) values[F + f] = highest_order(corners.weighted(gradient[f], k | 1));
      }
    }
    u32 header = count_ones(flipped) << slot_bits | u32(is_faint) << (slot_bits + 4);
    if constexpr (packs_weight)
      header |= flipped ? (bits_of(corners.weights[0][1] * (1.f / weight_unit)) + 0x2000u) >> 14 << 20 : 0;
    else if constexpr (splits) words[n_words - 1] = flipped ? bits_of(corners.weights[0][1]) : 0;
    words[0] = header + slot;
    NGPNET_UNROLL
    for (int i = 1; i <= value_words; ++i) {
      if constexpr (is_float<Value>) words[i] = bits_of(values[i - 1]);
      else words[i] = pack_pair<Half>(values[2 * i - 2], values[2 * i - 1]);
    }
  }

  // The corners' slots are `slot()` and `slot() ^ flipped()`.
  NGPNET_FN u32 slot() const { return words[0] & ((1u << slot_bits) - 1); }
  NGPNET_FN u32 flipped() const { return (1u << (words[0] >> slot_bits & 15)) - 1; }

  // Calls visit(slot, order, values) for each corner, where values[f] is feature f ^ order times `factor`.
  // Lanes differ in their order of corners and features, or rows in one cell would queue for one word of shared memory.
  // A pair has an even slot and an odd one. Each lane starts with its own parity, so even and odd lanes share no bank.
  template <class Visit> NGPNET_FN void for_each_corner(float factor, const Visit& visit) const {
    const u32 first = slot(), other = first ^ flipped(), lane = lane_index(), order = lane / 2 % F;
    if (!Config::floating && (words[0] >> (slot_bits + 4) & 1)) factor *= power_of_two(-faint_bits);
    const float lesser = factor * (packs_weight ? float_from_bits(words[0] >> 20 << 14) * weight_unit
                                                : float_from_bits(words[n_words - 1]));
    const Vector<float, n_values> all = values_in(order);
    NGPNET_UNROLL
    for (int k = 0; k < sides; ++k) {
      if (k == 1 && other == first) break;
      const bool second = sides == 2 && other != first && (first ^ lane) % 2 != k;
      const float weight = !splits ? factor : second ? lesser : factor - lesser;
      Vector<float, F> values;
      NGPNET_UNROLL
      for (int f = 0; f < F; ++f) values[f] = weight * (!splits && second ? all[(sides - 1) * F + f] : all[f]);
      visit(second ? other : first, order, values);
    }
  }

 private:
  NGPNET_FN Vector<float, n_values> values_in(u32 order) const {
    constexpr int per_word = 4 / sizeof(Value);
    u32 own[value_words];
    for (int i = 0; i < value_words; ++i) own[i] = words[1 + i];
    NGPNET_UNROLL
    for (int distance = 1; distance * per_word < F; distance *= 2) {
      if (!(order & distance * per_word)) continue;
      NGPNET_UNROLL
      for (int i = 0; i < value_words; ++i) {
        const u32 lower = own[i];
        own[i] = own[i | distance], own[i | distance] = lower;
      }
    }
    Vector<float, n_values> values;
    NGPNET_UNROLL
    for (int i = 0; i < value_words; ++i) {
      if constexpr (is_float<Value>) {
        values[i] = float_from_bits(own[i]);
      } else {
        const Pair<float> pair = unpack_pair<Half>(order % 2 ? own[i] << 16 | own[i] >> 16 : own[i]);
        values[2 * i] = pair[0], values[2 * i + 1] = pair[1];
      }
    }
    return values;
  }
};

// What one launch of `Bin` leaves. Its arrays count the launch's tiles: [level][tile].
template <class Config> struct BinnedTiles {
  static constexpr int room = Config::tile_rows * Scatter<Config>::corners;
  // A tile writes the ends of a *band* of slices as one sector, and a slice reads those of four tiles in one line.
  static constexpr int band = Config::band, n_bands = divide_up(1 << Config::most_slice_bits, band);
  static constexpr u8 not_finite = 255;

  Record<Config>* records;  // [tile][room], sorted by slice
  u16* ends;                // [level][band][tile][slice]: of each slice's records
  u8* exponents;            // [tile]: plus 127, as in a float
  int first_level;          // the launch takes Config::level(i) from this i on

  // `level` is the launch's, and `tile` that level's.
  NGPNET_FN u16& end(u32 level, u32 tile, u32 n_tiles, u32 slice) const {
    return ends[((level * n_bands + slice / band) * n_tiles + tile) * band + slice % band];
  }
};

}  // namespace ngpnet
