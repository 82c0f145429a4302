// feconv and its adjoint. One thread makes each sum, in a fixed order, so threads cannot change a result.
#pragma once

#include <cstdint>

#include "math/stencil.cuh"
#include "parallel.h"
#include "simd.h"

namespace ngpnet::cpu {

template <class T> struct Stencil {
  NodeGrid grid;
  i64 n_items;
  const T* input;          // [item][channel][node]
  const int* types;        // [item][node]
  const int* coordinates;  // [node][point][3]
  const T* filters;
  T* output;  // like `input`

  void forward() const noexcept {
    const i64 n_nodes = grid.count();
    parallel_ranges(n_items * n_nodes, 1024, [&](i64 begin, i64 end) {
      vectorised([&] {
        for (i64 place = begin; place < end; ++place) gather(place / n_nodes, place % n_nodes);
      });
    });
  }

  // Any node may add to any other, so a task is a whole load case of an item.
  void adjoint() const noexcept {
    parallel_for(n_items * load_cases, thread_count(), [&](i64 task, int) {
      vectorised([&] { scatter(task / load_cases, task % load_cases); });
    });
  }

 private:
  // Calls visit(neighbour, block) for each point of a node's stencil.
  template <class Visit> void for_each_point(i64 item, i64 node, const Visit& visit) const {
    const int type = types[item * grid.count() + node];
    for (int point = 0; is_node_type(type) && point < stencil_points; ++point) {
      const int neighbour = grid.node_at(coordinates + 3 * (node * stencil_points + point));
      if (neighbour == no_node) continue;
      T block[9];
      for (int e = 0; e < 9; ++e) block[e] = filters[filter_index(type, e, point)];
      visit(neighbour, block);
    }
  }

  void gather(i64 item, i64 node) const {
    const i64 n_nodes = grid.count(), first = item * node_channels * n_nodes;
    T sums[node_channels] = {};
    for_each_point(item, node, [&](int neighbour, const T (&block)[9]) {
      for (int c = 0; c < node_channels; c += 3) {
        const T* from = input + first + c * n_nodes + neighbour;
        const T values[3] = {from[0], from[n_nodes], from[2 * n_nodes]};
        add_block_product<false>(block, values, sums + c);
      }
    });
    for (int c = 0; c < node_channels; ++c) output[first + c * n_nodes + node] = sums[c];
  }

  void scatter(i64 item, i64 load_case) const {
    const i64 n_nodes = grid.count(), first = (item * node_channels + 3 * load_case) * n_nodes;
    std::fill_n(output + first, 3 * n_nodes, T(0));
    for (i64 node = 0; node < n_nodes; ++node) {
      const T* from = input + first + node;
      const T values[3] = {from[0], from[n_nodes], from[2 * n_nodes]};
      for_each_point(item, node, [&](int neighbour, const T (&block)[9]) {
        T terms[3] = {};
        add_block_product<true>(block, values, terms);
        for (int k = 0; k < 3; ++k) output[first + k * n_nodes + neighbour] += terms[k];
      });
    }
  }
};

// A row is one node of one item. `addresses` are those of the input, the three tables and the output.
template <class T> void apply_stencil(NodeGrid grid, bool adjoint, i64 n_rows, const uint64_t* addresses) noexcept {
  const auto reals = [=](int i) { return reinterpret_cast<T*>(addresses[i]); };
  const auto ints = [=](int i) { return reinterpret_cast<const int*>(addresses[i]); };
  const Stencil<T> stencil = {grid, n_rows / i64(grid.count()), reals(0), ints(1), ints(2), reals(3), reals(4)};
  adjoint ? stencil.adjoint() : stencil.forward();
}

}  // namespace ngpnet::cpu
