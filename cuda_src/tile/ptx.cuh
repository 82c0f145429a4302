// Every GPU instruction that the kernels use, one named function each. The test suite's emulator
// replaces this one file.
#pragma once

#include "tile/number_formats.cuh"

#define NGPNET_KERNEL(name, threads, blocks_per_multiprocessor) \
  extern "C" __global__ void __launch_bounds__(threads, blocks_per_multiprocessor) name
// For a table at namespace scope that kernels index at run time.
#define NGPNET_TABLE __constant__ constexpr

namespace ngpnet {

// ---- Threads. Blocks have one dimension, and so has each field's grid. Warp-wide functions need all 32 lanes.

NGPNET_FN int thread_index() { return threadIdx.x; }
NGPNET_FN int block_index() { return blockIdx.x; }
NGPNET_FN int block_count() { return gridDim.x; }
NGPNET_FN u32 field_index() { return blockIdx.y; }

// Without these ranges, the compiler allows for a sign in each division of an index. With them, some kernels for older
// cards spill.
NGPNET_FN void assume_launch(u32 threads) {
#if __CUDA_ARCH__ >= 900
  __builtin_assume(threadIdx.x < threads);
  __builtin_assume(int(blockIdx.x) >= 0);
  __builtin_assume(int(gridDim.x) > 0);
#endif
}

NGPNET_FN char* shared_memory() {
  extern __shared__ __align__(128) char ngpnet_shared[];
  return ngpnet_shared;
}

// Ends the kernel with an error unless its block has these threads and at least this much dynamic shared memory.
NGPNET_FN void require_launch(u32 threads, u32 shared_bytes) {
  u32 given;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(given));
  if (blockDim.x != threads || blockDim.y * blockDim.z != 1 || given < shared_bytes) __trap();
}

NGPNET_FN void sync_warp() { __syncwarp(); }
NGPNET_FN void sync_block() { __syncthreads(); }
// Barriers 1 to 15 each join `threads` threads, in whole warps.
NGPNET_FN void sync_group(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
// Counts towards such a barrier, but does not wait. It must have opened before this warp comes to it again.
NGPNET_FN void pass_group(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// T is float, int or u32.
template <class T> NGPNET_FN T shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane); }
template <class T> NGPNET_FN T shuffle_xor(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
template <class T> NGPNET_FN T shuffle_up(T value, int distance) { return __shfl_up_sync(~0u, value, distance); }
NGPNET_FN u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
NGPNET_FN u32 count_ones(u32 bits) { return __popc(bits); }
NGPNET_FN u32 leading_zeros(u32 bits) { return __clz(bits); }

// For |x| < 2^54. Only data-centre cards convert 64-bit numbers quickly, and the others go by two words,
// which may be one short where the low word is 2^31.
#if __CUDA_ARCH__ % 100 == 0 && __CUDA_ARCH__ <= 1000
NGPNET_FN i64 round_to_long(float x) { return __float2ll_rn(x); }
NGPNET_FN float long_to_float(i64 x) { return __ll2float_rn(x); }
#else
NGPNET_FN i64 round_to_long(float x) {
  constexpr float rounder = 0x1.8p55f;  // leaves the nearest multiple of 2^32 in the low bits of a sum
  // Plain additions could be fused with a product that gives x, in some copies of a loop and not in others.
  const float rounded = __fadd_rn(x, rounder);
  return (u64(bits_of(rounded) - bits_of(rounder)) << 32) + __float2int_rn(__fadd_rn(x, rounder - rounded));
}
// Read as signed, the low word cannot cancel the high one.
NGPNET_FN float long_to_float(i64 x) { return fmaf(float(int((x - int(x)) >> 32)), 0x1p32f, float(int(x))); }
#endif

NGPNET_FN u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  for (int mask = 1; mask < 32; mask *= 2) value = greatest(value, shuffle_xor(value, mask));
  return value;
#endif
}

NGPNET_FN u32 warp_sum(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, value);
#else
  for (int mask = 1; mask < 32; mask *= 2) value += shuffle_xor(value, mask);
  return value;
#endif
}

NGPNET_FN u32 warp_or(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(~0u, value);
#else
  for (int mask = 1; mask < 32; mask *= 2) value |= shuffle_xor(value, mask);
  return value;
#endif
}

// Lets a kernel be launched while its predecessor runs, and holds it here until that has ended.
NGPNET_FN void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

NGPNET_FN void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Memory. Atomics return the old value.

template <class T> NGPNET_FN T atomic_add(T* address, T value) { return atomicAdd(address, value); }
template <class T> NGPNET_FN T atomic_max(T* address, T value) { return atomicMax(address, value); }
NGPNET_FN u32 atomic_or(u32* address, u32 bits) { return atomicOr(address, bits); }
NGPNET_FN void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// For data that is used once: it is the first to leave the caches. T is 4, 8 or 16 bytes, aligned.
template <class T> NGPNET_FN T load_streaming(const T* address) {
  union { T value; u32 one; uint2 two; uint4 four; } bits;
  if constexpr (sizeof(T) == 4) bits.one = __ldcs(reinterpret_cast<const u32*>(address));
  if constexpr (sizeof(T) == 8) bits.two = __ldcs(reinterpret_cast<const uint2*>(address));
  if constexpr (sizeof(T) == 16) bits.four = __ldcs(reinterpret_cast<const uint4*>(address));
  return bits.value;
}

