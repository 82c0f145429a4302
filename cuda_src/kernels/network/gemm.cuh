// The products of layers that are too wide for a segment; the formulas are those of resident_layers.cuh.
//
// Forward, a layer's sums come from the boundaries that it reads. With `Config::reverses`, a boundary's gradient comes
// from the layers that read it. Either way the result is a sum of `Config::Terms`, each a `Layer` whose `Source`
// endpoint has the other operand, and it goes to the `target`.
//
// A block makes one slice of the result's columns. It holds the weights for `depth` of the summed columns, which are
// usually all of them, and its teams stream tiles past, 64 columns at a time.
#pragma once

#include "kernels/network/head.cuh"
#include "tile/split_products.cuh"
#include "tile/teams.cuh"

namespace ngpnet {

// The 16-bit twin of `SplitWeights`.
template <class T, int N, bool Transpose> struct PlainWeights {
  static constexpr int bytes = group_width * N * sizeof(T);
  Matrix<T, Transpose ? N : group_width> matrix;

  template <class Layer, int Threads, class P>
  NGPNET_FN void stage(const P* params, int first_made, int first_summed, float factor) const {
    stage_piece<Layer, Transpose, group_width, N, Threads>(matrix, params, first_summed, first_made, factor);
  }

  template <class Engine> NGPNET_FN void multiply(Sums<N>& sums, const Operand<T, group_width>& x) const {
    Engine::template multiply<Transpose, true>(sums, x, matrix);
  }
};

template <class Config> struct Gemm {
  using Engine = typename Config::Engine;
  using T = typename Config::Type;
  using Terms = typename Config::Terms;
  using Target = typename Config::Target;
  using Layer = typename Terms::template At<0>;
  static constexpr bool reverses = Config::reverses, biased = !reverses && Layer::bias_offset >= 0;
  static constexpr int parts = Config::parts, threads = Config::threads, piece = group_width;
  // Slices start `stride` columns apart. The last one may take a few more, which are not worth a block of their own.
  static constexpr int slices = Config::slices, stride = Config::stride, slice = Config::slice;
  static constexpr int summed = Config::summed, depth = Config::depth;
  // The result's values are not wanted if the target has them already, or takes only a tangent as dx.
  static constexpr int first_wanted = Config::first_wanted;
  using Weights = Choose<is_float<T>, SplitWeights<slice, reverses>, PlainWeights<T, slice, reverses>>;
  using Fetched = ScaledOperand<T, piece>;
  // Curved numbers and float duals leave registers for just one operand in flight, so their parts take turns.
  static constexpr bool takes_turns = parts > 2 || (parts == 2 && is_float<T> && !Config::has_ddparams);
  static constexpr int in_flight = takes_turns ? 1 : parts, first_fetched = takes_turns ? first_wanted : 0;
  static constexpr int first_scaled = reverses ? 0 : 1;  // values have no scale

  // The offsets of a term's parameters are arguments, and its `Layer` has 0 for them, so equal layers share a kernel.
  template <int I> struct TermArguments {
    typename Terms::template At<I>::Source source;
    int weights_at, bias_at;
  };

  Batch batch;
  bool backwards;
  const typename Config::Param* params;
  const float* ddparams;
  Tuple<TermArguments, Terms::size> terms;
  Target target;

  NGPNET_FN void run() {
    const WarpTeam<4> team;
    const int n = batch.size(), splits = block_count() / slices, split = block_index() / slices;
    const int exponent = tangent_weights_exponent();
    const int bias_at = terms.template at<0>().bias_at;
    if constexpr (biased) stage_bias<Layer, slice, threads>(bias(0), params + bias_at, first_column());
    if constexpr (biased && Config::has_ddparams)
      stage_bias<Layer, slice, threads>(bias(1), ddparams + bias_at, first_column());
    if constexpr (depth >= summed) stage(0, exponent);
    else sync_block();

    const int step = splits * threads / 2;
    int first = (split + team.index * splits) * tile_rows;
    Jet<Fetched, in_flight> ahead = {};
    NGPNET_UNROLL
    for (int i = 0; i < in_flight && n > 0; ++i)
      ahead[i] = fetch(team.rows_at(first, n, backwards), 0, first_fetched + i);
    JetScale<parts> quarters = n > 0 ? fetch_scale(team.rows_at(first, n, backwards)) : JetScale<parts>{};
    // Restaging takes the whole block, so then a team without rows goes through the motions while the first has some.
    const int lead = depth < summed ? team.index * splits * tile_rows : 0;
    for (; first - lead < n; first += step) {
      const Rows rows = team.rows_at(first, n, backwards), next = team.rows_at(first + step, n, backwards);
      JetScale<parts> scale = {};
      NGPNET_UNROLL
      for (int part = first_scaled; part < parts && is_half<T>; ++part) scale[part] = covering_row(quarters[part]);
      Signs<slice> signs = {};
      if constexpr (reverses) signs = target.template fetch_signs<slice>(rows, first_column());
      // Prefetching the operands too takes up to a tenth longer. Holding more of them in fewer teams is slower.
      if constexpr (!reverses && Target::is_head) {
        if (block_index() % slices == 0) target.prefetch(next);
      }

      Jet<Sums<slice>, parts> sums = {};
      // A segment starts from the bias too, so a layer has the same bits in either.
      if constexpr (biased && first_wanted == 0) sums[0] = bias_rows<slice>(bias(0));
      Sums<slice> by_tangent_weights = {};
      NGPNET_UNROLL_BY(Config::unrolled_pieces)
      for (int k = 0; k < summed; k += piece) {
        if (depth < summed && k % depth == 0) stage(k, exponent);
        if (k + piece == summed) quarters = fetch_scale(next);
        for_each_index<parts>([&](auto index) {
          constexpr int part = decltype(index)::value;
          constexpr bool meets_weights = part >= first_wanted, meets_tangents = part == 0 && Config::has_ddparams;
          if constexpr (meets_weights || meets_tangents) {
            constexpr int following = takes_turns ? first_wanted : part;  // in the next piece
            Fetched& waiting = ahead[part % in_flight];
            const auto x = operand(waiting, scale[part], part);
            if constexpr (takes_turns && part + 1 < parts) waiting = fetch(rows, k, part + 1);
            else waiting = k + piece < summed ? fetch(rows, k + piece, following) : fetch(next, 0, following);
            if constexpr (meets_weights) weights(0, k % depth).template multiply<Engine>(sums[part], x);
            if constexpr (meets_tangents) weights(1, k % depth).template multiply<Engine>(by_tangent_weights, x);
            if constexpr (takes_turns) Engine::template wait<0>(sums[part]);
          }
        });
        NGPNET_UNROLL
        for (int part = first_wanted; part < parts && !takes_turns; ++part) Engine::template wait<0>(sums[part]);
        if constexpr (Config::has_ddparams) Engine::template wait<0>(by_tangent_weights);
      }

      JetScale<parts> result_scale = scale;
      if constexpr (!reverses || Config::has_ddparams) sums = true_values(sums, scale), result_scale = {};
      if constexpr (Config::has_ddparams)
        add(sums[1], scaled(scaled(by_tangent_weights, scale[0]), both_rows(exponent)));
      if constexpr (biased && Config::has_ddparams) add(sums[1], bias_rows<slice>(bias(1)));
      deliver(rows, sums, result_scale, signs);
    }
    if constexpr (!reverses) target.template finish<threads>();
  }

 private:
  static NGPNET_FN int first_column() { return block_index() % slices * stride; }

  // Shared memory: 128 bytes for reductions, the biases, then the weights for each piece of the depth.
  static NGPNET_FN float* bias(int part) { return reinterpret_cast<float*>(shared_memory() + 128) + part * slice; }
  static NGPNET_FN Weights weights(int part, int k) {
    return {reinterpret_cast<char*>(bias(2)) + (part * depth + k) / piece * Weights::bytes};
  }

  // Calls visit(term, its arguments) for each term.
  template <class Visit> NGPNET_FN void for_each_term(const Visit& visit) const {
    for_each_index<Terms::size>([&](auto index) {
      constexpr int t = decltype(index)::value;
      visit(typename Terms::template At<t>(), terms.template at<t>());
    });
  }

  // Whether summed column k is among a term's. Each takes whole pieces.
  template <class Term> static NGPNET_FN bool has(Term, int k) {
    return Terms::size == 1 || (k >= Term::first_summed && k < Term::end_summed);
  }

  NGPNET_FN int tangent_weights_exponent() const {
    int exponent = Config::has_ddparams && is_half<T> ? lowest_exponent : 0;
    if constexpr (Config::has_ddparams) {
      for_each_term([&](auto term, const auto& given) {
        exponent = greatest(exponent, tangent_exponent<decltype(term), T, threads>(ddparams, shared_memory(),
                                                                                   given.weights_at, given.bias_at));
      });
    }
    return exponent;
  }

  NGPNET_FN void stage(int first_summed, int exponent) const {
    const auto stage_part = [&](int part, const auto* from, float factor) {
      NGPNET_UNROLL_BY(2)
      for (int k = first_summed; k < least(first_summed + depth, summed); k += piece) {
        for_each_term([&](auto term, const auto& given) {
          using Term = decltype(term);
          if (!has(term, k)) return;
          const Weights to = weights(part, k - first_summed);
          const int first = k - Term::first_summed;
          if constexpr (is_float<T>) to.template stage<Term, threads>(from + given.weights_at, first_column(), first);
          else to.template stage<Term, threads>(from + given.weights_at, first_column(), first, factor);
        });
      }
    };
    if constexpr (depth < summed) sync_block();
    stage_part(0, params, 1.f);
    if constexpr (Config::has_ddparams) stage_part(1, ddparams, power_of_two(-exponent));
    Engine::publish();
    sync_block();
  }

  // The lane's quarter of what covers all terms.
  NGPNET_FN JetScale<parts> fetch_scale(Rows rows) const {
    JetScale<parts> scale = {};
    NGPNET_UNROLL
    for (int part = first_scaled; part < parts; ++part) {
      for_each_term([&](auto term, const auto& given) {
        RowScale own;
        if constexpr (reverses) own = given.source.gradients[part].scale_of_quarter(rows);
        else own = given.source.tangents[part - 1].scale_of_quarter(rows);
        scale[part] = term.first_summed > 0 ? covering(scale[part], own) : own;
      });
    }
    return scale;
  }

  NGPNET_FN Fetched fetch(Rows rows, int k, int part) const {
    Fetched x = {};
    for_each_term([&](auto term, const auto& given) {
      const auto& source = given.source;
      const int column = k - decltype(term)::first_summed;
      if (!has(term, k)) return;
      if constexpr (reverses) {
        x = source.gradients[part].template fetch<piece>(rows, column);
      } else if (part == 0) {
        x.values = source.values.template load<piece>(rows, column);
      } else if constexpr (parts > 1) {
        x = source.tangents[part - 1].template fetch<piece>(rows, column);
      }
    });
    return x;
  }

  static NGPNET_FN auto operand(const Fetched& x, RowScale scale, int part) {
    if constexpr (is_float<T>) return SplitRows(x.values);
    else return reverses || part > 0 ? x.under(scale) : x.values;
  }

  NGPNET_FN void deliver(Rows rows, const Jet<Sums<slice>, parts>& sums, JetScale<parts> scale, Signs<slice> signs) {
    for_each_group<slice>([&](auto first, auto width) {
      constexpr int c = decltype(first)::value, n = decltype(width)::value;
      if (c >= stride && block_index() % slices < slices - 1) return;
      Jet<Sums<n>, parts> group;
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) group[part] = columns_of<c, n>(sums[part]);
      if constexpr (reverses) target.pull(rows, first_column() + c, group, scale, signs.template group<c, n>());
      else target.put(rows, first_column() + c, group);
    });
  }
};

}  // namespace ngpnet
