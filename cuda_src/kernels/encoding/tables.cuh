// Reads a grid's table. A `Grid` is a generated struct with the members of the layout's Grid, and
// `level(l)` for a row of its level table.
#pragma once

#include "kernels/encoding/inputs.cuh"
#include "math/grid.cuh"

namespace ngpnet {

enum class StepKind { Grid, Formula, Fill, Reduction };

template <class Grid, class S>
NGPNET_FN Cell<Grid::n_inputs, S> locate(const S* point, const typename Grid::Level& level) {
  return {point, level, Grid::interpolation, Grid::clamp, Grid::align_corners};
}

// Calls visit(level) with `hashed` a constant, so that only one kind of index is computed.
template <class Level, class Visit> NGPNET_FN void specialise(Level level, const Visit& visit) {
  if (level.hashed) {
    level.hashed = true;
    visit(level);
  } else {
    level.hashed = false;
    visit(level);
  }
}

// Table values count as operands, and are rounded to the field's precision T wherever they are
// read from. So a row's result does not depend on which kernel gathered it.
template <class T, class P, int N> NGPNET_FN void round_to_precision(float (&run)[N]) {
  if constexpr (!is_float<T> && !is_same<T, P>) {
    NGPNET_UNROLL
    for (int i = 0; i < N; i += 2) {
      const Vector<float, 2> pair = unpack_pair<T>(pack_pair<T>(run[i], run[least(i + 1, N - 1)]));
      run[least(i + 1, N - 1)] = pair[1];
      run[i] = pair[0];
    }
  }
}

template <class P, int Parts, bool HasTangent> struct Tables {
  using S = Scalar<Parts>;
  const P* params;
  const float* ddparams;

  // Whether each entry of the grid can be read with vector loads.
  template <class Grid> NGPNET_FN bool is_aligned() const {
    const u32 offset = Grid::level(0).offset;
    return is_aligned_for<Vector<P, Grid::n_features>>(params + offset) &&
           (!HasTangent || is_aligned_for<Vector<float, Grid::n_features>>(ddparams + offset));
  }

  // Two neighbouring lanes interpolate one row, and the even one receives the result. They take
  // the two faces across axis 0, whose entries mostly share a sector: that halves the requests.
  template <class Grid, class T, bool Aligned, bool Slopes>
  NGPNET_FN auto gather_by_lane_pair(const S* point, const typename Grid::Level& level) const {
    constexpr int D = Grid::n_inputs, F = Grid::n_features;
    const Cell<D, S> cell = locate<Grid>(point, level);
    const auto read = [&](int corner, S(&entry)[F]) {
      load<T, Aligned>(level.offset + u64(corner_entry(level, Grid::hash, cell.origin, corner)) * F, entry);
    };
    if constexpr (Grid::interpolation == Interpolation::Nearest) {
      return interpolate<F, D>(cell, read);
    } else {
      const Features<D, F, S> own = interpolate<F, 1>(cell, read, lane_index() % 2);
      Features<D, F, S> other = own;
      NGPNET_UNROLL
      for (int f = 0; f < F; ++f) {
        other.value[f] = from_neighbour(own.value[f]);
        NGPNET_UNROLL
        for (int d = 1; d < (Slopes ? D : 0); ++d) other.slope[d][f] = from_neighbour(own.slope[d][f]);
      }
      return blend<0>(cell, own, other);
    }
  }

  // One lane interpolates N of a row's features, from `first` on. Neighbouring lanes that take the others read a wide
  // entry as one cache line.
  template <class Grid, class T, bool Aligned, int N>
  NGPNET_FN Features<Grid::n_inputs, N, S> gather_some(const S* point, const typename Grid::Level& level,
                                                       int first) const {
    const Cell<Grid::n_inputs, S> cell = locate<Grid>(point, level);
    const auto read = [&](int corner, S(&run)[N]) {
      const u64 entry = corner_entry(level, Grid::hash, cell.origin, corner);
      load<T, Aligned>(level.offset + entry * Grid::n_features + first, run);
    };
    return interpolate<N, Grid::interpolation == Interpolation::Nearest ? Grid::n_inputs : 0>(cell, read);
  }

 private:
  // `first` has 64 bits and cannot wrap, so the level's offset need not be added anew for each corner.
  template <class T, bool Aligned, int N> NGPNET_FN void load(u64 first, S (&run)[N]) const {
    float value[N], tangent[N] = {};
    load_run<Aligned>(params + first, value);
    if constexpr (HasTangent) load_run<Aligned>(ddparams + first, tangent);
    round_to_precision<T, P>(value);
    for (int f = 0; f < N; ++f)
      run[f] = make_scalar<Parts>([&](int part) { return part == 0 ? value[f] : tangent[f]; });
  }

  static NGPNET_FN S from_neighbour(S x) {
    return make_scalar<Parts>([&](int part) { return shuffle_xor(part_of(x, part), 1); });
  }
};

// Columns of values in T, and of their tangents in float.
template <class T, int Width, int Parts> struct JetArray {
  TiledArray<T, Width> values;
  LaterParts<TiledArray<float, Width>, Parts> tangents;

  NGPNET_FN Scalar<Parts> at(int row, int column) const {
    return make_scalar<Parts>(
        [&](int part) { return part == 0 ? widen(values.at(row, column)) : tangents[part - 1].at(row, column); });
  }

  template <int N> NGPNET_FN void store_row(int row, int column, const Scalar<Parts> (&run)[N]) const {
    float own[Parts][N];
    for (int i = 0; i < N; ++i) for_each_index<Parts>([&](auto p) { own[p.value][i] = part_of(run[i], p.value); });
    values.store_row(row, column, own[0]);
    for_each_index<Parts, 1>([&](auto p) { tangents[p.value - 1].store_row(row, column, own[p.value]); });
  }
};

// What the gather kernel leaves for later kernels. Feature f of a grid's level l is column
// c = Grid::feature_column + l F + f. Its slope along axis d, in cells, is `slope_column`.
template <class Config> struct Gathered {
  JetArray<typename Config::Type, Config::feature_width, Config::parts> features;
  JetArray<typename Config::Type, Config::slope_width, Config::parts> slopes;

  template <class Grid> static NGPNET_FN int slope_column(int level, int axis) {
    return Grid::slope_column + (level * Grid::n_inputs + axis) * Grid::n_features;
  }
};

}  // namespace ngpnet
