// The gradient of a large level takes two kernels, and these records pass between them. The table is
// cut into *slices* that fit in shared memory. `Bin` sorts each tile's records by slice, and
// `SumBinned` gives each slice to one block.
//
// A record serves the two corners that differ on axis 0, whose entries are nearly always in one slice.
// Where they are not, it is a *stray*: it names only its row, goes to a last bin that every slice
// reads, and is worked out again there. So a tile always has room for its records.
#pragma once

#include "kernels/table_gradient/scatter.cuh"
#include "tile/integer_sums.cuh"

namespace ngpnet {

// A level, or as much of it as one tile can count slices for.
struct Region {
  int level;
  u32 first_entry, n_entries;
  u32 first_slice;  // counting those of all earlier regions
};

// Of the magnitudes of a tile's rows. Its float16 values are stored over 2^exponent().
struct TileBound {
  float largest;
  float total;  // times 2^total_exponent

  NGPNET_FN int exponent() const { return clamp_exponent(exponent_above(largest) - 15); }
};

// Where a bin's records lie within their tile.
struct Span {
  u32 first : 16, count : 16;
};

template <class Config> struct Records {
  using Rule = Scatter<Config>;
  using Value = Choose<Config::floating, float, Half>;
  static constexpr int F = Rule::F, sides = Config::paired ? 2 : 1, per_row = Rule::corners / sides;
  static constexpr u32 slice_entries = 1u << Config::slice_bits;
  // To first order, both corners take one value, split by the weight on axis 0.
  static constexpr bool splits = Config::paired && Rule::parts == 1 && !Config::floating;
  static constexpr int n_values = round_up<int>(splits ? F : sides * F, 4 / sizeof(Value));
  static constexpr int n_words = 1 + n_values * sizeof(Value) / 4, capacity = Config::tile_rows * per_row;
  static constexpr float whole_weight = 32767.f;

  // Word 0, from the low bits: the first corner's slot (13 bits); how many low bits the second's differs in
  // (4 bits), since both an increment and the hash flip a run of them; the second's weight (15 bits).
  using Record = Vector<u32, n_words>;

  Record* records;    // [region][tile][capacity]
  Span* spans;        // [slice, with a last one per region for its strays][tile]
  TileBound* bounds;  // [region][tile]
  int first_region;   // the launch covers a run of regions, and the arrays count from its first
  int n_tiles;        // as laid out, even if `Batch::limit` leaves some empty

  NGPNET_FN Span* spans_of(int region, u32 slice) const {
    const u32 before =
        Config::region(region).first_slice - Config::region(first_region).first_slice + (region - first_region);
    return spans + (before + slice) * n_tiles;
  }
  NGPNET_FN int tile_at(int region, int tile) const { return (region - first_region) * n_tiles + tile; }

  // `flipped` is the exclusive or of the two corners' entries.
  static NGPNET_FN bool can_pair(u32 flipped) { return (flipped & ((flipped + 1) | -slice_entries)) == 0; }

  static NGPNET_FN Record pack(u32 first, u32 flipped, float weight, const float (&values)[n_values]) {
    Record record;
    u32 pairing = count_ones(flipped) << 13;
    if constexpr (splits) pairing |= bits_of(multiply_add(weight, whole_weight, 0x1p23f)) << 17;
    record[0] = first % slice_entries | pairing;
    NGPNET_UNROLL
    for (int i = 1; i < n_words; ++i) {
      if constexpr (is_float<Value>) record[i] = bits_of(values[i - 1]);
      else record[i] = pack_pair<Half>(values[2 * i - 2], values[2 * i - 1]);
    }
    return record;
  }

  // Calls add(feature, slot, factor * value) for all that a record holds, from side `first_side` on.
  template <class Add>
  static NGPNET_FN void unpack(const Record& record, float factor, bool first_side, const Add& add) {
    const auto value = [&](int i) {
      if constexpr (is_float<Value>) return float_from_bits(record[1 + i]);
      else return unpack_pair<Half>(record[1 + i / 2])[i % 2];
    };
    const u32 flipped = (1u << (record[0] >> 13 & 15)) - 1;
    const float upper = float(record[0] >> 17) * (factor * (1.f / whole_weight));
    NGPNET_UNROLL
    for (int k = 0; k < sides; ++k) {
      const bool second = sides == 2 && first_side != bool(k);
      const u32 slot = (record[0] ^ (second ? flipped : 0)) & (slice_entries - 1);
      NGPNET_UNROLL
      for (int f = 0; f < F; ++f) {
        if constexpr (splits) add(f, slot, (second ? upper : factor - upper) * value(f));
        else add(f, slot, factor * (second ? value((sides - 1) * F + f) : value(f)));
      }
    }
  }
};

}  // namespace ngpnet
