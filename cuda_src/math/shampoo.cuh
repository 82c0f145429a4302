// Shampoo (Gupta, Koren and Singer, 2018) on top of Adam's momentum M = m / (sqrt(v) + epsilon), as in
// tiny-cuda-nn. A matrix moves along the average of L^(-1/4) M R^(-1/4), where L and R average M M^T and
// M^T M. Other blocks move along M. See block_optimizers.cuh for phases and teams.
#pragma once

#include "math/block_optimizers.cuh"

namespace ngpnet {

struct ShampooSettings {
  float beta1_decay, beta2_decay, statistics_decay, direction_decay;  // each -ln(beta)
  float epsilon, identity, l2_reg;
  u32 statistics_of_momentum, keeps_norm;
  WeightDecay decay;
};

// Sets `root` to ((1 - identity) statistic + identity I)^(-1/4), by the coupled Newton iteration of Guo and
// Higham: with T = (5 I - M) / 4, X becomes X T and M becomes T^4 M, until M is I. If that fails, the old root
// stays. All are [n, n], and `scratch` holds four more.
template <class Team>
NGPNET_FN void refresh_root(const Team& team, u32 n, const float* statistic, float identity, float* scratch,
                            float* root) {
  constexpr int most_iterations = 40;
  const u32 size = n * n;
  const auto unit = [=](u32 i) { return i % (n + 1) == 0 ? 1.f : 0.f; };
  const auto multiply = [&](const float* a, const float* b, float* result) {
    team.multiply(n, n, n, MatrixView{a, n, 1}, MatrixView{b, n, 1}, [=](u32 i, float value) { result[i] = value; });
  };
  float *x = scratch, *m = x + size, *t = m + size, *spare = t + size;

  // The trace bounds the eigenvalues. Rounding can leave some just below 0, so the ridge has a floor.
  const float trace = (1.f - identity) * team.sum(n, [=](u32 i) { return statistic[i * (n + 1)]; });
  const float ridge = greatest(identity, 0x1p-21f * trace), scale = 1.f / (trace + ridge);
  team.for_each(size, [=](u32 i) {
    m[i] = scale * multiply_add(1.f - identity, statistic[i], ridge * unit(i));
    x[i] = sqrtf(sqrtf(scale)) * unit(i);
  });

  for (int iteration = 0; iteration < most_iterations; ++iteration) {
    const float error = team.sum(size, [=](u32 i) {
      const float distance = unit(i) - m[i];
      t[i] = multiply_add(.25f, distance, unit(i));
      return distance * distance;
    });
    if (!is_finite(error)) return;
    // Convergence is quadratic, so one more iteration of X reaches float32's precision.
    const bool is_last = error < 1e-7f;
    multiply(x, t, is_last ? root : spare);
    if (is_last) return;
    multiply(t, t, x);
    multiply(x, x, t);
    multiply(t, m, x);
    float* const old_m = m;
    m = x;
    x = spare;
    spare = old_m;
  }
}

struct Shampoo : BlockStep<ShampooSettings> {
  static constexpr int n_phases = 4;
  // A matrix's part of the statistics and the roots is [rows, rows], followed by [columns, columns].
  enum { Gradients, FirstMoments, SecondMoments, Directions, Statistics, Roots, Momenta, HalfDirections, Iterates };

  NGPNET_FN explicit Shampoo(const BlockStep& step) : BlockStep(step) {}

  // There are no roots until the end of the first step, so matrices do not move in it.
  template <class Team> NGPNET_FN void run(int phase, const Team& team) const {
    if (phase == 0) update_moments(team);
    if (block.rows == 0) return;
    if (phase == 1) update_statistics(team);
    if (info.step > 1) {
      if (phase == 1) multiply_from_left(team);
      if (phase == 2) multiply_from_right(team);
      if (phase == 3) move_matrix(team);
    }
    if (phase == 3 && team.share.index < 2 && roots_are_due()) update_root(team.alone(), team.share.index == 1);
  }

 private:
  NGPNET_FN u32 columns() const { return block.n_params / block.rows; }
  NGPNET_FN float* matrix(int which) const { return array(which, block.matrix_at); }
  NGPNET_FN u64 square_at(bool right) const { return block.statistics_at + (right ? block.rows * block.rows : 0); }

