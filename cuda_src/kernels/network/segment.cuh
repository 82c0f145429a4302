// A graph of layers, fused. Blocks are persistent, weights stay in shared memory or stream through it, and activations
// pass from layer to layer in registers. The reverse sweep recomputes them instead of reading them.
//
// It may read several boundaries, and each layer may have a boundary, a head or both.
//
// A block holds several teams, which share the weights and nothing else: while one waits for its
// products, the others keep the multiprocessor busy. Each team sums the weight gradients of its own
// tiles. The block adds them up at the end, and the join kernel adds the blocks'.
//
// One that only goes forward, to a loss, may still sum its last layer's weight gradient: it `Config::sums_last`.
//
// A team's shared memory has, at offsets that each `Layer` names, a matrix for each part of: the
// layer's input, its activation's slope (or the output that tells it), and its output's gradient.
#pragma once

#include "kernels/network/head.cuh"
#include "kernels/network/segment_input.cuh"
#include "kernels/network/streamed_layers.cuh"
#include "kernels/network/sweeps.cuh"
#include "kernels/network/thin_gradient.cuh"

namespace ngpnet {

template <class Config> struct Segment {
  using Engine = typename Config::Engine;
  using T = typename Engine::Type;
  using Team = WarpTeam<Config::team_warps>;
  template <int L> using Layer = typename Config::Layers::template At<L>;
  template <int I> using Input = typename Config::Inputs::template At<I>;
  static constexpr int parts = Config::parts, n_layers = Config::Layers::size, n_inputs = Config::Inputs::size;
  static constexpr int teams = Config::threads / Team::threads;
  template <int N> using Operands = Jet<Operand<T, N>, parts>;
  template <int N> using Floats = Jet<Sums<N>, parts>;

  template <int I> using InputBoundary = typename Input<I>::Boundary;
  template <int L> struct Exits {
    typename Layer<L>::Boundary boundary;
    typename Layer<L>::Head head;
  };

  Batch batch;
  bool backwards, begins_pass;
  const typename Config::Param* params;
  const float* ddparams;
  const char* panels;                // if it `Config::streams`
  typename Config::Encoder encoder;  // if `Config::encodes`, which makes the encoding the only input
  Tuple<InputBoundary, n_inputs> inputs;
  Tuple<Exits, n_layers> exits;
  float* partials;  // [blocks][Config::partial_floats], or if it `Config::sums_last` [blocks][teams][the same]
  u32* found_inf;

  // If it `Config::stages_early`. What precedes a pass may write the weights, but no earlier kernel of the pass does.
  NGPNET_FN void prepare() const {
    if (begins_pass) wait_for_previous_kernel();
    ResidentLayers<Config>{}.stage(params, nullptr, nullptr);
  }

  NGPNET_FN void run() {
    Worker worker{{}, *this};
    worker.run();
  }

 private:
  template <int I> using Stored = StoredActivations<InputBoundary<I>, Input<I>::out>;
  static constexpr bool stages_x = Config::x_at >= 0;
  using StagedX = StagedRows<typename Config::X>;
  template <int L>
  using Fetched =
      Choose<Layer<L>::has_head, Jet<Sums<Layer<L>::out>, greatest(int(Layer<L>::n_output_runs), 1)>, Absent>;
  template <int L>
  using Gradient = WeightGradient<Engine, Config::team_warps, Layer<L>::out, Layer<L>::in, Layer<L>::by_inputs,
                                  (Layer<L>::bias_offset >= 0)>;
  using Gradients = Tuple<Gradient, Config::wants_dparams ? n_layers : 0>;

  // The weight gradients of the layers that have the scale of layer `Of`, or by default of all.
  template <int Of = -1> struct SumsOf {
    Gradients& gradients;

    template <class Visit> NGPNET_FN void for_each_sum(const Visit& visit) {
      for_each_index<n_layers>([&](auto index) {
        constexpr int L = decltype(index)::value;
        if constexpr (Of < 0 || Layer<L>::scale_of == Of) gradients.template at<L>().for_each_sum(visit);
      });
    }
  };

  // What one thread knows.
  struct Worker : Sweeps<Config, Worker> {
    Segment& kernel;
    const Team team = {};
    Choose<Config::streams, StreamedLayers<Config>, ResidentLayers<Config>> layers = {};
    Gradients gradients = {};
    Choose<Config::sums_last, ThinGradient<Engine, Layer<n_layers - 1>>, Absent> last = {};
    RunningExponent<T> running[n_layers] = {};  // for each layer that has a scale of its own
    // Of the tile at hand:
    Rows rows = {};
    Tuple<Fetched, n_layers> fetched = {};

    NGPNET_FN void run() {
      TeamTiles<Team, Config::threads, Config::streams> tiles = {team, kernel.batch.size(), kernel.backwards};
      // Where there are registers for them, a tile's inputs and its dy or target are loaded a tile ahead.
      Tuple<Stored, n_inputs> next_inputs = {};
      Tuple<Fetched, n_layers> next_fetched = {};
      StagedX next_x = {};
      const auto load_ahead = [&](Rows next) {
        if constexpr (Config::loads_ahead) next_inputs = load_inputs(next);
        if constexpr (stages_x) next_x.load(kernel.encoder.inputs.x, next);
        if constexpr (Config::fetches_ahead) fetch_all(next, next_fetched);
      };
      if (tiles.has_rows()) load_ahead(tiles.rows());
      if constexpr (Config::streams) layers.stage(kernel.params, kernel.panels);
      else if constexpr (!Config::stages_early) layers.stage(kernel.params, kernel.ddparams, exchange());

      for (; tiles.goes_on(); tiles.advance()) {
        rows = tiles.rows();
        // The last tile's products may still be reading the team's matrices.
        if constexpr (Config::wants_dparams || Config::sums_last) team.sync();
        else sync_warp();
        if constexpr (Config::encodes) encode(next_x);
        else take_inputs(Config::loads_ahead ? next_inputs : load_inputs(rows));
        fetched = next_fetched;
        if (tiles.has_rows(1)) load_ahead(tiles.rows(1)), prefetch(tiles.rows(1));
        if constexpr (Config::reverses) this->forward_and_back();
        else this->forward();
      }
      if constexpr (Config::streams) layers.finish();
      if constexpr (Config::wants_dparams) store_gradients();
      if constexpr (Config::sums_last)
        last.store(team, kernel.partials + (block_index() * teams + team.index) * Config::partial_floats,
                   kernel.found_inf);
      for_each_index<n_layers>([&](auto index) {
        constexpr int L = decltype(index)::value;
        if constexpr (Layer<L>::has_head) kernel.exits.template at<L>().head.template finish<Config::threads>();
      });
    }

    // Shared memory starts with a word for each warp for the block's reductions, and one for the teams'.
    static NGPNET_FN int* exchange() { return reinterpret_cast<int*>(shared_memory()); }

    NGPNET_FN char* team_memory(int offset) const {
      return shared_memory() + Config::teams_at + team.index * Config::team_bytes + offset;
    }
    template <int N> NGPNET_FN Matrix<T, N> team_matrix(int offset, int part) const {
      return {team_memory(offset + part * Team::rows * N * sizeof(T))};
    }
    template <int N> NGPNET_FN Matrix<T, N> own_rows(int offset, int part) const {
      return team_matrix<N>(offset, part).from_row(team.warp * warp_rows);
    }
    // Where stmatrix and wgmma share an operand that has constants or copies in it, ptxas 13.0 can set those registers
    // between the two. So only one that is all freshly computed is stored that way.
    template <bool IsComputed = true, int N> NGPNET_FN void store(int offset, int part, const Operand<T, N>& x) const {
      own_rows<N>(offset, part).template store<Engine::stores_matrices && IsComputed>(x);
    }

    NGPNET_FN void encode(const StagedX& x) {
      const Matrix<T, Input<0>::out> matrix = own_rows<Input<0>::out>(Config::encoded_at, 0);
      auto encoder = kernel.encoder;
      if constexpr (stages_x) encoder.inputs.x = x.put(team_memory(Config::x_at), team.warp, rows);
      encoder.run(rows, MatrixColumns<T, Input<0>::out>{matrix});
      this->template input<0>()[0] = matrix.load();
      const auto& values = kernel.inputs.template at<0>().values;
      if (values.data) values.store(rows, 0, this->template input<0>()[0]);  // for later kernels
    }

    NGPNET_FN Tuple<Stored, n_inputs> load_inputs(Rows from) const {
      Tuple<Stored, n_inputs> stored;
      for_each_index<n_inputs>([&](auto index) {
        constexpr int I = decltype(index)::value;
        stored.template at<I>().load(kernel.inputs.template at<I>(), from);
      });
      return stored;
    }

    NGPNET_FN void take_inputs(const Tuple<Stored, n_inputs>& stored) {
      for (auto& scale : this->scales) scale = least_scale<T, parts>();
      if constexpr (parts == 2) this->scales[0][1] = layers.tangent_scale(this->scales[0][1]);
      for_each_index<n_inputs>([&](auto index) {
        constexpr int I = decltype(index)::value;
        auto& scale = this->template node_scale<-1 - I>();
        scale = covering(scale, stored.template at<I>().scale());
      });
      for_each_index<n_inputs>([&](auto index) {
        constexpr int I = decltype(index)::value;
        this->template input<I>() = stored.template at<I>().under(this->template node_scale<-1 - I>());
      });
    }

    template <int L> NGPNET_FN Fetched<L> fetch(Rows from) const {
      return kernel.exits.template at<L>().head.template fetch<Layer<L>::out>(from, 0);
    }

    NGPNET_FN void fetch_all(Rows from, Tuple<Fetched, n_layers>& to) const {
      for_each_index<n_layers>([&](auto index) {
        constexpr int L = decltype(index)::value;
        if constexpr (Layer<L>::has_head) to.template at<L>() = this->template fetch<L>(from);
      });
    }

    template <int L> NGPNET_FN Fetched<L> upstream() const {
      if constexpr (Config::fetches_ahead) return fetched.template at<L>();
      else return fetch<L>(rows);
    }

    NGPNET_FN void prefetch(Rows next) const {
      if constexpr (Config::encodes && !stages_x) kernel.encoder.inputs.x.prefetch(next);
      for_each_index<n_inputs>([&](auto index) {
        const auto& input = kernel.inputs.template at<decltype(index)::value>();
        if constexpr (!Config::encodes && !Config::loads_ahead) input.values.prefetch(next);
        for_each_index<parts - 1>([&](auto k) { input.tangents[k.value].array.prefetch(next); });
      });
      if constexpr (Config::reverses) {
        for_each_index<n_layers>([&](auto index) {
          constexpr int L = decltype(index)::value;
          if constexpr (Layer<L>::has_boundary) kernel.exits.template at<L>().boundary.prefetch(next);
          if constexpr (Layer<L>::has_head && !Config::fetches_ahead) kernel.exits.template at<L>().head.prefetch(next);
        });
        for_each_index<n_inputs>(
            [&](auto index) { kernel.inputs.template at<decltype(index)::value>().prefetch_kept(next); });
      }
    }

    // What `Sweeps` asks for.
    static constexpr bool keeps_in_shared = true;

    template <int L> NGPNET_FN Floats<Layer<L>::out> product(const Operands<Layer<L>::in>& a, RowScale tangent) {
      if constexpr (!Config::streams) {
        return layers.template forward<L>(a, tangent);
      } else {
        return {layers.template multiply<L>(a[0], [&](auto share) {
          if constexpr (L > 0) this->template store_late<L - 1>(share);
        })};
      }
    }

    template <int L> NGPNET_FN void put(const Floats<Layer<L>::out>& z) {
      if constexpr (stores_late<L>) kernel.exits.template at<L>().boundary.keep(rows, 0, z);
      else if constexpr (Layer<L>::has_boundary) kernel.exits.template at<L>().boundary.put(rows, 0, z);
      if constexpr (Layer<L>::has_head) {
        const auto d = kernel.exits.template at<L>().head.put(rows, 0, z, upstream<L>());
        if constexpr (Config::sums_last && L == n_layers - 1)
          last.add(team, d[0], this->template output<L - 1>()[0], team_memory(0), exchange() + 32);
      }
    }

    // A team that streams spreads its stores over the next layer's panels, where the products hide them.
    template <int L>
    static constexpr bool stores_late = Config::streams && Layer<L>::has_boundary && Layer<L>::is_activated;

    template <int L, class Share> NGPNET_FN void store_late(Share share) {
      if constexpr (stores_late<L>) {
        share.of(this->template output<L>()[0], [&](int first, const auto& columns) {
          kernel.exits.template at<L>().boundary.store_values(rows, first, columns);
        });
      }
    }

    template <int L> NGPNET_FN Floats<Layer<L>::out> head_gradient(const Floats<Layer<L>::out>& z) {
      return kernel.exits.template at<L>().head.apply(rows, 0, z, upstream<L>());
    }

    template <int L> NGPNET_FN ScaledOperand<T, Layer<L>::out> stored_gradient(int part) const {
      return kernel.exits.template at<L>().boundary.gradients[part].template fetch<Layer<L>::out>(rows, 0,
                                                                                                  Readers::One);
    }

    template <int I, int N> NGPNET_FN void pull(const Floats<N>& p, JetScale<parts> scale) const {
      const auto& input = kernel.inputs.template at<I>();
      input.pull(rows, 0, p, scale, input.template fetch_signs<N>(rows, 0));
    }

    template <Kept What, int L, int N> NGPNET_FN void keep(int part, const Operand<T, N>& x) const {
      if constexpr (What == Kept::Slope) {
        store(Layer<L>::slope_at, part, x);
      } else if constexpr (Layer<L>::input_at >= 0 && Layer<L>::input_at != Config::encoded_at) {
        constexpr bool is_fed = L > 0 && Layer<greatest(L - 1, 0)>::feeds_next;
        if (part == 0 || Config::wants_dparams) store<is_fed>(Layer<L>::input_at, part, x);
      }
    }

    template <Kept What, int L, int N> NGPNET_FN Operand<T, N> recall(int part, const Operand<T, N>&) const {
      return own_rows<N>(What == Kept::Slope ? Layer<L>::slope_at : Layer<L>::input_at, part).load();
    }

    // The product for the input's gradient is in flight while the team meets for the weights'. Where the engine
    // cannot do that, or curved numbers have no registers for it, it comes afterwards.
    template <int L, class Next>
    NGPNET_FN void through_layer(const Operands<Layer<L>::out>& d, const Operands<Layer<L>::in>&, const Next& next) {
      using This = Layer<L>;
      constexpr bool overlaps = Config::wants_dparams && Engine::is_asynchronous && !Worker::is_curved;
      if constexpr (Config::wants_dparams && !This::inherits_scale) cover_products<L>();
      else sync_warp();

      Floats<This::in> p;
      if constexpr (This::goes_on && overlaps) this->template start_reverse<L>(p, d);
      if constexpr (Config::wants_dparams) start_weight_gradient<L>(d);
      if constexpr (This::goes_on && !overlaps) this->template start_reverse<L>(p, d);
      NGPNET_UNROLL
      for (int part = 0; part < parts && This::goes_on; ++part) Engine::template wait<overlaps ? parts : 0>(p[part]);
      next(p);
      if constexpr (Config::wants_dparams) gradients.template at<L>().wait();
    }

    template <int L> NGPNET_FN void cover_products() {
      SumsOf<L> sums = {gradients};
      RowScale scale = this->template product_scale<L>(parts - 1);
      NGPNET_UNROLL
      for (int part = 0; part < parts - 1; ++part) scale = covering(scale, this->template product_scale<L>(part));
      running[L].cover(team.template greatest_exponent<T>(scale, exchange() + 32), sums);
    }

    template <int L> NGPNET_FN void start_weight_gradient(const Operands<Layer<L>::out>& d) {
      using This = Layer<L>;
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) {
        const RowScale to_running = this->template product_scale<L>(part) - both_rows(running[This::scale_of].value);
        store<(This::feeds_next || This::has_boundary)>(This::gradient_at, part, scaled(d[part], to_running));
      }
      Engine::publish();
      team.sync();
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) {
        gradients.template at<L>().add(team.warp, team_matrix<This::out>(This::gradient_at, part),
                                       team_matrix<This::in>(This::input_at, partner_part(part, parts)));
      }
      gradients.template at<L>().add_bias(team.warp, team_matrix<This::out>(This::gradient_at, parts - 1));
    }

