// The host's twin of cuda_src/tile/ptx.cuh, in the same order. What one thread does alone is plain C++, since threads
// change over only at barriers and warp-wide instructions. A new one of those passes its work to `meet_warp`.
#pragma once

#include "runtime.h"
#include "tile/number_formats.cuh"

#define NGPNET_KERNEL(name, threads, blocks_per_multiprocessor)                                \
  extern "C" __attribute__((visibility("default"))) const int ngpnet_most_threads = (threads); \
  static void name
#define NGPNET_TABLE constexpr
// The last parameters of a warp-wide function: lanes must agree on them, and errors quote them.
#define NGPNET_CALLER const char *file = __builtin_FILE(), int line = __builtin_LINE()

namespace ngpnet {

// ---- Threads

NGPNET_FN int thread_index() { return emulator::position.thread; }
NGPNET_FN int block_index() { return emulator::position.block; }
NGPNET_FN int block_count() { return emulator::position.blocks; }
NGPNET_FN u32 field_index() { return emulator::position.field; }
NGPNET_FN char* shared_memory() { return emulator::position.shared; }

NGPNET_FN void assume_launch(u32 threads) {
  if (u32(thread_index()) >= threads) emulator::fail("thread %d is not among the %u assumed", thread_index(), threads);
}

// The emulator's own checks of bounds stand in for this one.
NGPNET_FN void require_launch(u32, u32) {}

NGPNET_FN void sync_warp(NGPNET_CALLER) { emulator::sync_warp({file, line}); }
NGPNET_FN void sync_block(NGPNET_CALLER) { emulator::sync_block({file, line}); }
NGPNET_FN void sync_group(int barrier, int threads, NGPNET_CALLER) {
  emulator::join_group(barrier, threads, true, {file, line});
}
NGPNET_FN void pass_group(int barrier, int threads, NGPNET_CALLER) {
  emulator::join_group(barrier, threads, false, {file, line});
}

template <class T> NGPNET_FN T shuffle(T value, int lane, NGPNET_CALLER) {
  return bit_cast<T>(emulator::shuffle(bit_cast<u32>(value), lane & 31, {file, line}));
}

template <class T> NGPNET_FN T shuffle_xor(T value, int mask, NGPNET_CALLER) {
  return shuffle(value, thread_index() ^ mask, file, line);
}

template <class T> NGPNET_FN T shuffle_up(T value, int distance, NGPNET_CALLER) {
  const int lane = thread_index() & 31, source = lane - (distance & 31);
  return shuffle(value, source < 0 ? lane : source, file, line);
}

NGPNET_FN u32 ballot(bool vote, NGPNET_CALLER) { return emulator::ballot(vote, {file, line}); }
NGPNET_FN u32 count_ones(u32 bits) { return __builtin_popcount(bits); }
NGPNET_FN u32 leading_zeros(u32 bits) { return bits ? __builtin_clz(bits) : 32; }
NGPNET_FN i64 round_to_long(float x) { return llrintf(x); }
NGPNET_FN float long_to_float(i64 x) { return float(x); }

NGPNET_FN u32 warp_max(u32 value, NGPNET_CALLER) {
  for (int mask = 1; mask < 32; mask *= 2) value = greatest(value, shuffle_xor(value, mask, file, line));
  return value;
}

NGPNET_FN u32 warp_sum(u32 value, NGPNET_CALLER) {
  for (int mask = 1; mask < 32; mask *= 2) value += shuffle_xor(value, mask, file, line);
  return value;
}

NGPNET_FN u32 warp_or(u32 value, NGPNET_CALLER) {
  for (int mask = 1; mask < 32; mask *= 2) value |= shuffle_xor(value, mask, file, line);
  return value;
}

// Launches run one after another.
NGPNET_FN void wait_for_previous_kernel() {}
NGPNET_FN void let_next_kernel_start() {}

// ---- Memory

template <class T> NGPNET_FN T atomic_add(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

template <class T> NGPNET_FN T atomic_max(T* address, T value) {
  const T old = *address;
  *address = greatest(old, value);
  return old;
}

NGPNET_FN u32 atomic_or(u32* address, u32 bits) {
  const u32 old = *address;
  *address = old | bits;
  return old;
}

NGPNET_FN void prefetch_to_l2(const void*) {}

template <class T> NGPNET_FN T load_streaming(const T* address) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8 || sizeof(T) == 16);
  emulator::check_alignment(address, sizeof(T));
  return *address;
}

template <class T> NGPNET_FN void store_streaming(T* address, T value) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8 || sizeof(T) == 16);
  emulator::check_alignment(address, sizeof(T));
  *address = value;
}

using emulator::shared_address;

template <int Threads> NGPNET_FN void copy_out_of_shared(void* to, const void* from, u32 bytes) {
  if (bytes % 16 != 0) emulator::fail("a copy of %u bytes, which is no multiple of 16", bytes);
  emulator::check_alignment(to, 16), emulator::check_alignment(from, 16);
  sync_block();
  for (u32 i = 16 * thread_index(); i < bytes; i += 16 * Threads)
    __builtin_memcpy(static_cast<char*>(to) + i, static_cast<const char*>(from) + i, 16);
}

