// Per-row arrays in global memory: the caller's, and those that pass between our kernels.
#pragma once

#include "tile/row_scale.cuh"

namespace ngpnet {

// Columns [Begin, Width) of the caller's dense [n, Pitch] array, aligned only to its element. Others read as 0.
template <class T, int Width, int Begin = 0, int Pitch = Width> struct RowMajor {
  T* data;

  NGPNET_FN T& at(int row, int column) const { return data[row * Pitch + column]; }

  NGPNET_FN void prefetch(Rows rows) const {
    constexpr int per_line = 128 / sizeof(T);
    NGPNET_UNROLL
    for (int k = 0; k < divide_up(warp_rows * Pitch, 32 * per_line); ++k) {
      const int i = (32 * k + lane_index()) * per_line;
      if (i < least(warp_rows, rows.n - rows.first) * Pitch) prefetch_to_l2(&at(rows.first, i));
    }
  }

  template <int N> NGPNET_FN Sums<N> load(Rows rows, int first_column) const {
    if constexpr (Begin == 0 && N > 128) {
      if (first_column == 0 && is_aligned_for<Pair<T>>(data)) return load_with_pairs<N, Width / 8>(rows, 0);
    }
    return load_with_pairs<N, 0>(rows, first_column);
  }

  template <int N> NGPNET_FN void store(Rows rows, int first_column, const Sums<N>& x) const {
    if constexpr (has_pairs ? has_long_skewed_rows : Width - Begin > 16) store_by_rows(rows, first_column, x);
    else if constexpr (has_long_16_bit_rows && N % 16 == 0) store_by_sectors(rows, first_column, x);
    else store_by_fragments(rows, first_column, x);
  }

 private:
  static constexpr bool has_pairs = Begin % 2 == 0 && Width % 2 == 0 && Pitch % 2 == 0;
  static constexpr bool has_long_skewed_rows = is_float<T> && Width - Begin > 64 && Pitch % 8 != 0;
  static constexpr bool has_long_16_bit_rows =
      sizeof(T) == 2 && Begin == 0 && Width > 128 && Width % 16 == 0 && Pitch % 16 == 0;
  static NGPNET_FN bool has_begun(int column) { return Begin == 0 || column >= Begin; }

  // In the first `Blocks` blocks of columns, it moves pairs at once, unless an odd row leaves them unaligned.
  template <int N, int Blocks> NGPNET_FN Sums<N> load_with_pairs(Rows rows, int first_column) const {
    Sums<N> x;
    for_each_element<N>([&](int j, int h, int e) {
      const int row = rows.clamp(rows.of_lane(h)), column = first_column + column_of_lane(j, e);
      const bool inside = 8 * j + e < Width && column < Width && has_begun(column);
      if (j >= Blocks || h * Pitch % 2) x.at[j][h][e] = inside ? widen(at(row, column)) : 0.f;
      else if (e == 0) load_run<true>(&at(row & ~(Pitch % 2), column), x.at[j][h]);
    });
    return x;
  }

  template <int N> NGPNET_FN void store_by_fragments(Rows rows, int first_column, const Sums<N>& x) const {
    const bool in_pairs = has_pairs && is_aligned_for<Pair<T>>(data);
    for_each_pair<N>([&](int j, int h) {
      const int row = rows.of_lane(h), column = first_column + column_of_lane(j);
      if (8 * j >= Width || column >= Width || !has_begun(column + 1) || row >= rows.n) return;
      if (in_pairs) {
        store_run(&at(row, column), x.at[j][h]);
      } else {
        if (has_begun(column)) at(row, column) = narrow<T>(x.at[j][h][0]);
        if (column + 1 < Width) at(row, column + 1) = narrow<T>(x.at[j][h][1]);
      }
    });
  }

  // A fragment's 16-bit pairs fill half a sector. So neighbouring lanes trade one, and each stores four columns.
  template <int N> NGPNET_FN void store_by_sectors(Rows rows, int first_column, const Sums<N>& x) const {
    using Four = Vector<u32, 2>;
    if (!is_aligned_for<Four>(data)) return store_by_fragments(rows, first_column, x);
    const bool is_odd = lane_index() % 2;
    for_each_pair<N / 2>([&](int k, int h) {
      const auto pair = [&](int j) { return pack_pair<T>(x.at[j][h][0], x.at[j][h][1]); };
      const u32 traded = shuffle_xor(is_odd ? pair(2 * k) : pair(2 * k + 1), 1);
      const int row = rows.of_lane(h), column = first_column + column_of_lane(2 * k) + (is_odd ? 6 : 0);
      if (column >= Width || row >= rows.n) return;
      *reinterpret_cast<Four*>(&at(row, column)) = is_odd ? Four{traded, pair(2 * k + 1)} : Four{pair(2 * k), traded};
    });
  }

  // A fragment writes each sector in two pieces if rows start inside one, and in four if odd rows rule pairs out. So
  // lanes first trade elements, until the warp holds 32 columns of one row in each register.
  template <int N> NGPNET_FN void store_by_rows(Rows rows, int first_column, const Sums<N>& x) const {
    const int g = lane_index() / 4;
    NGPNET_UNROLL
    for (int j = 0; j < least(N, Width + 7) / 8; j += 4) {
      if (first_column + 8 * j >= Width) break;
      const int column = column_of_lane(j + g / 2, g % 2);
      NGPNET_UNROLL
      for (int h = 0; h < 2; ++h) {
        float eight[8];
        for (int i = 0; i < 8; ++i) eight[i] = j + i / 2 < N / 8 ? x.at[j + i / 2][h][i % 2] : 0.f;
        transpose_with_groups(eight);
        if (column >= N || first_column + column >= Width || !has_begun(first_column + column)) continue;
        T* const to = &at(rows.first + h, first_column + column);
        NGPNET_UNROLL
        for (int i = 0; i < 8; ++i) {
          if (rows.first + 2 * i + h < rows.n) to[2 * i * Pitch] = narrow<T>(eight[i]);
        }
      }
    }
  }
};

// How many blocks read the same rows. What only one reads need not stay in the caches.
enum class Readers { One, Several };

template <class T> NGPNET_FN T read(const T* address, Readers readers) {
  return readers == Readers::One ? load_streaming(address) : *address;
}

// Our own layout: [tile][word column][64 rows] of 32-bit words, each a float or two neighbouring 16-bit
// columns. It coalesces both for a thread per row and for fragments. `Extra` word columns end each tile.
template <class T, int Width, int Extra = 0> struct TiledArray {
  static constexpr int per_word = 4 / sizeof(T);
  static constexpr int row_words = divide_up(Width, per_word);
  u32* data;
  int gap;  // word columns between tiles, which belong to other arrays

  NGPNET_FN u32* word(int row, int word_column) const {
    return data + (u32(row) / tile_rows * (row_words + Extra + gap) + word_column) * tile_rows + u32(row) % tile_rows;
  }
  NGPNET_FN T& at(int row, int column) const {
    return reinterpret_cast<T*>(word(row, u32(column) / per_word))[u32(column) % per_word];
  }

  // N is 1, or N and `column` are even.
  template <int N> NGPNET_FN void store_row(int row, int column, const float (&run)[N]) const {
    if constexpr (N == 1 || is_float<T>) {
      NGPNET_UNROLL
      for (int i = 0; i < N; ++i) at(row, column + i) = narrow<T>(run[i]);
    } else {
      NGPNET_UNROLL
      for (int i = 0; i < N; i += 2) *word(row, column / 2 + i / 2) = to_pair<T>(run[i], run[i + 1]);
    }
  }

  // A tile, of whose cache lines each of its four warps fetches a quarter.
  NGPNET_FN void prefetch(Rows rows) const {
    constexpr int lines = 2 * (row_words + Extra);
    const u32* first = word(rows.first & -tile_rows, 0);
    NGPNET_UNROLL
    for (int k = 0; k < divide_up(lines, 128); ++k) {
      const int line = 128 * k + 4 * lane_index() + rows.first % tile_rows / warp_rows;
      if (line < lines && rows.any()) prefetch_to_l2(first + 32 * line);
    }
  }

  // Columns past the width read as 0. With 16-bit numbers, the width is even.
  template <int N> NGPNET_FN Operand<T, N> load(Rows rows, int first_column, Readers readers = Readers::Several) const {
    Operand<T, N> x;
    const Both* from = both(rows.readable(), first_column);
    NGPNET_UNROLL
    for (int j = 0; j < N / 8; ++j) {
      const auto word = [&](int e) { return holds(first_column, j, e) ? read(from + offset(j, e), readers) : Both{}; };
      const Both first = word(0);
      if constexpr (is_float<T>) {
        const Both second = word(1);
        for (int h = 0; h < 2; ++h) x.at[j][h] = {float_from_bits(first[h]), float_from_bits(second[h])};
      } else {
        for (int h = 0; h < 2; ++h) x.at[j][h] = first[h];
      }
    }
    return x;
  }

  template <int N> NGPNET_FN void store(Rows rows, int first_column, const Operand<T, N>& x) const {
    if (!rows.any()) return;
    Both* to = both(rows, first_column);
    NGPNET_UNROLL
    for (int j = 0; j < N / 8; ++j) {
      NGPNET_UNROLL
      for (int e = 0; e < 2 / per_word; ++e) {
        if (!holds(first_column, j, e)) continue;
        if constexpr (is_float<T>) to[offset(j, e)] = {bits_of(x.at[j][0][e]), bits_of(x.at[j][1][e])};
        else to[offset(j, e)] = {x.at[j][0], x.at[j][1]};
      }
    }
  }

  using Both = Vector<u32, 2>;  // the words of a lane's two rows

 private:
  NGPNET_FN Both* both(Rows rows, int first_column) const {
    return reinterpret_cast<Both*>(word(rows.of_lane(0), u32(first_column + column_of_lane(0)) / per_word));
  }
  static NGPNET_FN int offset(int j, int e) { return (8 * j + e) / per_word * tile_rows / 2; }
  static NGPNET_FN bool holds(int first_column, int j, int e) {
    return first_column + 8 * j + 8 <= Width || (Width % 8 != 0 && first_column + column_of_lane(j, e) < Width);
  }
};

// An array that only fragments touch. Each eight word columns hold the tile's words as [warp][lane][4],
// so that a lane moves 16 bytes at a time and a warp whole cache lines.
template <class T, int Width, int Extra = 0> struct FragmentArray : TiledArray<T, Width, Extra> {
  static_assert(Width % 16 == 0);

  template <int N> NGPNET_FN Operand<T, N> load(Rows rows, int first_column, Readers readers = Readers::Several) const {
    Operand<T, N> x;
    const Run* from = runs(rows.readable(), first_column);
    NGPNET_UNROLL
    for (int k = 0; k < N / run_columns; ++k) {
      const Run run = first_column + k * run_columns < Width ? read(from + k * tile_runs, readers) : Run{};
      for (int i = 0; i < run_pairs; ++i) x.at[(k * run_pairs + i) / 2][i % 2] = run[i];
    }
    return x;
  }

  template <int N> NGPNET_FN void store(Rows rows, int first_column, const Operand<T, N>& x) const {
    if (!rows.any()) return;
    Run* to = runs(rows, first_column);
    NGPNET_UNROLL
    for (int k = 0; k < N / run_columns; ++k) {
      Run run;
      for (int i = 0; i < run_pairs; ++i) run[i] = x.at[(k * run_pairs + i) / 2][i % 2];
      if (first_column + k * run_columns < Width) to[k * tile_runs] = run;
    }
  }

 private:
  static constexpr int run_pairs = 16 / sizeof(Pair<T>), run_columns = 4 * run_pairs, tile_runs = 2 * tile_rows;
  using Run = Vector<Pair<T>, run_pairs>;

  NGPNET_FN Run* runs(Rows rows, int first_column) const {
    u32* const first = this->word(rows.first & -tile_rows, u32(first_column) / this->per_word);
    return reinterpret_cast<Run*>(first) + u32(rows.first) % tile_rows * 2 + lane_index();
  }
};

// The caller's input or its tangent, read like a float array of ours. A tangent has 0 for `Padding`, and may be null.
template <class T, int Width, int Padding> struct PaddedInput {
  T* data;

  template <int N> NGPNET_FN Operand<float, N> load(Rows rows, int first_column, Readers = Readers::Several) const {
    Operand<float, N> x;
    for_each_element<N>([&](int j, int h, int e) {
      const int column = first_column + column_of_lane(j, e);
      const bool inside = (Padding || data) && 8 * j + e < Width && column < Width;
      x.at[j][h][e] = inside ? widen(data[rows.clamp(rows.of_lane(h)) * Width + column]) : Padding;
    });
    return x;
  }
};

template <bool ForFragments, class T, int Width, int Extra = 0>
using AnyArray = Choose<ForFragments, FragmentArray<T, Width, Extra>, TiledArray<T, Width, Extra>>;

}  // namespace ngpnet
