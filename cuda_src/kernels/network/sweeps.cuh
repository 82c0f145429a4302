// A warp's 16 rows through a graph of resident layers, and back. In the letters of resident_layers.cuh, with f the
// activation, a layer's output is f(z), and the gradient by its sums is d = f'(z) p, where p comes from its readers.
//
// A *node* is layer L, or with the number -1 - I, input I. All indices are constants, so what a node holds is in
// registers, and only from where it is made to where it is last used.
//
// A node that gets its gradient from one layer alone `inherits_scale` from it. Any other adds up true values and
// chooses a scale of its own, so that one result's gradient cannot drown another's.
//
// A tangent keeps one scale through all layers. A bend grows with the square of the tangents, so curved numbers get new
// scales at each node, and no layer inherits one for their gradient.
//
// `Owner` derives from this, has the `layers`, says whether it `keeps_in_shared` memory or in registers what the way
// back needs, and has:
//
//   product<L>(a, tangent scale)   gives a layer's sums
//   put<L>(z)                      takes the sums of a sweep that only goes forward
//   head_gradient<L>(z)            gives the part of d that comes from the field's outputs
//   stored_gradient<L>(part)       and the part that comes from later kernels; for curved numbers, that of p
//   keep<What, L>(part, x)         puts a layer's input or slope away
//   recall<What, L>(part, x)       and brings it back, or just returns the x that has waited in registers
//   through_layer<L>(d, a, next)   adds to the weight gradient, and calls next(p)
//   pull<I>(p, scale)              takes the gradient by an input
#pragma once

#include "kernels/network/boundary.cuh"
#include "kernels/network/resident_layers.cuh"

namespace ngpnet {

// Columns [First, First + Width) of a node are those of a layer's input from `At` on. All are multiples of 8.
template <int Node, int First, int Width, int At> struct Piece {
  static constexpr int node = Node, first = First, width = Width, at = At;
};

// Stands for a member that a variant of a kernel does not have.
struct Absent {};

enum class Kept { Input, Slope };

template <class Config, class Owner> struct Sweeps {
  using T = typename Config::Engine::Type;
  static constexpr int parts = Config::parts, n_layers = Config::Layers::size, n_inputs = Config::Inputs::size;
  static constexpr bool is_curved = parts > 2;
  template <int L> using Layer = typename Config::Layers::template At<greatest(L, 0)>;
  template <int I> using Node = Choose<(I < 0), typename Config::Inputs::template At<greatest(-1 - I, 0)>, Layer<I>>;
  template <int N> using Operands = Jet<Operand<T, N>, parts>;
  template <int N> using Floats = Jet<Sums<N>, parts>;

  // NVRTC leaves an object of more than 8 KiB in local memory, even if little of it is ever live.
  template <int I> struct State {
    Operands<Node<I>::out> output;
    Choose<Config::reverses, Operands<Node<I>::out>, Absent> slope;  // as an operand, it waits in half the space
    Choose<Config::reverses, Floats<Node<I>::out>, Absent> p;
    Choose<Config::reverses && I >= 0 && Layer<I>::has_head, Floats<Node<I>::out>, Absent> from_head;
  };

  JetScale<parts> scales[is_curved ? n_inputs + n_layers : 1] = {};
  JetScale<parts> gradient_scales[n_layers] = {};
  Tuple<State, n_layers, -n_inputs> nodes = {};

  template <int I> NGPNET_FN auto& output() { return state<I>().output; }
  template <int I> NGPNET_FN auto& input() { return output<-1 - I>(); }

  // That of a node's output and slope.
  template <int I> NGPNET_FN JetScale<parts>& node_scale() { return scales[is_curved ? n_inputs + I : 0]; }

  NGPNET_FN void forward() {
    for_each_index<n_layers>([&](auto index) { this->template forward_only<decltype(index)::value>(); });
  }

  NGPNET_FN void forward_and_back() {
    for_each_index<n_layers>([&](auto index) { this->template forward_keeping<decltype(index)::value>(); });
    for_each_index<n_layers, -n_inputs>([&](auto index) {
      constexpr int I = decltype(index)::value;
      this->template state<I>().p = no_terms<Node<I>::out, parts>();
    });
    back_from<n_layers - 1>(gradient<n_layers - 1>());
  }

  template <int L> NGPNET_FN JetScale<parts> gradient_scale() const { return gradient_scales[Layer<L>::scale_of]; }

  // A weight gradient is d^T a, or d^T a' + d'^T a: each part of d meets its partner in the input, under this scale.
  template <int L> NGPNET_FN RowScale product_scale(int part) const {
    return gradient_scale<L>()[part] + operand_scale<L>()[partner_part(part, parts)];
  }

  template <int L> NGPNET_FN void start_reverse(Floats<Layer<L>::in>& p, const Operands<Layer<L>::out>& d) {
    owner().layers.template start_reverse<L>(p, d, gradient_scale<L>()[0] - gradient_scale<L>()[parts - 1]);
  }

 private:
  NGPNET_FN Owner& owner() { return static_cast<Owner&>(*this); }
  template <int I> NGPNET_FN State<I>& state() { return nodes.template at<I>(); }

  template <int L> NGPNET_FN JetScale<parts> operand_scale() const {
    if constexpr (!is_curved) return scales[0];
    JetScale<parts> all = least_scale<T, parts>();
    Layer<L>::Pieces::for_each([&](auto piece) { all = covering(all, scales[is_curved * (n_inputs + piece.node)]); });
    return all;
  }

  template <int L> NGPNET_FN Operands<Layer<L>::in> operand() {
    Operands<Layer<L>::in> a = {};
    Layer<L>::Pieces::for_each([&](auto piece) {
      using P = decltype(piece);
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) {
        auto from = this->template state<P::node>().output[part];
        if (is_curved && part > 0 && Layer<L>::Pieces::size > 1)
          from = scaled(from, this->template node_scale<P::node>()[part] - this->template operand_scale<L>()[part]);
        for_each_pair<P::width>([&](int j, int h) { a[part].at[P::at / 8 + j][h] = from.at[P::first / 8 + j][h]; });
      }
    });
    return a;
  }

