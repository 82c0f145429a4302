// Sums in shared memory that any number of threads add to. They are integers: shared memory adds
// those natively, and their order does not matter, so the results are the same bits every time.
//
// A barrier must lie between `clear` and `accumulate(visit)`. That calls visit(add) for the block to make
// its add(slot, value) calls, perhaps more than once, and ends with a barrier. Values and totals count units.
#pragma once

#include "tile/reduce.cuh"

namespace ngpnet {

template <int Threads> NGPNET_FN void clear_words(u32* words, int count) {
  NGPNET_ROLLED
  for (int i = 4 * thread_index(); i < count; i += 4 * Threads) *reinterpret_cast<Vector<u32, 4>*>(words + i) = {};
}

// One word a slot, for values below 2^22 and totals below 2^31.
template <int Threads, int Capacity> struct NarrowSums {
  static constexpr int value_bits = 22, total_bits = 31;
  alignas(16) u32 words[Capacity];

  NGPNET_FN void clear(int used) { clear_words<Threads>(words, used); }

  template <class Visit> NGPNET_FN void accumulate(const Visit& visit) {
    // Adding this leaves the nearest integer in the low bits, at four times the rate of a conversion.
    constexpr float rounder = 0x1.8p23f;
    visit([&](u32 slot, float value) { atomic_add(words + slot, bits_of(value + rounder) - bits_of(rounder)); });
    sync_block();
  }

  // The totals from a multiple of 4 on, whose sums then start anew.
  NGPNET_FN Vector<float, 4> take_four(u32 first) {
    Vector<int, 4>& sums = *reinterpret_cast<Vector<int, 4>*>(words + first);
    const Vector<int, 4> taken = sums;
    sums = {};
    return {float(taken[0]), float(taken[1]), float(taken[2]), float(taken[3])};
  }
};

// Two words a slot, for values below 2^54 and totals below 2^63. No card has a 64-bit addition in shared memory, so the
// carry is passed by hand.
template <int Threads, int Capacity> struct WideSums {
  static constexpr int value_bits = 54, total_bits = 63;
  alignas(16) u32 low[Capacity], high[Capacity];

  NGPNET_FN void clear(int used) { clear_words<Threads>(low, used), clear_words<Threads>(high, used); }

  template <class Visit> NGPNET_FN void accumulate(const Visit& visit) {
    visit([&](u32 slot, float value) {
      const u64 term = round_to_long(value);
      atomic_add(high + slot, u32((term + atomic_add(low + slot, u32(term))) >> 32));
    });
    sync_block();
  }

  NGPNET_FN float total(u32 slot) const { return long_to_float(u64(high[slot]) << 32 | low[slot]); }
};

// A unit for each slot, for float32's range. A first sweep finds each slot's largest value, and a
// second adds them with 27 bits below it. The rare overflows are counted in a word of their own.
template <int Threads, int Capacity> struct FloatingSums {
  alignas(16) u32 low[Capacity], carries[Capacity], largest[Capacity];

  NGPNET_FN void clear(int used) {
    clear_words<Threads>(low, used), clear_words<Threads>(carries, used), clear_words<Threads>(largest, used);
  }

  template <class Visit> NGPNET_FN void accumulate(const Visit& visit) {
    visit([&](u32 slot, float value) { atomic_max(largest + slot, magnitude_bits(value)); });
    sync_block();
    visit([&](u32 slot, float value) {
      const u32 term = truncate_to_int(rintf(value * power_of_two(-exponent(slot))));
      const u32 old = atomic_add(low + slot, term), sum = old + term;
      if (int((old ^ sum) & (term ^ sum)) < 0) atomic_add(carries + slot, int(term) < 0 ? ~0u : 1u);
    });
    sync_block();
  }

  NGPNET_FN float total(u32 slot) const {
    if (!is_finite(float_from_bits(largest[slot]))) return not_a_number();
    return multiply_add(float(int(carries[slot])), 0x1p32f, float(int(low[slot]))) * power_of_two(exponent(slot));
  }

  NGPNET_FN Vector<float, 4> take_four(u32 first) {
    Vector<float, 4> totals;
    for (u32 k = 0; k < 4; ++k)
      totals[k] = total(first + k), low[first + k] = carries[first + k] = largest[first + k] = 0;
    return totals;
  }

 private:
  NGPNET_FN int exponent(u32 slot) const { return clamp_exponent(exponent_above(float_from_bits(largest[slot])) - 27); }
};

}  // namespace ngpnet
