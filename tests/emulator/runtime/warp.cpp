// Instructions that exchange values between the lanes of a warp.
#include <string.h>

#include "fragments.h"

namespace ngpnet::emulator {
namespace {

struct MatrixMove {
  u32* registers;
  void* row;
  bool transpose;
};

// Lane 8 i + r names row r of matrix i.
u16* row_of(void* const* lanes, int matrix, int row) {
  return static_cast<u16*>(operands_of<MatrixMove>(lanes, 8 * matrix + row).row);
}

void check_row(const void* row, Site site) {
  if (size_t(row) % 16 || !shared_memory->holds(row, 16)) {
    fail("a matrix row (%s:%d) must be 16 aligned bytes of shared memory, but is at %s", site.file, site.line,
         describe(row));
  }
}

}  // namespace

u32 shuffle(u32 bits, int source_lane, Site site) {
  struct Shuffle {
    u32 offered;
    int source_lane;
    u32 received;
  } mine = {bits, source_lane, 0};
  meet_warp("shuffle", site, &mine, [](void* const* lanes) {
    for (int lane = 0; lane < warp_lanes; ++lane) {
      Shuffle& shuffle = operands_of<Shuffle>(lanes, lane);
      shuffle.received = operands_of<Shuffle>(lanes, shuffle.source_lane).offered;
    }
  });
  return mine.received;
}

u32 ballot(bool vote, Site site) {
  u32 mine = vote;
  meet_warp("ballot", site, &mine, [](void* const* lanes) {
    u32 votes = 0;
    for (int lane = 0; lane < warp_lanes; ++lane) votes |= operands_of<u32>(lanes, lane) << lane;
    for (int lane = 0; lane < warp_lanes; ++lane) operands_of<u32>(lanes, lane) = votes;
  });
  return mine;
}

void load_matrices(u32* matrices, const void* row, bool transpose, Site site) {
  check_row(row, site);
  MatrixMove mine = {matrices, const_cast<void*>(row), transpose};
  meet_warp("load_matrices", site, &mine, [](void* const* lanes) {
    for (int lane = 0; lane < warp_lanes; ++lane) {
      const MatrixMove& move = operands_of<MatrixMove>(lanes, lane);
      const int group = group_of(lane), pair = pair_of(lane);
      for (int i = 0; i < 4; ++i) {
        if (move.transpose) move.registers[i] = row_of(lanes, i, pair)[group] | row_of(lanes, i, pair + 1)[group] << 16;
        else memcpy(&move.registers[i], row_of(lanes, i, group) + pair, 4);
      }
    }
  });
}

void store_matrices(void* row, const u32* matrices, Site site) {
  check_row(row, site);
  MatrixMove mine = {const_cast<u32*>(matrices), row, false};
  meet_warp("store_matrices", site, &mine, [](void* const* lanes) {
    for (int lane = 0; lane < warp_lanes; ++lane) {
      const u32* registers = operands_of<MatrixMove>(lanes, lane).registers;
      for (int i = 0; i < 4; ++i) memcpy(row_of(lanes, i, group_of(lane)) + pair_of(lane), &registers[i], 4);
    }
  });
}

void warp_mma(Format format, float* sums, const u32* a, u32 b0, u32 b1, Site site) {
  struct Mma {
    Format format;
    float* sums;
    const u32* a;
    u32 b[2];
  } mine = {format, sums, a, {b0, b1}};
  meet_warp("warp_mma", site, &mine, [](void* const* lanes) {
    LeftOperand a;
    RightOperand b;
    for (int lane = 0; lane < warp_lanes; ++lane) {
      const Mma& mma = operands_of<Mma>(lanes, lane);
      place_left_fragment(a, mma.format, lane, mma.a);
      for (int i = 0; i < 4; ++i) {
        b[pair_of(lane) + i % 2 + i / 2 * 8][group_of(lane)] = value_of(mma.format, u16(mma.b[i / 2] >> i % 2 * 16));
      }
    }
    multiply(a, b, true, [&](int lane) { return operands_of<Mma>(lanes, lane).sums; });
  });
}

void warp_mma_tf32(float* sums, const u32* a, u32 b0, u32 b1, Site site) {
  struct Mma {
    float* sums;
    const u32* a;
    u32 b[2];
  } mine = {sums, a, {b0, b1}};
  meet_warp("warp_mma_tf32", site, &mine, [](void* const* lanes) {
    const auto tf32 = [](u32 bits) { return float_from_bits(bits >> 13 << 13); };
    LeftOperand a = {};
    RightOperand b = {};
    for (int lane = 0; lane < warp_lanes; ++lane) {
      const Mma& mma = operands_of<Mma>(lanes, lane);
      for (int i = 0; i < 4; ++i) a[group_of(lane) + i % 2 * 8][lane % 4 + i / 2 * 4] = tf32(mma.a[i]);
      for (int i = 0; i < 2; ++i) b[lane % 4 + i * 4][group_of(lane)] = tf32(mma.b[i]);
    }
    multiply(a, b, true, [&](int lane) { return operands_of<Mma>(lanes, lane).sums; });
  });
}

}  // namespace ngpnet::emulator
