// Runs a grid, a block at a time, with a fiber for each thread.
//
// A lane runs until it must meet the rest of its warp, and a warp until it must wait at a barrier. That is as far from
// lockstep as a GPU may get, so a missing barrier gives a wrong result. The order is random, but fixed for each block.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fiber.h"
#include "internal.h"

namespace ngpnet::emulator {

Position position;

namespace {

constexpr int barrier_count = 16;
constexpr size_t stack_bytes = 512 << 10;

// Masks have a bit for each lane.
struct Warp {
  u32 live, arrived;
  const char* instruction;  // that the arrived lanes wait at
  Site site;
  WarpWork work;
  void* operands[warp_lanes];
};

struct Barrier {
  u32 warps;    // a bit for each that has come
  u32 waiting;  // and for those of them that did not pass on
  int threads;  // that it waits for; 0 stands for all that have not returned
};

struct Block {
  Warp warps[most_warps];
  Barrier barriers[barrier_count];
  u32 live_warps, ready_warps, sleeping_warps;
  bool lanes_descend;
  u64 random_state;
};

Block block;
// The loop over blocks has a fiber of its own, so that `fail` can return to the caller from anywhere.
Fiber caller, block_loop, fibers[most_threads];
int block_threads;
Entry kernel_entry;
void** kernel_arguments;
thread_local bool inside_kernel;
char failure[4096];

// A thread's stack, above an inaccessible page.
char* stack_of(int thread) {
  static char* stacks[most_threads];
  if (!stacks[thread]) {
    const size_t page = getpagesize();
    void* mapping = mmap(nullptr, page + stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) fail("no memory for a stack");
    mprotect(mapping, page, PROT_NONE);
    stacks[thread] = static_cast<char*>(mapping) + page;
  }
  return stacks[thread];
}

u32 random_below(u32 limit) {
  u64 bits = block.random_state += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9;
  return u32((bits ^ bits >> 29) >> 32) % limit;
}

u32 low_bits(int count) { return count >= 32 ? ~0u : (1u << count) - 1; }
u32 lane_bit() { return 1u << position.thread % warp_lanes; }

int first_thread(int warp, u32 lanes) {
  return warp * warp_lanes + (block.lanes_descend ? 31 - __builtin_clz(lanes) : __builtin_ctz(lanes));
}

void switch_to(int thread) {
  const int from = position.thread;
  position.thread = thread;
  if (thread != from) fibers[from].switch_to(fibers[thread]);
}

[[noreturn]] void fail_for_deadlock() {
  char text[2048] = {};
  size_t length = 0;
  for (int index = 0; index < barrier_count && length < sizeof text; ++index) {
    const Barrier& barrier = block.barriers[index];
    if (!barrier.waiting) continue;
    const Site& site = block.warps[__builtin_ctz(barrier.waiting)].site;
    length += snprintf(text + length, sizeof text - length, "; warps 0x%x wait at barrier %d (%s:%d)", barrier.waiting,
                       index, site.file, site.line);
  }
  fail("deadlock%s%s", text, block.sleeping_warps ? "; a copy is awaited that has not started" : "");
}

int first_thread_of_random_warp() {
  u32 warps = block.ready_warps;
  for (int skipped = random_below(__builtin_popcount(warps)); skipped > 0; --skipped) warps &= warps - 1;
  const int warp = __builtin_ctz(warps);
  return first_thread(warp, block.warps[warp].live);
}

void leave_warp() {
  if (block.ready_warps) return switch_to(first_thread_of_random_warp());
  if (block.live_warps) fail_for_deadlock();
  fibers[position.thread].switch_to(block_loop);
}

void release_if_complete(Barrier& barrier) {
  const bool complete = barrier.threads ? __builtin_popcount(barrier.warps) * warp_lanes == barrier.threads
                                        : barrier.warps == block.live_warps;
  if (!complete) return;
  block.ready_warps |= barrier.waiting;
  barrier = {};
}

// ---- Barriers. Unlike other warp-wide instructions, they do without the lanes that have returned.

struct Arrival {
  int barrier, threads, waits;
};

void pass_warp_barrier(void* const*) {}

// A warp counts as 32 threads, however many of its lanes are left.
void arrive_at_barrier(void* const* operands) {
  const u32 live = block.warps[warp_index()].live;
  const Arrival arrival = operands_of<Arrival>(operands, __builtin_ctz(live));
  for (u32 lanes = live; lanes; lanes &= lanes - 1) {
    if (memcmp(operands[__builtin_ctz(lanes)], &arrival, sizeof arrival)) fail("lanes name different barriers");
  }
  Barrier& barrier = block.barriers[arrival.barrier];
  if (barrier.warps && barrier.threads != arrival.threads) {
    fail("barrier %d is asked to join both %d and %d threads", arrival.barrier, barrier.threads, arrival.threads);
  }
  const u32 own = 1u << warp_index(), waiting = arrival.waits ? own : 0;
  if (barrier.warps & own) fail("a warp comes to barrier %d twice before it opens", arrival.barrier);
  barrier = {barrier.warps | own, barrier.waiting | waiting, arrival.threads};
  block.ready_warps &= ~waiting;
  release_if_complete(barrier);
}

void fall_asleep(void* const*) {
  block.sleeping_warps |= 1u << warp_index();
  block.ready_warps &= ~block.sleeping_warps;
}

// Every live lane has arrived.
void complete_meeting(Warp& warp) {
  if (warp.live != ~0u && warp.work != pass_warp_barrier && warp.work != arrive_at_barrier) {
    fail("divergent %s (%s:%d): lanes 0x%08x have returned", warp.instruction, warp.site.file, warp.site.line,
         ~warp.live);
  }
  warp.arrived = 0;
  publish_fenced_stores();
  warp.work(warp.operands);
  if (warp.work == arrive_at_barrier || warp.work == fall_asleep) leave_warp();
}

[[noreturn]] void run_thread() {
  kernel_entry(kernel_arguments);
  Warp& warp = block.warps[warp_index()];
  warp.live &= ~lane_bit();
  if (warp.live) {
    if (warp.arrived == warp.live) complete_meeting(warp);
    switch_to(first_thread(warp_index(), warp.live & ~warp.arrived));
  } else {
    block.live_warps &= ~(1u << warp_index());
    block.ready_warps &= block.live_warps;
    release_if_complete(block.barriers[0]);
    leave_warp();
  }
  __builtin_unreachable();
}

void run_block(int threads) {
  const int warps = divide_up(threads, warp_lanes);
  block = {};
  block.live_warps = block.ready_warps = low_bits(warps);
  block.lanes_descend = position.block % 2 == 0;
  block.random_state = position.block;
  for (int warp = 0; warp < warps; ++warp) block.warps[warp].live = low_bits(threads - warp * warp_lanes);
  // Stacks end at different offsets in their pages, or a warp's would all compete for one cache set.
  for (int thread = 0; thread < threads; ++thread) {
    fibers[thread].start(stack_of(thread), stack_bytes - thread % warp_lanes * 128, run_thread);
  }
  shared_memory->poison();
  reset_products();
  position.thread = first_thread_of_random_warp();
  block_loop.switch_to(fibers[position.thread]);
  check_products_ended(warps);
  meter_block();
  if (const char* address = shared_memory->take_stray_write()) fail("out-of-bounds write to %s", describe(address));
}

[[noreturn]] void run_blocks() {
  // Neither ascending nor descending: the odd blocks from the first, then the even ones from the last.
  // Fields take turns, so that one which used another's scratch would spoil it.
  const auto run_each_field = [] {
    for (position.field = position.fields - 1; position.field >= 0; --position.field) run_block(block_threads);
  };
  for (position.block = 1; position.block < position.blocks; position.block += 2) run_each_field();
  for (position.block = (position.blocks - 1) & ~1; position.block >= 0; position.block -= 2) run_each_field();
  block_loop.switch_to(caller);
  __builtin_unreachable();
}

}  // namespace

bool is_inside_kernel() { return inside_kernel; }

void fail(const char* format, ...) {
  size_t length = snprintf(failure, sizeof failure, "block %d, thread %d: ", position.block, position.thread);
  va_list values;
  va_start(values, format);
  vsnprintf(failure + length, sizeof failure - length, format, values);
  va_end(values);
  length = strlen(failure);
  write_call_stack(failure + length, sizeof failure - length, kernel_entry);
  Fiber().switch_to(caller);
  __builtin_unreachable();
}

const char* run_grid(Entry entry, void** arguments, int blocks, int fields, int threads, size_t shared_bytes) {
  alignas(16) static char launch_stack[stack_bytes];
  GuardedMemory shared(shared_bytes, 128);
  const FaultTrap trap;
  shared_memory = &shared;
  position = {0, 0, blocks, 0, fields, shared.data()};
  kernel_entry = entry;
  kernel_arguments = arguments;
  block_threads = threads;
  failure[0] = 0;

  inside_kernel = true;
  block_loop.start(launch_stack, sizeof launch_stack, run_blocks);
  caller.switch_to(block_loop);
  inside_kernel = false;
  meter_launch();
  shared_memory = nullptr;

  const char* stray = take_stray_device_write();
  if (stray && !failure[0]) snprintf(failure, sizeof failure, "out-of-bounds write to %s", describe(stray));
  return failure[0] ? failure : nullptr;
}

void meet_warp(const char* instruction, Site site, void* operands, WarpWork work) {
  Warp& warp = block.warps[warp_index()];
  if (!warp.arrived) {
    warp.instruction = instruction;
    warp.site = site;
    warp.work = work;
  } else if (work != warp.work || site.line != warp.site.line || site.file != warp.site.file) {
    fail("divergent %s (%s:%d): lanes 0x%08x wait at %s (%s:%d)", instruction, site.file, site.line, warp.arrived,
         warp.instruction, warp.site.file, warp.site.line);
  }
  warp.operands[position.thread % warp_lanes] = operands;
  warp.arrived |= lane_bit();
  if (warp.arrived == warp.live) complete_meeting(warp);
  else switch_to(first_thread(warp_index(), warp.live & ~warp.arrived));
}

void sync_warp(Site site) { meet_warp("sync_warp", site, nullptr, pass_warp_barrier); }

void sync_block(Site site) {
  Arrival arrival = {0, 0, true};
  meet_warp("sync_block", site, &arrival, arrive_at_barrier);
}

// As on a GPU, a warp that has returned is no excuse here: the barrier waits for the number it was given.
void join_group(int barrier, int threads, bool waits, Site site) {
  if (barrier < 1 || barrier >= barrier_count || threads <= 0 || threads % warp_lanes) {
    fail("sync_group(%d, %d) (%s:%d) needs a barrier from 1 to 15 and whole warps", barrier, threads, site.file,
         site.line);
  }
  Arrival arrival = {barrier, threads, waits};
  meet_warp(waits ? "sync_group" : "pass_group", site, &arrival, arrive_at_barrier);
}

void sleep_warp(Site site) { meet_warp("wait_for_copy", site, nullptr, fall_asleep); }

void wake_warps() { block.ready_warps |= block.sleeping_warps, block.sleeping_warps = 0; }

}  // namespace ngpnet::emulator