  template <class Team> NGPNET_FN void update_moments(const Team& team) const {
    float *const gradients = array(Gradients, block.first), *const momenta = matrix(Momenta);
    float *const first_moments = array(FirstMoments, block.first), *const second_moments =
                                                                       array(SecondMoments, block.first);
    const float first_share = debiased_share(settings.beta1_decay, info.step);
    const float second_share = debiased_share(settings.beta2_decay, info.step);
    team.for_each(block.n_params, [&](u32 i) {
      const float g = bounded_gradient(multiply_add(settings.l2_reg, weights[i], gradients[i]));
      const float m = first_moments[i] = move_towards(first_moments[i], g, first_share);
      const float v = second_moments[i] = move_towards(second_moments[i], g * g, second_share);
      const float momentum = bounded_gradient(m * normaliser(v, settings.epsilon));
      if (block.rows == 0) {
        weights[i] = multiply_add(-info.rate, momentum, settings.decay.apply(weights[i], info.rate));
      } else {
        momenta[i] = momentum;
        gradients[i] = bounded_gradient(gradients[i]);
      }
    });
  }

  template <class Team> NGPNET_FN void update_statistics(const Team& team) const {
    const float share = debiased_share(settings.statistics_decay, info.step);
    MatrixView source = {settings.statistics_of_momentum ? matrix(Momenta) : array(Gradients, block.first), columns(),
                         1};
    for (int right = 0; right < 2; ++right, source = source.transposed()) {
      const u32 n = right ? columns() : block.rows;
      float* const statistic = array(Statistics, square_at(right));
      team.multiply(n, n, block.n_params / n, source, source.transposed(),
                    [=](u32 i, float value) { statistic[i] = move_towards(statistic[i], value, share); });
    }
  }

  template <class Team> NGPNET_FN void multiply_from_left(const Team& team) const {
    const MatrixView root = {array(Roots, square_at(false)), block.rows, 1}, momenta = {matrix(Momenta), columns(), 1};
    float* const half = matrix(HalfDirections);
    team.multiply(block.rows, columns(), block.rows, root, momenta, [=](u32 i, float value) { half[i] = value; });
  }

  template <class Team> NGPNET_FN void multiply_from_right(const Team& team) const {
    const MatrixView half = {matrix(HalfDirections), columns(), 1},
                     root = {array(Roots, square_at(true)), columns(), 1};
    const float share = debiased_share(settings.direction_decay, info.step);
    float* const directions = matrix(Directions);
    team.multiply(block.rows, columns(), columns(), half, root,
                  [=](u32 i, float value) { directions[i] = move_towards(directions[i], value, share); });
  }

  template <class Team> NGPNET_FN void move_matrix(const Team& team) const {
    const float* const directions = matrix(Directions);
    const auto squares = [&](const float* values) {
      return team.alone().sum(block.n_params, [=](u32 i) { return values[i] * values[i]; });
    };
    float rate = info.rate;
    if (settings.keeps_norm) rate *= sqrtf(squares(matrix(Momenta))) * normaliser(squares(directions), 0.f);
    team.for_each(block.n_params, [&](u32 i) {
      weights[i] = multiply_add(-rate, directions[i], settings.decay.apply(weights[i], rate));
    });
  }

  // The groups take turns, so that each is due about every 10 steps, and every 200 from step 100.
  NGPNET_FN bool roots_are_due() const {
    const u32 interval = greatest((info.step < 100 ? 10u : 200u) / block.n_groups, 1u);
    return info.step == 1 || (info.step % interval == 0 && info.step / interval % block.n_groups == block.group);
  }

  template <class Team> NGPNET_FN void update_root(const Team& team, bool right) const {
    const u32 n = right ? columns() : block.rows;
    float* const root = array(Roots, square_at(right));
    if (info.step == 1) team.for_each(n, [=](u32 i) { root[i * (n + 1)] = 1.f; });
    refresh_root(team, n, array(Statistics, square_at(right)), settings.identity, array(Iterates, 4 * square_at(right)),
                 root);
  }
};

}  // namespace ngpnet
