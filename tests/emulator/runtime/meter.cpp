// Counts the steps of kernels that were compiled for it. A step is one thread's run of code without a branch.
#include "internal.h"

extern "C" {
struct Meter {
  ngpnet::u64 total;
  ngpnet::u64 critical_path;  // the sum over the launches of each one's longest block
} ngpnet_emulated_meter;
}

namespace ngpnet::emulator {
namespace {

u64 block_steps, longest_block;

}  // namespace

// With -fsanitize-coverage=trace-pc, the compiler calls this in every basic block.
extern "C" void __sanitizer_cov_trace_pc() { ++block_steps; }

void meter_block() {
  ngpnet_emulated_meter.total += block_steps;
  longest_block = greatest(longest_block, block_steps);
  block_steps = 0;
}

void meter_launch() {
  ngpnet_emulated_meter.critical_path += longest_block;
  longest_block = block_steps = 0;
}

}  // namespace ngpnet::emulator
