// A set of numbers in shared memory, which gives each member its rank: how many members are smaller.
#pragma once

#include "tile/reduce.cuh"

namespace ngpnet {

// For numbers below `Range`. Barriers must part `clear`, the calls of `insert`, `count_members` and the queries.
template <int Threads, int Range> struct RankedSet {
  struct alignas(8) Word {
    u32 members, before;
  };
  Word words[divide_up(Range, 32)];

  // Each of these takes the range that is in use.
  NGPNET_FN void clear(u32 range) {
    NGPNET_ROLLED
    for (u32 i = thread_index(); 32 * i < range; i += Threads) words[i].members = 0;
  }

  NGPNET_FN void insert(u32 number) { atomic_or(&words[number / 32].members, 1u << number % 32); }

  NGPNET_FN u32 count_members(u32 range, void* exchange) {
    u32 count = 0;
    NGPNET_ROLLED
    for (u32 first = 0; 32 * first < range; first += Threads) {
      const u32 i = first + thread_index();
      const u32 own = 32 * i < range ? count_ones(words[i].members) : 0;
      const Prefix prefix = block_prefix<Threads>(own, exchange, 32 * (first + Threads) < range);
      if (32 * i < range) words[i].before = count + prefix.before;
      count += prefix.total;
    }
    return count;
  }

  NGPNET_FN bool contains(u32 number) const { return words[number / 32].members >> number % 32 & 1; }

  NGPNET_FN u32 rank(u32 number) const {
    const Word word = words[number / 32];
    return word.before + count_ones(word.members & ((1u << number % 32) - 1));
  }

  // The block's threads share the calls of visit(rank, number).
  template <class Visit> NGPNET_FN void for_each_member(u32 range, const Visit& visit) const {
    NGPNET_ROLLED
    for (u32 i = thread_index(); 32 * i < range; i += Threads) {
      Word word = words[i];
      for (; word.members; word.members &= word.members - 1) {
        visit(word.before++, 32 * i + 31 - leading_zeros(word.members & -word.members));
      }
    }
  }
};

}  // namespace ngpnet
