// Takes a gradient back through a chain of wide layers, which passes from one to the next in registers. Unlike a
// segment it holds no weight gradients and computes no activations: each `Layer` has the boundary that it reads as its
// `Target`, which tells the slope. The layers are listed in the order of the way back.
//
// As in a segment, a row keeps one scale through all layers.
#pragma once

#include "kernels/network/head.cuh"
#include "kernels/network/resident_layers.cuh"
#include "kernels/network/streamed_layers.cuh"
#include "tile/teams.cuh"

namespace ngpnet {

template <class Config> struct Descent {
  using Engine = typename Config::Engine;
  using T = typename Engine::Type;
  template <int L> using Layer = typename Config::Layers::template At<L>;
  template <int L> using Target = typename Layer<L>::Target;
  static constexpr int n_layers = Config::Layers::size;
  using Layers = Choose<Config::streams, StreamedLayers<Config>, ResidentLayers<Config>>;

  Batch batch;
  bool backwards;
  const typename Config::Param* params;
  const char* panels;              // if it `Config::streams`
  typename Config::Source source;  // has the gradient by the first layer's sums, or if it `Config::reads_dy` makes it
  Tuple<Target, n_layers> targets;

  NGPNET_FN void run() {
    const WarpTeam<4> team;
    TeamTiles<WarpTeam<4>, Config::threads, Config::streams> tiles = {team, batch.size(), backwards};
    if (tiles.has_rows()) prefetch(tiles.rows());
    Layers layers = {};
    if constexpr (Config::streams) layers.stage(params, panels);
    else layers.stage(params, nullptr, nullptr);

    for (; tiles.goes_on(); tiles.advance()) {
      const Rows rows = tiles.rows();
      const Gradient<Layer<0>::out> d = first_gradient(rows);
      if constexpr (!Target<0>::keeps_signs) targets.template at<0>().prefetch_kept(rows);
      back<0>(layers, rows, tiles.rows(1), d);
    }
    if constexpr (Config::streams) layers.finish();
  }

 private:
  // By a layer's sums.
  template <int N> struct Gradient {
    Operand<T, N> values;
    RowScale scale;
  };

  NGPNET_FN Gradient<Layer<0>::out> first_gradient(Rows rows) {
    constexpr int N = Layer<0>::out;
    if constexpr (Config::reads_dy) {
      const Sums<N> dy = source.template apply<N>(rows, 0, {}, source.template fetch<N>(rows, 0))[0];
      const RowScale fit = fitting_scale<T>(dy);
      return {to_operand<T>(scaled(dy, -fit)), fit};
    } else {
      const auto stored = source.gradients[0].template fetch<N>(rows, 0);
      return {stored.under(stored.scale()), stored.scale()};
    }
  }

  // Wide rows are fetched only a layer ahead. Any earlier, and L2 would lose them before their use.
  NGPNET_FN void prefetch(Rows rows) const {
    if constexpr (Config::reads_dy) source.prefetch(rows);
    else source.gradients[0].array.prefetch(rows);
    if constexpr (Target<0>::keeps_signs) targets.template at<0>().prefetch_kept(rows);
  }

  template <int L> NGPNET_FN void back(Layers& layers, Rows rows, Rows next, const Gradient<Layer<L>::out>& d) const {
    constexpr int N = Layer<L>::in;
    const Target<L>& target = targets.template at<L>();
    // Signs wait in registers during the product, unless its weights pass through those.
    Signs<N> signs;
    if constexpr (Engine::is_asynchronous) signs = target.template fetch_signs<N>(rows, 0);
    if constexpr (L + 1 < n_layers) targets.template at<L + 1>().prefetch_kept(rows);
    else if (next.any()) prefetch(next);
    Jet<Sums<N>, 1> p = {product<L>(layers, rows, d)};
    if constexpr (!Engine::is_asynchronous) signs = target.template fetch_signs<N>(rows, 0);
    JetScale<1> scale = {d.scale};
    if constexpr (L + 1 == n_layers) {
      target.pull(rows, 0, p, scale, signs);
    } else if constexpr (Target<L>::keeps_signs) {
      back<L + 1>(layers, rows, next, {operand_times_slope<Target<L>::activation, T>(p[0], signs), d.scale});
    } else {
      target.apply_slope(rows, 0, p, scale, signs);
      back<L + 1>(layers, rows, next, {to_operand<T>(p[0]), d.scale});
    }
  }

  template <int L>
  NGPNET_FN Sums<Layer<L>::in> product(Layers& layers, Rows rows, const Gradient<Layer<L>::out>& d) const {
    if constexpr (Config::streams) {
      return layers.template multiply<L>(d.values, [&](auto share) { this->template store<L>(rows, d, share); });
    } else {
      Jet<Sums<Layer<L>::in>, 1> p;
      layers.template start_reverse<L>(p, {d.values}, {});
      store<L>(rows, d, ColumnShare<0, 1>());
      Engine::template wait<0>(p[0]);
      return p[0];
    }
  }

  // For the layer's weight gradient.
  template <int L, class Share> NGPNET_FN void store(Rows rows, const Gradient<Layer<L>::out>& d, Share share) const {
    if constexpr (Layer<L>::stores_gradient) {
      const auto& to = [&]() -> const auto& {
        if constexpr (L == 0) return source.gradients[0];
        else return targets.template at<L - 1>().gradients[0];
      }();
      if constexpr (Share::is_first) to.store_scale(rows, d.scale);
      share.of(d.values, [&](int first, const auto& columns) { to.array.store(rows, first, columns); });
    }
  }
};

}  // namespace ngpnet
