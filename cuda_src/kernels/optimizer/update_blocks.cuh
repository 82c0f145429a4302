// Runs one phase of Novograd or Shampoo. Each block of threads is a team of math/block_optimizers.cuh.
#pragma once

#include "math/shampoo.cuh"
#include "tile/reduce.cuh"

namespace ngpnet {

// Shared memory holds 128 bytes for reductions, and then a slab of each factor of a product.
struct BlockTeam {
  static constexpr int threads = 256, tile = 64, slab_depth = 16, pitch = tile + 4;
  using Run = Vector<float, 4>;
  TeamShare share;

  NGPNET_FN bool leads() const { return thread_index() == 0; }
  NGPNET_FN BlockTeam alone() const { return {{0, 1}}; }

  template <class Visit> NGPNET_FN void for_each(u32 n, const Visit& visit) const {
    for (u32 i = share.begin(n) + thread_index(), end = share.end(n); i < end; i += threads) visit(i);
    sync_block();
  }

  template <class Term> NGPNET_FN float sum(u32 n, const Term& term) const {
    float total = 0.f;
    for_each(n, [&](u32 i) { total += term(i); });
    return block_sum<threads>(total, shared_memory());
  }

  // In float32 rather than on tensor cores: the statistics' eigenvalues span six decades. Each thread has
  // four by four elements of a tile.
  template <class Put>
  NGPNET_FN void multiply(u32 rows, u32 columns, u32 depth, MatrixView a, MatrixView b, const Put& put) const {
    float *const a_slab = reinterpret_cast<float*>(shared_memory() + 128), *const b_slab = a_slab + slab_depth * pitch;
    const u32 across = divide_up<u32>(columns, tile), n_tiles = across * divide_up<u32>(rows, tile);
    const int own_row = thread_index() / 16 * 4, own_column = thread_index() % 16 * 4;
    for (u32 index = share.index; index < n_tiles; index += share.count) {
      const u32 top = index / across * tile, left = index % across * tile;
      float sums[16] = {};
      for (u32 front = 0; front < depth; front += slab_depth) {
        load_slab(a.transposed(), front, depth, top, rows, a_slab);
        load_slab(b, front, depth, left, columns, b_slab);
        sync_block();
        NGPNET_UNROLL_BY(4)
        for (int k = 0; k < slab_depth; ++k) {
          const Run x = *reinterpret_cast<const Run*>(a_slab + k * pitch + own_row);
          const Run y = *reinterpret_cast<const Run*>(b_slab + k * pitch + own_column);
          NGPNET_UNROLL
          for (int i = 0; i < 16; ++i) sums[i] = multiply_add(x[i / 4], y[i % 4], sums[i]);
        }
        sync_block();
      }
      NGPNET_UNROLL
      for (int i = 0; i < 16; ++i) {
        const u32 row = top + own_row + i / 4, column = left + own_column + i % 4;
        if (row < rows && column < columns) put(row * columns + column, sums[i]);
      }
    }
    sync_block();
  }

 private:
  // `from` is [depth, width]. Neighbouring threads take neighbouring floats, whichever way it is stored.
  static NGPNET_FN void load_slab(MatrixView from, u32 front, u32 depth, u32 left, u32 width, float* slab) {
    const bool by_rows = from.column_stride == 1;
    NGPNET_UNROLL
    for (int info = 0; info < slab_depth * tile / threads; ++info) {
      const int i = info * threads + thread_index();
      const int k = by_rows ? i / tile : i % slab_depth, column = by_rows ? i % tile : i / slab_depth;
      slab[k * pitch + column] = front + k < depth && left + column < width ? from.at(front + k, left + column) : 0.f;
    }
  }
};

template <class Config> struct UpdateBlocks {
  static_assert(Config::threads == BlockTeam::threads);
  TrainingState* state;
  float* params;
  char* arrays;
  int settings_offset, phase;

  NGPNET_FN void run() const {
    const Blockwise& stage = Blockwise::at(state, settings_offset);
    if (!stage.is_due(*state)) return;
    const typename Config::Method method({stage, params, arrays, block_index() / stage.n_shares});
    method.run(phase, BlockTeam{{block_index() % stage.n_shares, stage.n_shares}});
  }
};

}  // namespace ngpnet
