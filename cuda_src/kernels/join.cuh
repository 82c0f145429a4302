// Adds up the partial sums that blocks of earlier kernels left in scratch, in a fixed order, and
// hands the finished gradient to the sink. Its last block does the same for the loss.
#pragma once

#include "kernels/sinks.cuh"
#include "tile/fragments.cuh"

namespace ngpnet {

// The last i in [0, Count) whose key is at most `wanted`. Keys rise, and the first is small enough.
template <int Count, class Key> NGPNET_FN int last_at_most(u32 wanted, const Key& key) {
  int found = 0;
  if constexpr (Count <= 32) {
    // With constant indices the keys are in the instructions, and no miss in the constant cache waits for another.
    for_each_index<Count, 1>([&](auto i) { found += key(i.value) <= wanted; });
  } else {
    for (int step = 1 << 12; step > 0; step /= 2) {
      if (step < Count && found + step < Count && key(found + step) <= wanted) found += step;
    }
  }
  return found;
}

// How many partial sums a kernel left: min(most, ceil(rows / rows_each)) * group.
struct Shares {
  int most, rows_each, group;

  NGPNET_FN int count(int rows) const { return least(most, divide_up(rows, rows_each)) * group; }
};

// Consecutive parameters. Share s has parameter i at partials[at + s * stride + i % features * entries + i / features].
// `at` and `stride` are multiples of 4, and `entries` is rounded up to one.
struct Run {
  u32 first_block, first_param, n_params;
  u32 at, stride;
  int log2_features;
  int level;       // or -1 for the network's
  int log2_lanes;  // that split the shares of four parameters
  Shares shares;
};

template <class Config> struct Join {
  static constexpr int threads = Config::threads;
  Batch batch;
  int active_levels;
  const float* partials;
  const float* losses[greatest(int(Config::n_heads), 1)];  // of each head that has a loss
  float* loss;
  typename Config::Sink sink;

  // The first blocks to start fetch what the sink will read, for themselves and for those that will replace them.
  NGPNET_FN void prepare() const {
    if (block_index() >= Config::resident_blocks) return;
    NGPNET_UNROLL
    for (int wave = 0; wave < 2; ++wave) {
      const u32 block = block_index() + wave * Config::resident_blocks;
      const Run run = run_of(block);
      const u32 per_block = 4 * threads >> run.log2_lanes, own = 32 * thread_index();
      const u32 first = (block - run.first_block) * per_block + own;
      if (own < per_block && first < run.n_params) sink.open().prefetch(run.first_param + first);
    }
  }

  NGPNET_FN void run() const {
    if (Config::n_heads > 0 && block_index() == block_count() - 1) sum_loss();
    else sum_gradients();
    if (block_index() == 0) wait_for_previous_kernel();  // which may be using the same sink
    sink.close();
  }

 private:
  static NGPNET_FN Run run_of(u32 block) {
    return Config::run(last_at_most<Config::n_runs>(block, [](int i) { return Config::run(i).first_block; }));
  }

  NGPNET_FN void sum_gradients() const {
    const Run run = run_of(block_index());
    const int n_shares = run.level < active_levels ? run.shares.count(batch.rows) : 0;
    const int lanes = 1 << run.log2_lanes, quads_per_warp = 32 >> run.log2_lanes;
    const u32 warp = (block_index() - run.first_block) * (threads / 32) + thread_index() / 32;
    const u32 first = 4 * (warp * quads_per_warp + (lane_index() & (quads_per_warp - 1)));

    const auto writer = sink.open();
    u32 places[4];
    for (int k = 0; k < 4; ++k) {
      const u32 i = least(first + k, run.n_params - 1), feature = i & ((1 << run.log2_features) - 1);
      places[k] = run.at + feature * round_up(run.n_params >> run.log2_features, 4u) + (i >> run.log2_features);
    }
    Quad sum = {};
    const auto add_shares = [&](auto in_flight, const auto& read) {
      constexpr int together = in_flight.value;
      NGPNET_ROLLED
      for (int share = lane_index() >> (5 - run.log2_lanes); share < n_shares && first < run.n_params;
           share += together * lanes) {
        Quad terms[together];
        NGPNET_UNROLL
        for (int s = 0; s < together; ++s) {
          terms[s] = share + s * lanes < n_shares ? read((share + s * lanes) * run.stride) : Quad{};
        }
        NGPNET_UNROLL
        for (int i = 0; i < 4 * together; ++i) sum[i % 4] += terms[i / 4][i % 4];
      }
    };
    if (run.log2_features == 0 && run.n_params % 4 == 0) {
      add_shares(Index<9>(), [&](u32 share) { return *reinterpret_cast<const Quad*>(partials + (share + places[0])); });
    } else {
      add_shares(Index<4>(), [&](u32 share) {
        return Quad{partials[share + places[0]], partials[share + places[1]], partials[share + places[2]],
                    partials[share + places[3]]};
      });
    }
    for (int mask = quads_per_warp; mask < 32; mask *= 2) {
      for (int k = 0; k < 4; ++k) sum[k] += shuffle_xor(sum[k], mask);
    }
    if (lane_index() < quads_per_warp && first < run.n_params)
      writer.put(run.first_param + first, sum, run.n_params - first);
  }

  NGPNET_FN void sum_loss() const {
    float sum = 0.f;
    NGPNET_UNROLL
    for (int head = 0; head < Config::n_heads; ++head) {
      NGPNET_UNROLL_BY(8)
      for (int i = thread_index(); i < Config::loss_shares(head).count(batch.rows); i += threads)
        sum += losses[head][i];
    }
    sum = block_sum<threads>(sum, shared_memory());
    if (thread_index() == 0) *loss = batch.first_row > 0 ? *loss + sum : sum;
  }
};

}  // namespace ngpnet