  template <int L> NGPNET_FN Floats<Layer<L>::out> sums(const Operands<Layer<L>::in>& a) {
    return owner().template product<L>(a, operand_scale<L>()[parts - 1]);
  }

  template <int L, int N> NGPNET_FN Floats<N> true_sums(const Floats<N>& z) const {
    return true_values(z, operand_scale<L>());
  }

  template <int L> NGPNET_FN void forward_only() {
    using This = Layer<L>;
    const Floats<This::out> z = sums<L>(operand<L>());
    owner().template put<L>(true_sums<L>(z));
    if constexpr (This::is_activated && is_curved) activate_curved<L>(true_sums<L>(z));
    else if constexpr (This::is_activated)
      state<L>().output = activated<T, This::activation>(z, This::activation_parameter);
  }

  template <int L> NGPNET_FN void forward_keeping() {
    using This = Layer<L>;
    const Operands<This::in> a = operand<L>();
    NGPNET_UNROLL
    for (int part = 0; part < parts; ++part) owner().template keep<Kept::Input, L>(part, a[part]);
    Floats<This::out> z = {};
    if constexpr (This::needs_sums) z = sums<L>(a);
    if constexpr (This::has_head) state<L>().from_head = owner().template head_gradient<L>(true_sums<L>(z));
    if constexpr (This::is_activated) activate_keeping<L>(z);
  }

