// The layers of an MLP on one tile.
#pragma once

#include "description.h"
#include "parallel.h"
#include "product.h"

namespace ngpnet::cpu {

// A layer's gradient is summed as `[n_out][sum_pitch]` for its weights, then `n_out` values for its bias.
inline int sum_pitch(const Layer& layer) { return round_up(layer.n_in, panel_width); }
inline i64 sum_size(const Layer& layer) { return layer.n_out * (sum_pitch(layer) + i64(1)); }

template <class Body> void with_activation(Activation activation, Body body) {
  using A = Activation;  // the identity needs no work
  with_constant<A::ReLU, A::LeakyReLU, A::SiLU, A::Exponential, A::Sine, A::Sigmoid, A::Tanh, A::Squareplus,
                A::Softplus>(activation, body);
}

template <class S> class NetworkTile {
 public:
  // `differentiated` says whether `backward` will be called.
  NetworkTile(const std::vector<Layer>& layers, const Parameters& parameters, bool differentiated)
      : layers(layers), parameters(parameters), differentiated(differentiated) {
    int widest = 0;
    for (const Layer& layer : layers) {
      outputs.emplace_back(round_up(layer.n_out, panel_width));
      slopes.emplace_back(differentiated && layer.activation != Activation::None ? layer.n_out : 0);
      widest = std::max({widest, layer.n_in, layer.n_out});
    }
    if (differentiated) gradients.resize(2 * widest);
  }

  // Returns the last layer's outputs, which are `input` itself where there are no layers.
  Column<S>* forward(Column<S>* input) {
    for (size_t l = 0; l < layers.size(); input = outputs[l++].data()) {
      const Layer& layer = layers[l];
      apply_matrix(layer, false, input, outputs[l].data());
      if (layer.bias_offset >= 0) add_bias(layer, outputs[l].data());
      apply_activation(layer, outputs[l].data(), differentiated ? slopes[l].data() : nullptr);
    }
    return input;
  }

  // Follows `forward(input)`, and spoils `dy`. Adds the first `n_rows` rows' gradients to `sums` and overwrites
  // `input_gradient`, each unless it is null.
  void backward(Column<S>* input, Column<S>* dy, int n_rows, float* sums, Column<S>* input_gradient) {
    Column<S>* delta = dy;
    for (size_t l = layers.size(); l-- > 0;) {
      const Layer& layer = layers[l];
      const Column<S>* slope = slopes[l].data();
      each_element(int(slopes[l].size()), [=](int c, int row) { delta[c].set(row, slope[c][row] * delta[c][row]); });
      if (sums) {
        add_layer_gradient(layer, l > 0 ? outputs[l - 1].data() : input, delta, n_rows, sums);
        sums += sum_size(layer);
      }
      Column<S>* below = l > 0 ? &gradients[l % 2 * gradients.size() / 2] : input_gradient;
      if (below) apply_matrix(layer, true, delta, below);
      delta = below;
    }
  }

 private:
  const std::vector<Layer>& layers;
  const Parameters& parameters;
  bool differentiated;
  std::vector<Columns<S>> outputs, slopes;  // of each layer's activation
  Columns<S> gradients;                     // two halves, which the layers take in turn

  // One product covers both parts of duals. The matrix's own tangent adds a second.
  void apply_matrix(const Layer& layer, bool transposed, Column<S>* input, Column<S>* result) const {
    Product product = {parameters.network + layer.weight_offset, layer.n_in, 1, values(input), values(result),
                       layer.n_out, layer.n_in, Column<S>::pitch, false};
    if (transposed) {
      std::swap(product.left_m_step, product.left_k_step);
      std::swap(product.m_count, product.k_count);
    }
    multiply(product);
    if (!parameters.tangent) return;
    product.left = parameters.tangent + layer.weight_offset;
    product.result = highest_orders(result);
    product.n_count = tile_rows;
    product.accumulate = true;
    multiply(product);
  }

  void add_bias(const Layer& layer, Column<S>* z) const {
    const auto add = [&](const float* flat, FloatView view) {
      const float* bias = flat + layer.bias_offset;
      each_element(layer.n_out, [=](int c, int row) { view[c][row] += bias[c]; });
    };
    add(parameters.network, values(z));
    if (parameters.tangent) add(parameters.tangent, highest_orders(z));
  }

  static void apply_activation(const Layer& layer, Column<S>* z, Column<S>* slope) {
    with_activation(layer.activation, [&](auto kind) {
      constexpr Activation A = decltype(kind)::value;
      const float k = layer.activation_parameter;
      if (!slope) return each_element(layer.n_out, [=](int c, int row) { z[c].set(row, activate<A>(z[c][row], k)); });
      each_element(layer.n_out, [=](int c, int row) {
        const Dual<S> output = activate<A>(Dual<S>(z[c][row], S(1.f)), k);
        z[c].set(row, output.value);
        slope[c].set(row, output.tangent);
      });
    });
  }

  // The highest order of delta times the transposed input. The rest of a short tile is left out rather than
  // multiplied by zero, since it may be infinite.
  static void add_layer_gradient(const Layer& layer, Column<S>* input, Column<S>* delta, int n_rows, float* sums) {
    const auto add_product = [&](FloatView left, FloatView right) {
      alignas(64) float rows[tile_rows * panel_width];
      const FloatView panel = {rows, panel_width};
      for (int column = 0; column < layer.n_in; column += panel_width) {
        transpose_panel({right[column], right.pitch}, panel);
        multiply({left.first, left.pitch, 1, panel, {sums + column, sum_pitch(layer)}, layer.n_out, n_rows, panel_width,
                  true});
      }
    };
    add_product(highest_orders(delta), values(input));
    if (is_dual<S>) add_product(values(delta), highest_orders(input));
    if (layer.bias_offset < 0) return;
    float* bias_sums = sums + i64(layer.n_out) * sum_pitch(layer);
    for (int row = 0; row < n_rows; ++row) {
      for (int c = 0; c < layer.n_out; ++c) bias_sums[c] += highest_order(delta[c][row]);
    }
  }
};

// The network's gradient as partial sums, one for each block of tiles. Each holds the last layer first.
class NetworkSums {
 public:
  explicit NetworkSums(const std::vector<Layer>& layers) : layers(layers) {
    for (const Layer& layer : layers) block_size += sum_size(layer);
  }