    // All teams hold the same elements in the same threads, so the others hand theirs to the first.
    NGPNET_FN void store_gradients() {
      for_each_index<n_layers>([&](auto index) {
        constexpr int L = decltype(index)::value;
        SumsOf<L> sums = {gradients};
        if constexpr (!Layer<L>::inherits_scale) running[L].settle(sums, kernel.found_inf);
      });
      if constexpr (teams > 1) {
        // [sum][thread of the other teams]
        float* const handover = reinterpret_cast<float*>(exchange() + 64);
        constexpr int others = Config::threads - Team::threads;
        SumsOf<> all = {gradients};
        int i = 0;
        team.sync();  // implied by the next barrier, but not to compute-sanitizer's racecheck
        sync_block();
        if (team.index > 0)
          all.for_each_sum([&](float& sum) { handover[i++ * others + thread_index() - Team::threads] = sum; });
        sync_block();
        if (team.index > 0) return;
        NGPNET_ROLLED
        for (int thread = thread_index(); thread < others; thread += Team::threads) {
          i = 0;
          all.for_each_sum([&](float& sum) { sum += handover[i++ * others + thread]; });
        }
      }
      for_each_index<n_layers>([&](auto index) {
        using This = Layer<decltype(index)::value>;
        float* to = kernel.partials + block_index() * Config::partial_floats + This::partial_at;
        gradients.template at<decltype(index)::value>().template store<This>(team.warp, to);
      });
    }
  };
};

}  // namespace ngpnet