  template <int L, int N> NGPNET_FN void activate_keeping(const Floats<N>& z) {
    constexpr Activation activation = Layer<L>::activation;
    constexpr float k = Layer<L>::activation_parameter;
    State<L>& own = state<L>();
    // A slope that goes to shared memory goes first, and frees its registers for the output.
    if constexpr (is_curved) activate_curved<L>(true_sums<L>(z));
    else if constexpr (!Owner::keeps_in_shared) own.output = activated<T, activation>(z, k);
    if constexpr (!is_piecewise_linear(activation)) {
      Floats<N> exact;
      assign(exact, [&](int j, int h, int e) { return activation_slope<activation>(element(z, j, h, e), k); });
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) {
        if constexpr (!is_curved) own.slope[part] = to_operand<T>(exact[part]);
        owner().template keep<Kept::Slope, L>(part, own.slope[part]);
      }
    }
    if constexpr (Owner::keeps_in_shared && !is_curved) own.output = activated<T, activation>(z, k);
    if constexpr (output_tells_sign<L> && !Layer<L>::feeds_next)
      owner().template keep<Kept::Slope, L>(0, own.output[0]);
  }

  // Pair by pair, so that the output and the slope take over the registers of z, which holds true values.
  template <int L, int N> NGPNET_FN void activate_curved(const Floats<N>& z) {
    constexpr Activation activation = Layer<L>::activation;
    constexpr float k = Layer<L>::activation_parameter;
    const JetScale<parts> scale = node_scale<L>() = activated_scale<T, activation>(z, k);
    for_each_pair<N>([&](int j, int h) {
      const auto pack = [&](Operands<N>& to, Scalar<parts> first, Scalar<parts> second) {
        NGPNET_UNROLL
        for (int part = 0; part < parts; ++part) {
          const float factor = (-scale[part]).factor(h);
          to[part].at[j][h] = to_pair<T>(factor * first.part[part], factor * second.part[part]);
        }
      };
      const Scalar<parts> first = element(z, j, h, 0), second = element(z, j, h, 1);
      pack(state<L>().output, activate<activation>(first, k), activate<activation>(second, k));
      if constexpr (Config::reverses)
        pack(state<L>().slope, activation_slope<activation>(first, k), activation_slope<activation>(second, k));
    });
  }

  template <int L>
  static constexpr bool output_tells_sign =
      is_piecewise_linear(Layer<L>::activation) && Layer<L>::activation != Activation::None;

  template <int L> NGPNET_FN Operand<T, Layer<L>::out> recall_output() {
    if constexpr (Layer<L>::feeds_next) return owner().template recall<Kept::Input, L + 1>(0, state<L>().output[0]);
    else return owner().template recall<Kept::Slope, L>(0, state<L>().output[0]);
  }

  template <int L> NGPNET_FN void back_from(const Operands<Layer<L>::out>& d) {
    Operands<Layer<L - 1>::out> before;
    owner().template through_layer<L>(d, operand<L>(), [&](const Floats<Layer<L>::in>& p) {
      if constexpr (Layer<L>::goes_on) this->template hand_back<L>(p);
      if constexpr (L > 0) before = this->template gradient<L - 1>();
    });
    if constexpr (L > 0) back_from<L - 1>(before);
  }

  // Adds the gradient by a layer's input to those of the nodes that it read.
  template <int L> NGPNET_FN void hand_back(const Floats<Layer<L>::in>& p) {
    const Floats<Layer<L>::in> true_p = true_values(p, gradient_scale<L>());
    Layer<L>::Pieces::for_each([&](auto piece) {
      using P = decltype(piece);
      const auto& terms = Node<P::node>::inherits_scale ? p : true_p;
      auto& sum = this->template state<P::node>().p;
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) {
        for_each_element<P::width>(
            [&](int j, int h, int e) { sum[part].at[P::first / 8 + j][h][e] += terms[part].at[P::at / 8 + j][h][e]; });
      }
    });
    for_each_index<n_inputs>([&](auto index) {
      constexpr int I = decltype(index)::value;
      using Input = Node<-1 - I>;
      if constexpr (Input::wants_gradient && Input::first_reader == L) {
        const JetScale<parts> scale = Input::inherits_scale ? this->template gradient_scale<L>() : JetScale<parts>{};
        owner().template pull<I>(this->template state<-1 - I>().p, scale);
      }
    });
  }

  // A layer's d, once all its readers have handed back.
  template <int L> NGPNET_FN Operands<Layer<L>::out> gradient() {
    using This = Layer<L>;
    Operands<This::out> d;
    if constexpr (This::inherits_scale && output_tells_sign<L>) {
      const Operand<T, This::out> output = recall_output<L>();
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part)
        d[part] = operand_times_slope<This::activation>(state<L>().p[part], output);
    } else if constexpr (This::inherits_scale) {
      const Floats<This::out> product = times_slope<L>(state<L>().p, gradient_scale<L>());
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) d[part] = to_operand<T>(product[part]);
    } else if constexpr (!This::is_activated && !This::has_head) {
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) {
        const auto stored = owner().template stored_gradient<L>(part);
        d[part] = stored.under(choose_scale<L>(part, stored.scale()));
      }
    } else {
      const Floats<This::out> sum = true_gradient<L>();
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part)
        d[part] = to_operand<T>(scaled(sum[part], -choose_scale<L>(part, fitting_scale<T>(sum[part]))));
    }
    return d;
  }

  template <int L> NGPNET_FN Floats<Layer<L>::out> true_gradient() {
    using This = Layer<L>;
    Floats<This::out> sum = state<L>().p;
    if constexpr (This::has_boundary && is_curved) add_stored<L>(sum);
    if constexpr (This::is_activated) sum = times_slope<L>(sum, {});
    if constexpr (This::has_head) add(sum, state<L>().from_head);
    if constexpr (This::has_boundary && !is_curved) add_stored<L>(sum);
    return sum;
  }

  template <int L, int N> NGPNET_FN void add_stored(Floats<N>& sum) {
    NGPNET_UNROLL
    for (int part = 0; part < parts; ++part) add(sum[part], owner().template stored_gradient<L>(part).true_values());
  }

  // A d' that passes its scale on must also have room for the products of d and the forward tangents.
  template <int L> NGPNET_FN RowScale choose_scale(int part, RowScale fit) {
    if (parts == 2 && part == 1) fit = covering(fit, gradient_scales[L][0] + node_scale<L>()[part]);
    return gradient_scales[L][part] = fit;
  }

  template <int L, int N> NGPNET_FN Floats<N> times_slope(Floats<N> p, JetScale<parts> scale) {
    if constexpr (output_tells_sign<L>) {
      const Sums<N> output = to_sums(recall_output<L>());
      assign(p, [&](int j, int h, int e) {
        return activation_slope<Layer<L>::activation>(output.at[j][h][e], 1.f) * element(p, j, h, e);
      });
    } else if constexpr (Layer<L>::activation != Activation::None) {
      Floats<N> slope;
      NGPNET_UNROLL
      for (int part = 0; part < parts; ++part) {
        slope[part] = to_sums(owner().template recall<Kept::Slope, L>(part, state<L>().slope[part]));
        if (part > 0) slope[part] = scaled(slope[part], scale[0] + node_scale<L>()[part] - scale[part]);
      }
      assign(p, [&](int j, int h, int e) { return element(slope, j, h, e) * element(p, j, h, e); });
    }
    return p;
  }
};

}  // namespace ngpnet