template <class T> NGPNET_FN void store_streaming(T* address, T value) {
  union { T value; u32 one; uint2 two; uint4 four; } bits = {value};
  if constexpr (sizeof(T) == 4) __stcs(reinterpret_cast<u32*>(address), bits.one);
  if constexpr (sizeof(T) == 8) __stcs(reinterpret_cast<uint2*>(address), bits.two);
  if constexpr (sizeof(T) == 16) __stcs(reinterpret_cast<uint4*>(address), bits.four);
}

NGPNET_FN u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// By the whole block. It begins with a barrier, and another must come before `from` is written again. The size and
// both addresses are multiples of 16.
template <int Threads> NGPNET_FN void copy_out_of_shared(void* to, const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  sync_block();
  if (thread_index() != Threads - 1) return;
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
               ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
#else
  sync_block();
  NGPNET_UNROLL_BY(4)
  for (u32 i = thread_index(); 16 * i < bytes; i += Threads)
    static_cast<uint4*>(to)[i] = static_cast<const uint4*>(from)[i];
#endif
}

// ---- Copies from global to shared memory in the background, from sm_80 on. A word of shared memory counts the
// `arrivals` of one copy after another. One thread prepares it, and a barrier must follow.

template <int Threads> NGPNET_FN void prepare_arrivals(u64* arrivals) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(shared_address(arrivals))
               : "memory");
#else
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(arrivals)), "n"(Threads) : "memory");
#endif
}

// By `Threads` threads from a multiple of that on. The size and both addresses are multiples of 16.
template <int Threads, int Bytes> NGPNET_FN void start_copy(char* to, const char* from, u64* arrivals) {
  const u32 member = u32(thread_index()) % Threads;
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred first; setp.eq.u32 first, %4, 0;"
      "@first mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
      "@first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];}"
      ::"r"(shared_address(to)), "l"(from), "n"(Bytes), "r"(shared_address(arrivals)), "r"(member) : "memory");
#else
  NGPNET_UNROLL
  for (int first = 0; first < Bytes; first += 16 * Threads) {
    const int i = first + 16 * member;
    if (first + 16 * Threads <= Bytes || i < Bytes)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to + i)), "l"(from + i) : "memory");
  }
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(arrivals)) : "memory");
#endif
}

// By whole warps, for the copy of that number, from 0. The one before must have arrived, and the next not have
// started. Products can then read it.
NGPNET_FN void wait_for_copy(u64* arrivals, u32 number) {
#if __CUDA_ARCH__ >= 900
#define NGPNET_WAIT "try_wait"
#else
#define NGPNET_WAIT "test_wait"
#endif
  asm volatile("{.reg .pred done; again: mbarrier." NGPNET_WAIT ".parity.shared.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(shared_address(arrivals)), "r"(number % 2) : "memory");
#undef NGPNET_WAIT
}

// ---- Pairs of 16-bit numbers. T is Half or BFloat, and the first number is in the low bits.

// Rounds to nearest even. With `Rectify`, negative numbers become 0 and NaN stays NaN.
template <class T, bool Rectify = false> NGPNET_FN u32 pack_pair(float first, float second) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (is_half<T> && Rectify) asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  else if constexpr (is_half<T>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  else if constexpr (Rectify) asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
#else
  if (Rectify && first <= 0.f) first = 0.f;
  if (Rectify && second <= 0.f) second = 0.f;
  if constexpr (is_half<T>) {
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(first), "f"(second));
  } else {
    pair = bfloat_bits(first) | bfloat_bits(second) << 16;
  }
#endif
  return pair;
}

template <class T> NGPNET_FN Vector<float, 2> unpack_pair(u32 pair) {
  if constexpr (is_half<T>) {
    float first, second;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(first), "=f"(second)
        : "r"(pair));
    return {first, second};
  } else {
    return {float_from_bits(pair << 16), float_from_bits(pair & 0xffff0000u)};
  }
}

NGPNET_FN u32 multiply_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// 1 for each half that is above 0, else 0.
NGPNET_FN u32 halves_are_positive(u32 pair) {
  asm("set.gt.f16x2.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
  return pair;
}

// Fills each half of a word with its highest bit.
NGPNET_FN u32 spread_high_bits(u32 word) {
  asm("prmt.b32 %0, %0, 0, 0xbb99;" : "+r"(word));
  return word;
}

// ---- Warp-wide matrix instructions, on 8x8 matrices of 16-bit numbers. In registers, lane i
// holds row i / 4, columns 2 (i % 4) and the next. In shared memory, lane i names row i % 8 of
// matrix i / 8: 16 aligned bytes.

template <bool Transpose> NGPNET_FN void load_matrices(u32 (&m)[4], const void* row) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
  }
}

// sm_90 and up.
NGPNET_FN void store_matrices(void* row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(row)), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");
}

