// An optimizer as a kernel sees it: a tree of stages that updates four parameters at a time. Any
// kernel that holds finished gradients can run it:
//
//   if (!optimizer.state->skips_step) {
//     const Root root(optimizer);
//     root.update(first, gradients);  // once for each group of four, in any thread
//   }
//   end_step(optimizer.state);        // in all threads of the step's last kernel
#pragma once

#include "kernels/sinks.cuh"
#include "math/block_optimizers.cuh"

namespace ngpnet {

// A step goes down the tree with the gradients, and back up with the new weights. A tree with a
// blockwise stage makes these two traversals in separate kernels, with that stage's own between them.
enum class Traversal { Whole, Down, Up };

NGPNET_FN Quad& quad_at(float* values, u64 first) { return *reinterpret_cast<Quad*>(values + first); }

// What a stage may say, to be spared work: that a table's zero gradients change nothing, and what `update` will load.
struct NoHints {
  NGPNET_FN bool ignores_zeros() const { return false; }
  NGPNET_FN void prefetch(u64) const {}
};

// Every stage is made from its buffers and its `StepInfo`, has `update<Traversal>(first, gradients)`, and says
// whether it `averages`. Its settings lie `SettingsOffset` bytes into the state block.
template <class Stage> struct StageTree {
  Stage root;

  NGPNET_FN explicit StageTree(const OptimizerBuffers& buffers) : root(buffers, root_info(*buffers.state)) {}

  NGPNET_FN bool ignores_zeros() const { return root.ignores_zeros(); }
  NGPNET_FN void prefetch(u64 first) const { root.prefetch(first); }

  template <Traversal L = Traversal::Whole> NGPNET_FN void update(u64 first, const Quad& gradients) const {
    root.template update<L>(first, gradients);
  }
};

// `Count` is u16 or u32.
template <class Count, int SettingsOffset, int ArraysOffset> struct AdamStage {
  static constexpr bool averages = false;
  using Counts = Vector<Count, 4>;
  using TwoMoments = Vector<AdamMoments, 2>;

  OptimizerBuffers buffers;
  AdamRule rule;

  NGPNET_FN AdamStage(const OptimizerBuffers& buffers, StepInfo info)
      : buffers(buffers), rule(buffers.state->settings<AdamSettings>(SettingsOffset), info) {}

  NGPNET_FN bool ignores_zeros() const { return !rule.moves(rule.settings.tables, 0.f); }

  NGPNET_FN void prefetch(u64 first) const {
    prefetch_to_l2(buffers.params + first);
    prefetch_to_l2(buffers.array<AdamMoments>(ArraysOffset) + first);
    prefetch_to_l2(buffers.array<AdamMoments>(ArraysOffset) + first + 16);
    prefetch_to_l2(buffers.array<Count>(ArraysOffset + 8) + first);
  }

  // `first` is a multiple of 4. A group in which nothing moves touches no memory.
  template <Traversal L> NGPNET_FN void update(u64 first, const Quad& gradients) const {
    if (L == Traversal::Up) return;
    if (first >= buffers.n_network_params) {
      if (rule.moves(rule.settings.tables, float(!is_zero(gradients)))) update_group(first, gradients, 0);
    } else {
      update_group(first, gradients, int(least<u64>(buffers.n_network_params - first, 4)));
    }
  }

 private:
  // The group's first `in_network` parameters are the network's. The weights stay in the caches,
  // because the next batch reads them. Streaming loads would take a quarter longer where few groups move.
  NGPNET_FN void update_group(u64 first, const Quad& gradients, int in_network) const {
    Quad* const weights_at = reinterpret_cast<Quad*>(buffers.params + first);
    TwoMoments* const moments_at = buffers.array<TwoMoments>(ArraysOffset) + first / 2;
    Counts* const counts_at = buffers.array<Counts>(ArraysOffset + 8) + first / 4;

    Quad weights = *weights_at;
    TwoMoments moments[] = {moments_at[0], moments_at[1]};
    Counts counts = *counts_at;
    // An entry's features have nearly always taken the same steps. The branch also keeps the loads together above it.
    const float lower = rule.correction(counts[0]), upper = rule.correction(counts[2]);
    Quad corrections = {lower, lower, upper, upper};
    if (counts[1] != counts[0] || counts[3] != counts[2])
      corrections[1] = rule.correction(counts[1]), corrections[3] = rule.correction(counts[3]);
    const AdamClass network = rule.settings.network, tables = rule.settings.tables;
    NGPNET_UNROLL
    for (int i = 0; i < 4; ++i) {
      AdamClass kind = tables;
      if (i < in_network) kind = network;
      AdamMoments& own = moments[i / 2][i % 2];
      rule.apply(kind, gradients[i], corrections[i], weights[i], own.first, own.second, counts[i]);
    }
    *weights_at = weights;
    for (int i = 0; i < 2; ++i) store_streaming(moments_at + i, moments[i]);
    store_streaming(counts_at, counts);
  }
};

template <int SettingsOffset, int ArraysOffset> struct SGDStage : NoHints {
  static constexpr bool averages = false;
  float* params;
  SGDSettings settings;
  float rate;

  NGPNET_FN SGDStage(const OptimizerBuffers& buffers, StepInfo info)
      : params(buffers.params), settings(buffers.state->settings<SGDSettings>(SettingsOffset)), rate(info.rate) {}

  template <Traversal L> NGPNET_FN void update(u64 first, const Quad& gradients) const {
    if (L == Traversal::Up) return;
    Quad weights = quad_at(params, first);
    NGPNET_UNROLL
    for (int i = 0; i < 4; ++i) weights[i] = settings.apply(weights[i], gradients[i], rate);
    quad_at(params, first) = weights;
  }
};

// Novograd or Shampoo: leaves its gradients and its `StepInfo` for update_blocks.cuh.
template <int SettingsOffset, int ArraysOffset> struct BlockwiseStage : NoHints {
  static constexpr bool averages = false;
  OptimizerBuffers buffers;
  StepInfo info;

  NGPNET_FN BlockwiseStage(const OptimizerBuffers& buffers, StepInfo info) : buffers(buffers), info(info) {}

  template <Traversal L> NGPNET_FN void update(u64 first, const Quad& gradients) const {
    static_assert(L != Traversal::Whole, "a blockwise stage cannot run inside one kernel");
    if (L == Traversal::Up) return;
    quad_at(buffers.array<float>(ArraysOffset), first) = gradients;
    if (first == 0) Blockwise::at(buffers.state, SettingsOffset).begin_step(*buffers.state, info);
  }
};

// For the parameters that a Composite gives to no child.
template <int SettingsOffset, int ArraysOffset> struct FrozenStage : NoHints {
  static constexpr bool averages = false;

  NGPNET_FN FrozenStage(const OptimizerBuffers&, StepInfo) {}
  template <Traversal> NGPNET_FN void update(u64, const Quad&) const {}
};

// Counts the step and moves on to the next batch's seed. Other blocks may still be reading the
// state, so this is left to the last block to arrive. None reads what another wrote: no fence is needed.
NGPNET_FN void end_step(TrainingState* state, bool keeps_seed = false) {
  sync_block();
  if (thread_index() != 0) return;
  if (atomic_add(&state->finished_blocks, 1u) != u32(block_count() - 1)) return;
  state->finished_blocks = 0;
  state->count_step();
  if (!keeps_seed) state->next_batch();
}

}  // namespace ngpnet
