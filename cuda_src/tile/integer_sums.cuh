// Sums in shared memory that any number of threads add to. They are integers: shared memory adds
// those natively, and their order does not matter, so the results are the same bits every time.
//
// A barrier must lie between `clear` and `accumulate(visit)`. That calls visit(add) for the block to make
// its add(slot, values) calls, once for each of `sweeps`, and ends with a barrier. `values` is a Vector, whose
// number i goes to slot ^ i. Values and totals count units.
#pragma once

#include "tile/reduce.cuh"

namespace ngpnet {

template <int Threads> NGPNET_FN void clear_words(u32* words, int count) {
  NGPNET_ROLLED
  for (int i = 4 * thread_index(); i < count; i += 4 * Threads) *reinterpret_cast<Vector<u32, 4>*>(words + i) = {};
}

// From a multiple of 4 on.
NGPNET_FN bool any_of_four_words(const u32* first) {
  const Vector<u32, 4> words = *reinterpret_cast<const Vector<u32, 4>*>(first);
  return words[0] | words[1] | words[2] | words[3];
}

// Makes add(slot, values) of add_one(slot, value).
template <class AddOne> NGPNET_FN auto one_by_one(AddOne add_one) {
  return [=](u32 slot, const auto& values) {
    NGPNET_UNROLL
    for (u32 i = 0; i < sizeof(values) / sizeof(float); ++i) add_one(slot ^ i, values[i]);
  };
}

// Makes add(slot, values) for sums of two words. It adds the low word of to_term(slot, value) to low[slot], and calls
// carry(&low[slot], the term, what was there). The compiler keeps atomics in their order, so several are started
// before the first is awaited.
template <class ToTerm, class Carry> NGPNET_FN auto with_carries(u32* low, ToTerm to_term, Carry carry) {
  return [=](u32 slot, const auto& values) {
    constexpr u32 count = sizeof(values) / sizeof(float), together = least(count, 4u);
    NGPNET_UNROLL
    for (u32 first = 0; first < count; first += together) {
      decltype(to_term(slot, 0.f)) terms[together];
      u32 olds[together];
      NGPNET_UNROLL
      for (u32 k = 0; k < together; ++k) {
        terms[k] = to_term(slot ^ (first + k), values[first + k]);
        olds[k] = atomic_add(low + (slot ^ (first + k)), u32(terms[k]));
      }
      NGPNET_UNROLL
      for (u32 k = 0; k < together; ++k) carry(low + (slot ^ (first + k)), terms[k], olds[k]);
    }
  };
}

// One word a slot, for values below 2^22 and totals below 2^31.
template <int Threads, int Capacity> struct NarrowSums {
  static constexpr int value_bits = 22, total_bits = 31, sweeps = 1;
  alignas(16) u32 words[Capacity];

  NGPNET_FN void clear(int used) { clear_words<Threads>(words, used); }

  template <class Visit> NGPNET_FN void accumulate(const Visit& visit) {
    // Adding this leaves the nearest integer in the low bits, at four times the rate of a conversion.
    constexpr float rounder = 0x1.8p23f;
    visit(one_by_one([&](u32 slot, float x) { atomic_add(words + slot, bits_of(x + rounder) - bits_of(rounder)); }));
    sync_block();
  }

  NGPNET_FN bool any_of_four(u32 first) const { return any_of_four_words(words + first); }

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
  static constexpr int value_bits = 54, total_bits = 63, sweeps = 1;
  alignas(16) u32 words[2 * Capacity];  // the low ones, and then the high ones

  NGPNET_FN void clear(int used) { clear_words<Threads>(words, used), clear_words<Threads>(words + Capacity, used); }

  template <class Visit> NGPNET_FN void accumulate(const Visit& visit) {
    visit(with_carries(
        words, [](u32, float value) { return u64(round_to_long(value)); },
        [](u32* low, u64 term, u32 old) { atomic_add(low + Capacity, u32((term + old) >> 32)); }));
    sync_block();
  }

  // From a multiple of 4 on.
  NGPNET_FN Vector<float, 4> four_totals(u32 first) const {
    using Four = Vector<u32, 4>;
    const Four low = *reinterpret_cast<const Four*>(words + first);
    const Four high = *reinterpret_cast<const Four*>(words + first + Capacity);
    Vector<float, 4> totals;
    for (int k = 0; k < 4; ++k) totals[k] = long_to_float(u64(high[k]) << 32 | low[k]);
    return totals;
  }
};

// A unit for each slot, for float32's range. A first sweep finds each slot's largest value, and a
// second adds them with 27 bits below it. The rare overflows are counted in a word of their own.
template <int Threads, int Capacity> struct FloatingSums {
  static constexpr int sweeps = 2;
  alignas(16) u32 low[Capacity], carries[Capacity], largest[Capacity];

  NGPNET_FN void clear(int used) {
    clear_words<Threads>(low, used), clear_words<Threads>(carries, used), clear_words<Threads>(largest, used);
  }

  template <class Visit> NGPNET_FN void accumulate(const Visit& visit) {
    visit(one_by_one([&](u32 slot, float value) { atomic_max(largest + slot, magnitude_bits(value)); }));
    sync_block();
    visit(with_carries(
        low, [&](u32 slot, float value) { return u32(truncate_to_int(rintf(value * power_of_two(-exponent(slot))))); },
        [&](u32* at, u32 term, u32 old) {
          const u32 sum = old + term;
          if (int((old ^ sum) & (term ^ sum)) < 0) atomic_add(carries + (at - low), int(term) < 0 ? ~0u : 1u);
        }));
    sync_block();
  }

  NGPNET_FN Vector<float, 4> four_totals(u32 first) const {
    return {total(first), total(first + 1), total(first + 2), total(first + 3)};
  }

  NGPNET_FN bool any_of_four(u32 first) const { return any_of_four_words(largest + first); }

  NGPNET_FN Vector<float, 4> take_four(u32 first) {
    const Vector<float, 4> totals = four_totals(first);
    for (u32 k = 0; k < 4; ++k) low[first + k] = carries[first + k] = largest[first + k] = 0;
    return totals;
  }

 private:
  NGPNET_FN float total(u32 slot) const {
    if (!is_finite(float_from_bits(largest[slot]))) return not_a_number();
    return multiply_add(float(int(carries[slot])), 0x1p32f, float(int(low[slot]))) * power_of_two(exponent(slot));
  }

  NGPNET_FN int exponent(u32 slot) const { return clamp_exponent(exponent_above(float_from_bits(largest[slot])) - 27); }
};

}  // namespace ngpnet
