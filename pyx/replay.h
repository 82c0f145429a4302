// A schedule's launches as one CUDA graph, for a GPU that waits for the host.
//
// A graph costs the host about as much as one launch, and a fifth of that for each node that has changed. But it
// costs the GPU a few microseconds, so a stream that is busy anyway gets plain launches.
//
// The graph is built node by node. A capture would fail any other thread's wait for the device.
#pragma once

#include <atomic>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "driver_table.h"

namespace ngpnet {

// A call that `begin` accepts gives each launch to `add`, and then `finish`es. All need the device's context.
class Replay {
 public:
  bool begin(const DriverTable& driver, Handle stream) noexcept {
    if (is_taken.exchange(true, std::memory_order_acquire)) return false;
    if (!suits(driver, stream)) return release(false);
    n_added = 0, has_failed = false;
    if (!graph) has_failed = driver.graph_create(&graph, 0) != STATUS_SUCCESS;
    return true;
  }

  // `bytes` of `words` hold all that the kernel reads.
  void add(const DriverTable& driver, const LaunchConfig& config, Handle function, void* words, size_t bytes) noexcept {
    if (has_failed) return;
    const KernelNode wanted{function, {config.blocks[0], config.blocks[1], 1}, {config.threads[0], 1, 1},
                            config.shared_bytes, &words, nullptr, nullptr, nullptr};
    const bool starts_early = config.n_attributes != 0;
    const std::string_view arguments(static_cast<const char*>(words), bytes);
    has_failed = executable ? !update(driver, wanted, starts_early, arguments)
                            : !append(driver, wanted, starts_early, arguments);
    ++n_added;
  }

  // Whether the work was enqueued. If not, none of it was, and plain launches will report any lasting error.
  bool finish(const DriverTable& driver) noexcept {
    const bool is_whole = !has_failed && n_added > 0 && n_added == nodes.size();
    const bool is_ready = is_whole && (executable || !driver.graph_instantiate(&executable, graph, 0));
    if (is_ready && !driver.graph_launch(executable, stream)) return release(true);
    clear(driver);
    return release(false);
  }

  // The driver lets the launches that are under way end.
  void clear(const DriverTable& driver) noexcept {
    if (executable) driver.graph_executable_destroy(executable);
    if (graph) driver.graph_destroy(graph);
    graph = executable = nullptr;
    nodes.clear();
    n_calls = 0, is_stream_idle = false;
  }

  bool has_graph() const noexcept { return graph; }

 private:
  static constexpr unsigned calls_between_queries = 16;  // so a call that is rare never pays for a graph
  static constexpr size_t most_nodes = 256;

  struct Node {
    Handle handle, function;
    bool starts_early;
    unsigned blocks, fields;
    std::string arguments;
  };

  bool release(bool result) noexcept {
    is_taken.store(false, std::memory_order_release);
    return result;
  }

  // Launches of one graph wait for each other, so it serves one stream only. A per-thread handle names many.
  bool suits(const DriverTable& driver, Handle called_on) noexcept {
    if (called_on != stream) clear(driver), stream = called_on;
    const bool is_due = ++n_calls % calls_between_queries == 0;
    if (!(is_due || is_stream_idle) || stream == Handle(STREAM_PER_THREAD)) return false;
    int is_capturing = 0;
    if (driver.stream_is_capturing(stream, &is_capturing) || is_capturing) return false;
    if (is_due) is_stream_idle = driver.stream_query(stream) == STATUS_SUCCESS;
    return is_stream_idle;
  }

  bool append(const DriverTable& driver, const KernelNode& wanted, bool starts_early,
              std::string_view arguments) noexcept try {
    Handle handle = nullptr;
    if (nodes.size() == most_nodes || driver.graph_add_kernel(&handle, graph, nullptr, 0, &wanted)) return false;
    const GraphEdge edge = starts_early ? GraphEdge{PORT_PROGRAMMATIC, 0, EDGE_PROGRAMMATIC, {}} : GraphEdge{};
    if (!nodes.empty() && driver.graph_add_edges(graph, &nodes.back().handle, &handle, &edge, 1)) return false;
    nodes.push_back({handle, wanted.function, starts_early, wanted.blocks[0], wanted.blocks[1], std::string(arguments)});
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }

  // Another number of chunks, or a skipped launch, needs another graph.
  bool update(const DriverTable& driver, const KernelNode& wanted, bool starts_early,
              std::string_view arguments) noexcept {
    if (n_added == nodes.size()) return false;
    Node& node = nodes[n_added];
    if (node.function != wanted.function || node.starts_early != starts_early) return false;
    if (node.arguments.size() != arguments.size()) return false;
    if (node.blocks == wanted.blocks[0] && node.fields == wanted.blocks[1] && node.arguments == arguments) return true;
    node.blocks = wanted.blocks[0], node.fields = wanted.blocks[1];
    arguments.copy(node.arguments.data(), arguments.size());
    return !driver.graph_set_kernel(executable, node.handle, &wanted);
  }

  std::atomic<bool> is_taken{false};  // a second thread launches plainly, and does not wait
  Handle stream = nullptr, graph = nullptr, executable = nullptr;
  std::vector<Node> nodes;
  unsigned n_calls = 0;
  size_t n_added = 0;
  bool is_stream_idle = false, has_failed = false;
};

}  // namespace ngpnet