  i64 bytes_per_block() const { return block_size * sizeof(float); }
  void allocate(int n_blocks) { sums = uninitialised<float>(n_blocks * block_size); }

  float* start_block(i64 block) {
    float* first = sums.get() + block * block_size;
    std::fill_n(first, block_size, 0.f);
    return first;
  }

  // Joins the first `n_blocks` in their order.
  void add_to(float* dparams, int n_blocks) {
    float* total = sums.get();
    parallel_ranges(block_size, 1 << 14, [&](i64 begin, i64 end) {
      for (int i = 1; i < n_blocks; ++i) add(total + i * block_size + begin, end - begin, total + begin);
    });
    for (auto layer = layers.rbegin(); layer != layers.rend(); total += sum_size(*layer++)) {
      for (i64 output = 0; output < layer->n_out; ++output) {
        add(total + output * sum_pitch(*layer), layer->n_in, dparams + layer->weight_offset + output * layer->n_in);
      }
      if (layer->bias_offset < 0) continue;
      add(total + i64(layer->n_out) * sum_pitch(*layer), layer->n_out, dparams + layer->bias_offset);
    }
  }

 private:
  const std::vector<Layer>& layers;
  i64 block_size = 0;
  std::unique_ptr<float[]> sums;

  static void add(const float* terms, i64 count, float* target) {
    for (i64 i = 0; i < count; ++i) target[i] += terms[i];
  }
};

}  // namespace ngpnet::cpu