// sums[16x8] += a[16x16] b[16x8], with the fragments of mma.m16n8k16.
template <class T> NGPNET_FN void warp_mma(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
#define NGPNET_MMA(type)                                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                                          \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 800
  if constexpr (is_half<T>) NGPNET_MMA("f16");
  else NGPNET_MMA("bf16");
#else
  static_assert(is_half<T>, "sm_75 has no bfloat16 products");
  NGPNET_UNROLL
  for (int k = 0; k < 2; ++k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
  }
#endif
#undef NGPNET_MMA
}

// sums[16x8] += a[16x8] b[8x8], with the fragments of mma.m16n8k8, from sm_80 on. It ignores each float's last 13 bits.
NGPNET_FN void warp_mma_tf32(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// ---- Warpgroup products (sm_90a): four warps, 64 rows, asynchronous.

// Makes this thread's stores to shared memory visible to later warpgroup products.
NGPNET_FN void fence_shared_for_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
NGPNET_FN void warpgroup_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NGPNET_FN void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> NGPNET_FN void warpgroup_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// Stops the compiler from moving a register's use across the instructions above.
NGPNET_FN void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
NGPNET_FN void pin_register(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// An unswizzled operand of 8x8 matrices, each 128 contiguous bytes. The strides are the bytes
// between neighbouring matrices along the summed dimension, and along the other.
NGPNET_FN u64 matrix_descriptor(const void* first, u32 summed_stride, u32 other_stride) {
  return u64(other_stride >> 4) << 32 | ((summed_stride >> 4) << 16) + (shared_address(first) >> 4);
}

#define NGPNET_SUMS_8(i)                                                                                      \
  "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3]), "+f"(s[i + 4]), "+f"(s[i + 5]), "+f"(s[i + 6]), \
      "+f"(s[i + 7])
#define NGPNET_SUMS_16(i) NGPNET_SUMS_8(i), NGPNET_SUMS_8(i + 8)
#define NGPNET_SUMS_32(i) NGPNET_SUMS_16(i), NGPNET_SUMS_16(i + 16)
#define NGPNET_SUMS_64(i) NGPNET_SUMS_32(i), NGPNET_SUMS_32(i + 32)
#define NGPNET_SUMS_128(i) NGPNET_SUMS_64(i), NGPNET_SUMS_64(i + 64)
#define NGPNET_LIST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NGPNET_LIST_16 NGPNET_LIST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NGPNET_LIST_32 NGPNET_LIST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NGPNET_LIST_64                                                                                    \
  NGPNET_LIST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
                 "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NGPNET_LIST_128                                                                                              \
  NGPNET_LIST_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"   \
                 ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100"       \
                 ", %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116"  \
                 ", %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define NGPNET_WGMMA_OF(type, n, count, operands, ...)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NGPNET_LIST_##count "}, " operands \
               : NGPNET_SUMS_##count(0) : __VA_ARGS__)
#define NGPNET_WGMMA(n, count, operands, ...)                                                \
  if constexpr (N == n && is_half<T>) NGPNET_WGMMA_OF("f16", n, count, operands, __VA_ARGS__); \
  if constexpr (N == n && !is_half<T>) NGPNET_WGMMA_OF("bf16", n, count, operands, __VA_ARGS__)

// s[64xN] (+)= a[64x16] b[16xN], for N a power of two from 16 to 256. Each warp holds 16 rows of `s` and
// `a`, as for `warp_mma`. The 16-byte rows of b's matrices run along the summed dimension, or with
// `Transpose` along N.
template <class T, int N, bool Transpose, bool Add> NGPNET_FN void warpgroup_mma(float* s, const u32 (&a)[4], u64 b) {
#define NGPNET_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(Add)), "n"(int(Transpose))
  NGPNET_WGMMA(16, 8, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14;", NGPNET_INPUTS);
  NGPNET_WGMMA(32, 16, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22;", NGPNET_INPUTS);
  NGPNET_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;", NGPNET_INPUTS);
  NGPNET_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;", NGPNET_INPUTS);
  NGPNET_WGMMA(256, 128, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134;", NGPNET_INPUTS);
#undef NGPNET_INPUTS
}

// s[64xN] += a[64x16] b[16xN] from shared memory, where neither's rows run along the summed dimension.
template <class T, int N> NGPNET_FN void warpgroup_mma_transposed(float* s, u64 a, u64 b) {
  NGPNET_WGMMA(16, 8, "%8, %9, 1, 1, 1, 1, 1;", "l"(a), "l"(b));
  NGPNET_WGMMA(32, 16, "%16, %17, 1, 1, 1, 1, 1;", "l"(a), "l"(b));
  NGPNET_WGMMA(64, 32, "%32, %33, 1, 1, 1, 1, 1;", "l"(a), "l"(b));
  NGPNET_WGMMA(128, 64, "%64, %65, 1, 1, 1, 1, 1;", "l"(a), "l"(b));
  NGPNET_WGMMA(256, 128, "%128, %129, 1, 1, 1, 1, 1;", "l"(a), "l"(b));
}

}  // namespace ngpnet
