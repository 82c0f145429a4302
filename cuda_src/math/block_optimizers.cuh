// What Novograd and Shampoo share. They need sums over whole blocks of parameters: a matrix, a bias or a
// grid level. A step is a few phases, in each of which `n_shares` teams split every block between them.
//
// A team is a block of GPU threads, or one CPU thread. Its calls return when its share of them is done:
//   for_each(n, visit), sum(n, term)          over [0, n)
//   multiply(rows, columns, depth, a, b, put)  calls put(row * columns + column, that element of a b)
//   alone()                                    the same team, with the whole of each call for its share
#pragma once

#include "math/optimizers.cuh"

namespace ngpnet {

// Packed by ngpnet/optimizers/blocks.py.
struct ParameterBlock {
  u32 first, n_params;
  u32 rows;             // 0 unless it is a matrix
  u32 group, n_groups;  // neighbouring matrices of one shape form a group
  u32 matrix_at;        // in arrays that hold only the matrices
  u64 statistics_at;
};

// The head of a blockwise stage's settings. The method's own follow it, and then the blocks.
struct Blockwise {
  u64 due_at;  // the trainer's step during which `info` is to be taken
  StepInfo info;
  u64 array_offsets[9];  // in bytes; the first array holds the gradients
  u32 base;              // the parameter from which the stage counts
  u32 n_blocks, n_shares, blocks_offset;

  static NGPNET_FN Blockwise& at(TrainingState* state, int offset) {
    return *reinterpret_cast<Blockwise*>(reinterpret_cast<char*>(state) + offset);
  }

  // A skipped step, or a Batched stage above this one, may leave it without a step.
  NGPNET_FN void begin_step(const TrainingState& state, StepInfo given) {
    due_at = state.steps + 1;
    info = given;
  }
  NGPNET_FN bool is_due(const TrainingState& state) const { return due_at == state.steps + 1; }
};

// The share of one team, in one phase.
struct TeamShare {
  u32 index, count;

  NGPNET_FN u32 begin(u32 n) const { return u32(u64(n) * index / count); }
  NGPNET_FN u32 end(u32 n) const { return u32(u64(n) * (index + 1) / count); }
};

struct MatrixView {
  const float* values;
  u32 row_stride, column_stride;

  NGPNET_FN float at(u32 row, u32 column) const { return values[row * row_stride + column * column_stride]; }
  NGPNET_FN MatrixView transposed() const { return {values, column_stride, row_stride}; }
};

// One block, as a method sees it.
template <class Settings> struct BlockStep {
  const Blockwise& stage;
  char* arrays;
  u32 index;
  Settings settings;
  ParameterBlock block;
  StepInfo info;
  float* weights;

  NGPNET_FN BlockStep(const Blockwise& stage, float* params, char* arrays, u32 index)
      : stage(stage),
        arrays(arrays),
        index(index),
        settings(*reinterpret_cast<const Settings*>(&stage + 1)),
        block(reinterpret_cast<const ParameterBlock*>(reinterpret_cast<const char*>(&stage) +
                                                      stage.blocks_offset)[index]),
        info(stage.info),
        weights(params + stage.base + block.first) {}

  NGPNET_FN float* array(int which, u64 at) const {
    return reinterpret_cast<float*>(arrays + stage.array_offsets[which]) + at;
  }
};

// Both methods ignore the gradient's scale, and below this bound no sum of squares overflows.
NGPNET_FN float bounded_gradient(float gradient) { return clamped(gradient, -0x1p40f, 0x1p40f); }

// 1 / (sqrt(second_moment) + epsilon), or 0 where there is nothing to divide by.
NGPNET_FN float normaliser(float second_moment, float epsilon) {
  const float size = sqrtf(second_moment) + epsilon;
  return size > 0x1p-100f ? 1.f / size : 0.f;
}

struct NovogradSettings {
  float beta1, beta2, epsilon;
  WeightDecay decay;
};

// Adam with one second moment for each block.
struct Novograd : BlockStep<NovogradSettings> {
  static constexpr int n_phases = 2, most_shares = 32;
  enum { Gradients, FirstMoments, SecondMoments, Sums };

  NGPNET_FN explicit Novograd(const BlockStep& step) : BlockStep(step) {}

  template <class Team> NGPNET_FN void run(int phase, const Team& team) const {
    const float* const gradients = array(Gradients, block.first);
    float* const second_moment = array(SecondMoments, index);
    // Each team's sum of squares, and then a copy of the second moment, which one team will overwrite.
    float* const sums = array(Sums, index * (most_shares + 1));
    const bool writes_moment = team.leads() && team.share.index == 0;

    if (phase == 0) {
      const float sum = team.sum(block.n_params, [=](u32 i) {
        const float g = bounded_gradient(gradients[i]);
        return g * g;
      });
      if (team.leads()) sums[team.share.index] = sum;
      if (writes_moment) sums[most_shares] = *second_moment;
      return;
    }

    float squares = 0.f;
    for (u32 share = 0; share < team.share.count; ++share) squares += sums[share];
    const float v = move_towards(sums[most_shares], squares, info.step == 1 ? 1.f : 1.f - settings.beta2);
    if (writes_moment) *second_moment = v;
    const float scale = normaliser(v, settings.epsilon), share = info.step == 1 ? 1.f : 1.f - settings.beta1;
    float* const moments = array(FirstMoments, block.first);
    team.for_each(block.n_params, [&](u32 i) {
      const float m = moments[i] = move_towards(moments[i], scale * bounded_gradient(gradients[i]), share);
      weights[i] = multiply_add(-info.rate, m, settings.decay.apply(weights[i], info.rate));
    });
  }
};

}  // namespace ngpnet
