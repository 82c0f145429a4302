// A tile holds 64 rows column by column, so that a formula vectorises across rows whatever the field's shape.
#pragma once

#include <algorithm>
#include <memory>
#include <type_traits>
#include <vector>

#include "math/curved.cuh"
#include "simd.h"
#include "storage.h"

namespace ngpnet::cpu {

constexpr int tile_rows = 64;

template <class S> constexpr bool has_tangents = n_parts_of<S> > 1;

// One scalar for each row of a tile. Its parts lie one after another.
template <class S> struct alignas(64) Column {
  static constexpr int n_parts = n_parts_of<S>;
  static constexpr int pitch = n_parts * tile_rows;  // floats from one column to the next

  float parts[n_parts][tile_rows];

  NGPNET_FN S operator[](int row) const {
    return make_scalar<n_parts>([&](int part) NGPNET_ALWAYS_INLINE { return parts[part][row]; });
  }

  NGPNET_FN void set(int row, S x) {
    for (int part = 0; part < n_parts; ++part) parts[part][row] = part_of(x, part);
  }
};

template <class S> using Columns = std::vector<Column<S>>;

template <class T> std::unique_ptr<T[]> uninitialised(i64 count) { return std::unique_ptr<T[]>(new T[count]); }

// The same part of consecutive columns.
struct FloatView {
  float* first;
  int pitch;

  NGPNET_FN float* operator[](i64 column) const { return first + column * pitch; }
};

template <class S> NGPNET_FN FloatView view_of(Column<S>* columns, int part) {
  return {columns->parts[part], Column<S>::pitch};
}

template <class S> NGPNET_FN FloatView values(Column<S>* columns) { return view_of(columns, 0); }
template <class S> NGPNET_FN FloatView highest_orders(Column<S>* columns) {
  return view_of(columns, n_parts_of<S> - 1);
}

// No call of `body(row)` may touch what another writes.
template <class Body> NGPNET_FLATTEN NGPNET_FN void each_row(Body body) {
  NGPNET_INDEPENDENT_ITERATIONS
  for (int row = 0; row < tile_rows; ++row) body(row);
}

// Runs `body(column, row)`, vectorised.
template <class Body> void each_element(int n_columns, Body body) {
  vectorised([=] {
    for (int column = 0; column < n_columns; ++column) {
      each_row([&](int row) NGPNET_FLATTEN { body(column, row); });
    }
  });
}

template <class S> void clear(Column<S>* columns, int n_columns) { std::fill_n(columns, n_columns, Column<S>{}); }

// The rows of a batch that a tile holds.
struct Rows {
  i64 first;
  int count;
};

// Some rows of a row-major `[n, width]` buffer. The rest of a short tile becomes zero.
template <class T> void load_rows(const T* buffer, int width, Rows rows, FloatView view) {
  for (int column = 0; column < width; ++column) {
    for (i64 row = 0; row < rows.count; ++row) view[column][row] = widen(buffer[(rows.first + row) * width + column]);
    std::fill(view[column] + rows.count, view[column] + tile_rows, 0.f);
  }
}

inline void load_rows(const void* buffer, Dtype dtype, int width, Rows rows, FloatView view) {
  with_type(dtype, [&](auto type) { load_rows(static_cast<const decltype(type)*>(buffer), width, rows, view); });
}

inline void store_rows(FloatView view, Rows rows, int width, Dtype dtype, void* buffer) {
  with_type(dtype, [&](auto type) {
    auto* target = static_cast<decltype(type)*>(buffer) + rows.first * width;
    for (i64 row = 0; row < rows.count; ++row) {
      for (int column = 0; column < width; ++column) narrow(view[column][row], target[row * width + column]);
    }
  });
}

// Calls `body` with the std::integral_constant that equals `value`, which must be one of `Choices`.
template <auto... Choices, class T, class Body> void with_constant(T value, Body body) {
  ((value == Choices ? body(std::integral_constant<T, Choices>{}) : void()), ...);
}

}  // namespace ngpnet::cpu
