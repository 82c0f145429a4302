// Interpolation within one cell of one grid level.
#pragma once

#include "math/dual.cuh"
#include "math/grid_index.cuh"

namespace ngpnet {

// Extrapolating is Linear with cell numbers that saturate at 0 and 2^32 - 1 instead of wrapping. The end cells extend
// outwards, so its weights may lie outside [0, 1].
enum class Interpolation { Nearest, Linear, Smoothstep, Extrapolating };

// Derivatives are by the position in cells: times the axis's scale, they are by the input.
template <int D, class S> struct Cell {
  u32 origin[D];
  S weight[D];  // of the upper vertex on each axis
  S slope[D];   // of that weight

  Cell() = default;

  // With `align_corners` the cube's faces are vertices. A clamped input on one then has no slope, as in grid_sample.
  template <int Scales>
  NGPNET_FN Cell(const S* x, const GridLevel<Scales>& level, Interpolation interpolation, bool clamp,
                 bool align_corners) {
    NGPNET_UNROLL
    for (int d = 0; d < D; ++d) {
      const bool is_low = align_corners ? primal(x[d]) <= 0.f : primal(x[d]) < 0.f;
      const bool outside = clamp && (is_low || (align_corners ? primal(x[d]) >= 1.f : primal(x[d]) > 1.f));
      const float shift = align_corners ? 0.f : .5f;
      const S position = multiply_add(level.scale(d), outside ? S(is_low ? 0.f : 1.f) : x[d], shift);
      const bool saturates = interpolation == Interpolation::Extrapolating;
      const float below = floorf(primal(position)), corner = saturates ? least(greatest(0.f, below), 0x1p32f) : below;
      const S r = position - corner;
      origin[d] = !saturates ? u32(truncate_to_int(corner)) : corner < 0x1p32f ? u32(corner) : ~0u;
      if (interpolation == Interpolation::Smoothstep) {
        weight[d] = r * r * multiply_add(-2.f, r, 3.f);
        slope[d] = 6.f * r * (1.f - r);
      } else {
        weight[d] = interpolation == Interpolation::Nearest ? S(0.f) : r;
        slope[d] = interpolation == Interpolation::Nearest ? 0.f : 1.f;
      }
      if (outside) slope[d] = 0.f;
    }
  }

  // The product of a corner's weights on the axes from `first_axis` on.
  NGPNET_FN S corner_weight(int corner, int first_axis = 0) const {
    S product = 1.f;
    NGPNET_UNROLL
    for (int d = D - 1; d >= first_axis; --d) {
      const S factor = corner >> d & 1 ? weight[d] : 1.f - weight[d];
      product = d == D - 1 ? factor : product * factor;
    }
    return product;
  }

  // Stochastic interpolation: moves all the weight to one corner, drawn with its weight as the
  // probability. Each row, level and axis has its own draw. `level_offset` is the level's `offset`.
  NGPNET_FN void collapse_at_random(u64 seed, u64 row, u32 level_offset) {
    const u64 stream = random_bits(random_bits(seed, level_offset), row);
    NGPNET_UNROLL
    for (int d = 0; d < D; ++d) weight[d] = random_fraction(stream, d) < primal(weight[d]) ? 1.f : 0.f;
  }
};

// F interpolated features and their slopes. Slopes that nobody reads are never computed.
template <int D, int F, class S> struct Features {
  S value[F];
  S slope[D][F];
};

// Joins the two faces of a cell across `Axis`; each is already interpolated over the later axes.
template <int Axis, int D, int F, class S>
NGPNET_FN Features<D, F, S> blend(const Cell<D, S>& cell, const Features<D, F, S>& lower,
                                  const Features<D, F, S>& upper) {
  Features<D, F, S> joined = lower;
  NGPNET_UNROLL
  for (int f = 0; f < F; ++f) {
    const S rise = upper.value[f] - lower.value[f];
    joined.value[f] = multiply_add(cell.weight[Axis], rise, lower.value[f]);
    joined.slope[Axis][f] = cell.slope[Axis] * rise;
    NGPNET_UNROLL
    for (int d = Axis + 1; d < D; ++d) {
      joined.slope[d][f] = multiply_add(cell.weight[Axis], upper.slope[d][f] - lower.slope[d][f], lower.slope[d][f]);
    }
  }
  return joined;
}

// Interpolates over the axes from `Axis` on, with the earlier ones fixed by the bits of `corner`.
// `read(corner, values)` fetches the F table values of a corner.
template <int F, int Axis = 0, int D, class S, class Read>
NGPNET_FN Features<D, F, S> interpolate(const Cell<D, S>& cell, const Read& read, int corner = 0) {
  if constexpr (Axis == D) {
    Features<D, F, S> vertex = {};
    read(corner, vertex.value);
    return vertex;
  } else if constexpr (D > 4 && D - Axis > 2) {
    // Written out, up to 128 corners would take a minute to compile.
    Features<D, F, S> lower = {}, upper = {};
    NGPNET_ROLLED
    for (int side = 0; side < 2; ++side) {
      lower = upper;
      upper = interpolate<F, Axis + 1>(cell, read, corner | side << Axis);
    }
    return blend<Axis>(cell, lower, upper);
  } else {
    const Features<D, F, S> lower = interpolate<F, Axis + 1>(cell, read, corner);
    return blend<Axis>(cell, lower, interpolate<F, Axis + 1>(cell, read, corner | 1 << Axis));
  }
}

}  // namespace ngpnet