// ---- Copies in the background. One spoils its target at once, and arrives only when it is waited for.

struct Copy {
  char* to;
  const char* from;
  u32 bytes, n_started;

  static Copy& of(u64* arrivals) {
    static Copy by_word[32];
    return by_word[shared_address(arrivals) / 8 % 32];
  }
};

template <int Threads> NGPNET_FN void prepare_arrivals(u64* arrivals) { Copy::of(arrivals) = {}; }

template <int Threads, int Bytes> NGPNET_FN void start_copy(char* to, const char* from, u64* arrivals) {
  static_assert(Bytes % 16 == 0);
  if (thread_index() % Threads != 0) return;
  Copy& copy = Copy::of(arrivals);
  if (copy.bytes) emulator::fail("a copy starts, but nobody has waited for the one before");
  emulator::check_alignment(to, 16), emulator::check_alignment(from, 16);
  __builtin_memset(to, 0xff, Bytes);
  copy = {to, from, Bytes, copy.n_started + 1};
  emulator::wake_warps();
}

NGPNET_FN void wait_for_copy(u64* arrivals, u32 number, NGPNET_CALLER) {
  Copy& copy = Copy::of(arrivals);
  sync_warp(file, line);  // so that all lanes see the same
  while (copy.n_started == number && !copy.bytes) emulator::sleep_warp({file, line});
  if (number + 1 != copy.n_started) emulator::fail("copy %u is awaited, but %u have started", number, copy.n_started);
  if (!copy.bytes) return;
  __builtin_memcpy(copy.to, copy.from, copy.bytes);
  copy.bytes = 0;
  emulator::fence_shared_for_products();
}

// ---- Pairs of 16-bit numbers

template <class T> constexpr auto format_of = is_half<T> ? emulator::Format::half : emulator::Format::bfloat;

template <class T, bool Rectify = false> NGPNET_FN u32 pack_pair(float first, float second) {
  return emulator::pack_pair(format_of<T>, Rectify, first, second);
}

template <class T> NGPNET_FN Vector<float, 2> unpack_pair(u32 pair) {
  return {emulator::widen(format_of<T>, u16(pair)), emulator::widen(format_of<T>, u16(pair >> 16))};
}

using emulator::multiply_halves;
using emulator::halves_are_positive;

NGPNET_FN u32 spread_high_bits(u32 word) { return (word >> 15 & 0x10001) * 0xffff; }

// ---- Warp-wide matrix instructions

template <bool Transpose> NGPNET_FN void load_matrices(u32 (&m)[4], const void* row, NGPNET_CALLER) {
  emulator::load_matrices(m, row, Transpose, {file, line});
}

NGPNET_FN void store_matrices(void* row, const u32 (&m)[4], NGPNET_CALLER) {
  emulator::store_matrices(row, m, {file, line});
}

template <class T> NGPNET_FN void warp_mma(float* sums, const u32 (&a)[4], u32 b0, u32 b1, NGPNET_CALLER) {
  emulator::warp_mma(format_of<T>, sums, a, b0, b1, {file, line});
}

NGPNET_FN void warp_mma_tf32(float* sums, const u32 (&a)[4], u32 b0, u32 b1, NGPNET_CALLER) {
  emulator::warp_mma_tf32(sums, a, b0, b1, {file, line});
}

// ---- Warpgroup products

using emulator::fence_shared_for_products;
NGPNET_FN void warpgroup_begin(NGPNET_CALLER) { emulator::warpgroup_begin({file, line}); }
NGPNET_FN void warpgroup_commit(NGPNET_CALLER) { emulator::warpgroup_commit({file, line}); }
template <int Pending> NGPNET_FN void warpgroup_wait(NGPNET_CALLER) { emulator::warpgroup_wait(Pending, {file, line}); }
NGPNET_FN void pin_register(float&) {}
NGPNET_FN void pin_register(u32&) {}

NGPNET_FN u64 matrix_descriptor(const void* first, u32 summed_stride, u32 other_stride) {
  return u64(other_stride / 16) << 32 | u64(summed_stride / 16) << 16 | shared_address(first) / 16;
}

template <class T, int N, bool Transpose, bool Add>
NGPNET_FN void warpgroup_mma(float* s, const u32 (&a)[4], u64 b, NGPNET_CALLER) {
  static_assert(N == 16 || N == 32 || N == 64 || N == 128 || N == 256);
  emulator::warpgroup_mma({format_of<T>, N, Add, false, Transpose, s, a, 0, b}, {file, line});
}

template <class T, int N> NGPNET_FN void warpgroup_mma_transposed(float* s, u64 a, u64 b, NGPNET_CALLER) {
  static_assert(N == 16 || N == 32 || N == 64 || N == 128 || N == 256);
  emulator::warpgroup_mma({format_of<T>, N, true, true, true, s, nullptr, a, b}, {file, line});
}

}  // namespace ngpnet
