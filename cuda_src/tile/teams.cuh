// A *team* is 4 or 8 warps that take a tile of rows together.
#pragma once

#include "tile/row_scale.cuh"

namespace ngpnet {

template <int Warps> struct WarpTeam {
  static constexpr int warps = Warps, threads = 32 * Warps, rows = warp_rows * Warps;
  int index, warp;

  // Going through a shuffle tells the compiler that a warp's lanes agree.
  NGPNET_FN WarpTeam() : WarpTeam(shuffle(thread_index() / 32, 0)) {}

  // The warp's rows of the team's tile at `first`. Kernels that pass wide rows to each other take turns to go
  // `backwards`, so that each starts with what is still in L2.
  NGPNET_FN Rows rows_at(int first, int n, bool backwards) const {
    return {(backwards && first < n ? round_up(n, rows) - rows - first : first) + warp * warp_rows, n};
  }

  NGPNET_FN void sync() const { sync_group(1 + index, threads); }

  // The greatest of the team's row exponents. It is a barrier, and `exchange` (an int for each warp
  // of the block) may be used again after the next one.
  template <class T> NGPNET_FN int greatest_exponent(RowScale scale, int* exchange) const {
    if constexpr (!is_half<T>) {
      sync();
      return 0;
    } else {
      const u32 own = warp_max(u32(greatest(scale.at[0], scale.at[1]) - lowest_exponent));
      if (lane_index() == 0) exchange[index * Warps + warp] = int(own) + lowest_exponent;
      sync();
      const auto all = reinterpret_cast<const Vector<int, Warps>*>(exchange)[index];
      int most = all[0];
      NGPNET_UNROLL
      for (int w = 1; w < Warps; ++w) most = greatest(most, all[w]);
      return most;
    }
  }

 private:
  NGPNET_FN explicit WarpTeam(int warp_in_block) : index(warp_in_block / Warps), warp(warp_in_block % Warps) {}
};

// A team's tiles in a persistent block. Where teams must stay `InStep`, as they do to stream weights, one without rows
// goes through the motions while the first has some.
template <class Team, int Threads, bool InStep> struct TeamTiles {
  const Team& team;
  int n;
  bool backwards;
  int step = block_count() * (Threads / Team::threads) * Team::rows;
  int first = (team.index * block_count() + block_index()) * Team::rows;

  NGPNET_FN bool goes_on() const { return first - (InStep ? team.index * block_count() * Team::rows : 0) < n; }
  NGPNET_FN void advance() { first += step; }
  NGPNET_FN bool has_rows(int ahead = 0) const { return first + ahead * step < n; }
  NGPNET_FN Rows rows(int ahead = 0) const { return team.rows_at(first + ahead * step, n, backwards); }
};

}  // namespace ngpnet
