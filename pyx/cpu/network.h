// The layers and outputs of a network on one tile.
#pragma once

#include "description.h"
#include "parallel.h"
#include "product.h"

namespace ngpnet::cpu {

// A layer's gradient is summed as `[n_out][sum_pitch]` for its weights, then `n_out` values for its bias.
// In a row, each source has whole panels.
inline int sum_width(const Source& source) { return round_up(source.width, panel_width); }
inline int sum_pitch(const Layer& layer) {
  int pitch = 0;
  for (const Source& source : layer.sources) pitch += sum_width(source);
  return pitch;
}
inline i64 sum_size(const Layer& layer) { return layer.n_out * (sum_pitch(layer) + i64(1)); }

template <class Body> void with_activation(Activation activation, Body body) {
  using A = Activation;  // the identity needs no work
  with_constant<A::ReLU, A::LeakyReLU, A::SiLU, A::Exponential, A::Sine, A::Sigmoid, A::Tanh, A::Squareplus,
                A::Softplus, A::TruncExp>(activation, body);
}

template <class S> class NetworkTile {
 public:
  // `differentiated` says whether `backward` will be called.
  NetworkTile(const Description& field, const Parameters& parameters, bool differentiated)
      : field(field), parameters(parameters), y(field.layers.empty() ? 0 : field.n_output_dims) {
    const auto slopes_of = [=](Activation activation, int width) {
      return Columns<S>(differentiated && activation != Activation::None ? width : 0);
    };
    for (const Layer& layer : field.layers) {
      const int n = layer.n_out;
      results.push_back({Columns<S>(n), slopes_of(layer.activation, n), Columns<S>(differentiated ? n : 0), false});
    }
    for (const Output& output : field.outputs)
      output_slopes.push_back(slopes_of(output.activation, output.source.width));
  }

  // Returns the field's outputs, which are `encoded` itself where there are no layers.
  Column<S>* forward(Column<S>* encoded) {
    if (field.layers.empty()) return encoded;
    for (size_t l = 0; l < field.layers.size(); ++l) {
      const Layer& layer = field.layers[l];
      Column<S>* z = results[l].values.data();
      int first = 0;
      for (const Source& source : layer.sources) {
        apply_matrix(layer, first, source.width, false, values_of(source, encoded), z, first > 0);
        first += source.width;
      }
      if (layer.bias_offset >= 0) add_bias(layer, z);
      apply_activation(layer.activation, layer.activation_parameter, layer.n_out, z, results[l].slopes);
    }
    for (size_t i = 0; i < field.outputs.size(); ++i) {
      const Output& output = field.outputs[i];
      Column<S>* z = &y[output.first_output];
      std::copy_n(values_of(output.source, encoded), output.source.width, z);
      apply_activation(output.activation, output.activation_parameter, output.source.width, z, output_slopes[i]);
    }
    return y.data();
  }

  // Follows `forward(encoded)`, and spoils `dy`. Adds the first `n_rows` rows' gradients to `sums` and overwrites
  // `encoded_gradient`, each unless it is null.
  void backward(Column<S>* encoded, Column<S>* dy, int n_rows, float* sums, Columns<S>* encoded_gradient) {
    if (field.layers.empty()) return;
    bool encoding_is_reached = false;
    for (Result& result : results) result.is_reached = false;
    // Calls `write(to, adds)` for one of the terms of a source's gradient.
    const auto give = [&](const Source& source, auto write) {
      if (source.layer < 0 && !encoded_gradient) return;
      Columns<S>& all = source.layer < 0 ? *encoded_gradient : results[source.layer].gradients;
      bool& is_reached = source.layer < 0 ? encoding_is_reached : results[source.layer].is_reached;
      const bool overwrites = !is_reached && source.width == int(all.size());
      if (!is_reached && !overwrites) clear(all.data(), int(all.size()));
      write(&all[source.column], !overwrites);
      is_reached = true;
    };

    for (size_t i = 0; i < field.outputs.size(); ++i) {
      const Source& source = field.outputs[i].source;
      Column<S>* term = dy + field.outputs[i].first_output;
      apply_slopes(output_slopes[i], term);
      give(source, [=](Column<S>* to, bool adds) {
        if (adds) each_element(source.width, [=](int c, int row) { to[c].set(row, to[c][row] + term[c][row]); });
        else std::copy_n(term, source.width, to);
      });
    }
    for (size_t l = field.layers.size(); l-- > 0;) {
      const Layer& layer = field.layers[l];
      Column<S>* delta = results[l].gradients.data();
      apply_slopes(results[l].slopes, delta);
      if (sums) {
        add_layer_gradient(layer, encoded, delta, n_rows, sums);
        sums += sum_size(layer);
      }
      int first = 0;
      for (const Source& source : layer.sources) {
        give(source,
             [&](Column<S>* to, bool adds) { apply_matrix(layer, first, source.width, true, delta, to, adds); });
        first += source.width;
      }
    }
  }

 private:
  // Of a layer's activation.
  struct Result {
    Columns<S> values, slopes, gradients;
    bool is_reached;  // by the reverse sweep, so that `gradients` are this tile's
  };

  const Description& field;
  const Parameters& parameters;
  std::vector<Result> results;
  Columns<S> y;
  std::vector<Columns<S>> output_slopes;

  Column<S>* values_of(const Source& source, Column<S>* encoded) {
    return (source.layer < 0 ? encoded : results[source.layer].values.data()) + source.column;
  }

  // Takes `count` of the matrix's columns, from `first` on. One product covers all parts of a scalar. The matrix's
  // own tangent adds a second.
  void apply_matrix(const Layer& layer, int first, int count, bool transposed, Column<S>* input, Column<S>* result,
                    bool accumulate) const {
    const i64 offset = layer.weight_offset + first;
    Product product = {parameters.network + offset,
                       layer.n_in,
                       1,
                       values(input),
                       values(result),
                       layer.n_out,
                       count,
                       Column<S>::pitch,
                       accumulate};
    if (transposed) {
      std::swap(product.left_m_step, product.left_k_step);
      std::swap(product.m_count, product.k_count);
    }
    multiply(product);
    if (!parameters.tangent) return;
    product.left = parameters.tangent + offset;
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

  // Fills `slopes`, unless they are empty.
  static void apply_activation(Activation activation, float k, int width, Column<S>* z, Columns<S>& slopes) {
    Column<S>* slope = slopes.empty() ? nullptr : slopes.data();
    with_activation(activation, [&](auto kind) {
      constexpr Activation A = decltype(kind)::value;
      if (!slope) return each_element(width, [=](int c, int row) { z[c].set(row, activate<A>(z[c][row], k)); });
      each_element(width, [=](int c, int row) {
        const Dual<S> output = activate<A>(Dual<S>(z[c][row], S(1.f)), k);
        z[c].set(row, output.value);
        slope[c].set(row, output.tangent);
      });
    });
  }

  static void apply_slopes(const Columns<S>& slopes, Column<S>* delta) {
    const Column<S>* slope = slopes.data();
    each_element(int(slopes.size()), [=](int c, int row) { delta[c].set(row, slope[c][row] * delta[c][row]); });
  }

  // The highest order of delta times the transposed input. The rest of a short tile is left out rather than
  // multiplied by zero, since it may be infinite.
  void add_layer_gradient(const Layer& layer, Column<S>* encoded, Column<S>* delta, int n_rows, float* sums) {
    FloatView to = {sums, sum_pitch(layer)};
    for (const Source& source : layer.sources) {
      const auto add_product = [&](FloatView left, FloatView right) {
        alignas(64) float rows[tile_rows * panel_width];
        const FloatView panel = {rows, panel_width};
        for (int column = 0; column < source.width; column += panel_width) {
          transpose_panel({right[column], right.pitch}, source.width - column, panel);
          multiply({left.first,
                    left.pitch,
                    1,
                    panel,
                    {to.first + column, to.pitch},
                    layer.n_out,
                    n_rows,
                    panel_width,
                    true});
        }
      };
      Column<S>* input = values_of(source, encoded);
      for (int part = 0; part < n_parts_of<S>; ++part)
        add_product(view_of(delta, partner_part(part, n_parts_of<S>)), view_of(input, part));
      to.first += sum_width(source);
    }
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
        const float* from = total + output * sum_pitch(*layer);
        float* to = dparams + layer->weight_offset + output * layer->n_in;
        for (const Source& source : layer->sources) {
          add(from, source.width, to);
          from += sum_width(source), to += source.width;
        }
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
