// What the parts of the runtime library share. One launch runs at a time, so its state is global.
#pragma once

#include <stddef.h>

#include "runtime.h"

namespace ngpnet::emulator {

constexpr int warp_lanes = 32, most_warps = 32, most_threads = most_warps * warp_lanes;

// ---- threads.cpp

using Entry = void (*)(void** arguments);

// Returns the reason if the kernel failed, else null.
const char* run_grid(Entry entry, void** arguments, int blocks, int fields, int threads, size_t shared_bytes);
bool is_inside_kernel();
inline int warp_index() { return position.thread / warp_lanes; }

template <class T> T& operands_of(void* const* operands_by_lane, int lane) {
  return *static_cast<T*>(operands_by_lane[lane]);
}

// ---- memory.cpp

// Bytes that start as NaNs and end as near to an inaccessible page as their alignment allows. The gap before that page,
// and a little ahead of the bytes, holds a pattern: reading it gives NaN, and writing it shows afterwards.
class GuardedMemory {
 public:
  GuardedMemory(size_t bytes, size_t alignment);
  GuardedMemory(const GuardedMemory&) = delete;
  ~GuardedMemory();

  char* data() const { return data_; }  // null if memory ran out
  size_t size() const { return size_; }
  void poison();
  bool holds(const void* address, size_t bytes) const;
  bool is_near(const void* address) const;
  // An address just outside the bytes that has been written since the last call, or null.
  const char* take_stray_write();

 private:
  char margin_byte(const char* address) const;

  char *mapping_ = nullptr, *data_ = nullptr, *margin_end_ = nullptr;
  size_t size_, mapping_size_;
  u16 pattern_;
};

extern GuardedMemory* shared_memory;
// Where the launch's bytes start in the shared address space; sm_80 and later keep the first KiB for themselves.
constexpr u32 shared_base = 1024;

char* allocate(size_t bytes);
bool release(void* address);
// The allocation whose bytes or guards hold `address`, or null.
const GuardedMemory* allocation_near(const void* address);
const char* take_stray_device_write();
// Such as "byte 512 of a device allocation of 512 bytes". Valid until the next call.
const char* describe(const void* address);

// ---- faults.cpp

// While one lives, a kernel's bad access fails its launch and leaves the process running.
struct FaultTrap {
  FaultTrap();
  ~FaultTrap();
};

// Writes an addr2line command that prints the kernel's call stack.
void write_call_stack(char* text, size_t capacity, Entry entry);

// ---- meter.cpp

// Each is called when one has ended.
void meter_block();
void meter_launch();

// ---- products.cpp

void reset_products();
// The running warp's lanes have met, so products now see the stores that any of them has fenced.
void publish_fenced_stores();
void check_products_ended(int warps);

}  // namespace ngpnet::emulator
