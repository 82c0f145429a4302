// The weight gradient of a thin last layer, for a segment that only goes forward but has the loss. The layer's wide
// input then need not pass through memory.
//
// Streamed weights leave little shared memory, so the input goes through it one group of columns at a time.
#pragma once

#include "tile/column_groups.cuh"
#include "tile/weight_gradient.cuh"

namespace ngpnet {

template <class Engine, class Layer> struct ThinGradient {
  using T = typename Engine::Type;
  using Team = WarpTeam<group_width / warp_rows>;
  static constexpr int n_groups = divide_up(int(Layer::in), group_width);
  template <int G> static constexpr int width = least(group_width, Layer::in - G * group_width);
  // Unlike wgmma, these short products do not queue behind another team's long ones.
  template <int G>
  using Group =
      WeightGradient<WarpEngine<T, true>, Team::warps, Layer::out, width<G>, true, (G == 0 && Layer::bias_offset >= 0)>;

  Tuple<Group, n_groups> groups;
  RunningExponent<T> running;

  // By the whole team. `d` has true values. `room` holds the team's rows of a group and then those of `d`, and is in
  // use until the team's next barrier.
  NGPNET_FN void add(const Team& team, const Sums<Layer::out>& d, const Operand<T, Layer::in>& a, char* room,
                     int* exchange) {
    running.cover(team.template greatest_exponent<T>(fitting_scale<T>(d), exchange), *this);
    const Matrix<T, Layer::out> gradient = {room + Team::rows * group_width * sizeof(T)};
    gradient.from_row(team.warp * warp_rows).template store<false>(to_operand<T>(scaled(d, -both_rows(running.value))));
    for_each_index<n_groups>([&](auto index) {
      constexpr int G = decltype(index)::value;
      const Matrix<T, width<G>> input = {room};
      if (G > 0) team.sync();
      input.from_row(team.warp * warp_rows)
          .template store<Engine::stores_matrices>(columns_of<G * group_width, width<G>>(a));
      team.sync();
      groups.template at<G>().add(team.warp, gradient, input);
      groups.template at<G>().add_bias(team.warp, gradient);
    });
  }

  NGPNET_FN void store(const Team& team, float* to, u32* found_inf) {
    running.settle(*this, found_inf);
    for_each_index<n_groups>([&](auto index) {
      constexpr int G = decltype(index)::value;
      groups.template at<G>().template store<Layer>(team.warp, to, 0, G * group_width);
    });
  }

  template <class Visit> NGPNET_FN void for_each_sum(const Visit& visit) {
    for_each_index<n_groups>([&](auto index) { groups.template at<decltype(index)::value>().for_each_sum(visit); });
  }
};

}  // namespace ngpnet
