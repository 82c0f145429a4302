// What a kernel can ask of the emulator's runtime library. Every kernel parses this, so it includes no library header.
#pragma once

#include "math/scalar.cuh"

#pragma GCC visibility push(default)
namespace ngpnet::emulator {

// Where a kernel calls an instruction.
struct Site {
  const char* file;
  int line;
};

// The running thread.
struct Position {
  int thread, block, blocks, field, fields;
  char* shared;
};
extern Position position;

// Ends the launch with an error that also names the kernel, the block and the thread.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// A warp-wide instruction. Each lane offers its operands and waits; the last to arrive runs `work` on all 32.
using WarpWork = void (*)(void* const* operands_by_lane);
void meet_warp(const char* instruction, Site site, void* operands, WarpWork work);

void sync_warp(Site site);
void sync_block(Site site);
void join_group(int barrier, int threads, bool waits, Site site);
// A warp that sleeps runs again once another wakes all that do.
void sleep_warp(Site site);
void wake_warps();
u32 shuffle(u32 bits, int source_lane, Site site);
u32 ballot(bool vote, Site site);

u32 shared_address(const void* pointer);
void check_alignment(const void* address, int bytes);

enum class Format { half, bfloat };
u32 pack_pair(Format format, bool rectify, float first, float second);
float widen(Format format, u16 bits);
u32 multiply_halves(u32 a, u32 b);
u32 halves_are_positive(u32 pair);

void load_matrices(u32* matrices, const void* row, bool transpose, Site site);
void store_matrices(void* row, const u32* matrices, Site site);
void warp_mma(Format format, float* sums, const u32* a, u32 b0, u32 b1, Site site);
void warp_mma_tf32(float* sums, const u32* a, u32 b0, u32 b1, Site site);

// A wgmma.m64nNk16, as one lane issues it. `a` is null where that operand is in shared memory.
struct Product {
  Format format;
  int n;
  bool add, transpose_a, transpose_b;
  float* sums;
  const u32* a;
  u64 a_descriptor, b_descriptor;
};

void fence_shared_for_products();
void warpgroup_begin(Site site);
void warpgroup_mma(Product product, Site site);
void warpgroup_commit(Site site);
void warpgroup_wait(int pending, Site site);

// The emulator's compiler step ends each kernel's source with an entry point that calls this.
template <class Argument> void call_kernel(void (*kernel)(Argument), void** arguments) {
  kernel(*static_cast<Argument*>(arguments[0]));
}

template <class Argument> constexpr int argument_bytes(void (*)(Argument)) { return sizeof(Argument); }

}  // namespace ngpnet::emulator
#pragma GCC visibility pop
