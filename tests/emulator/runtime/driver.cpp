// The twin of the driver table. All work is done before a call returns, so streams and events have nothing to order.
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "driver_table.h"
#include "internal.h"

// While a test sets this, every stream and event seems to have work that does not end.
extern "C" {
volatile int ngpnet_emulated_stall;

// While a test sets `stream`, that seems to be captured. Its work still runs at once. What would invalidate a real
// capture, or draw another stream into it, sets `is_ruined`.
struct Capture {
  Handle stream;
  bool is_ruined;
} ngpnet_emulated_capture;
}

namespace ngpnet::emulator {
namespace {

constexpr Status status_invalid_image = 200, status_invalid_context = 201, status_launch_failed = 719;
constexpr Status status_capture_unsupported = 900;
constexpr unsigned shared_bytes_without_asking = 48 << 10;

thread_local char error_text[8192];
thread_local int context_depth;
char the_context;

// Held while a call touches the allocations or runs a kernel.
struct Lock {
  static inline pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  Lock() { pthread_mutex_lock(&mutex); }
  ~Lock() { pthread_mutex_unlock(&mutex); }
};

__attribute__((format(printf, 2, 3))) Status refuse(Status status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(error_text, sizeof error_text, format, values);
  va_end(values);
  return status;
}

template <class T> Status answer(T* result, T value) {
  *result = value;
  return STATUS_SUCCESS;
}

template <class... Arguments> Status succeed(Arguments...) { return STATUS_SUCCESS; }

Status query(Handle) { return ngpnet_emulated_stall ? STATUS_NOT_READY : STATUS_SUCCESS; }

Status synchronize() {
  while (ngpnet_emulated_stall) usleep(1000);
  return STATUS_SUCCESS;
}

bool is_captured(Handle stream) { return stream && stream == ngpnet_emulated_capture.stream; }

Status refuse_if_captured(Handle stream) {
  if (!is_captured(stream)) return STATUS_SUCCESS;
  ngpnet_emulated_capture.is_ruined = true;
  return refuse(status_capture_unsupported, "not permitted while a stream is capturing");
}

Status synchronize_stream(Handle stream) {
  const Status status = refuse_if_captured(stream);
  return status ? status : synchronize();
}

// Distinct, and clear of the small numbers that stand for CUDA's default streams.
template <class Options> Status create_handle(Handle* handle, Options) {
  static size_t count;
  const Lock lock;
  return answer(handle, reinterpret_cast<Handle>(0x1000 + 16 * count++));
}

Status refuse_without_context() { return refuse(status_invalid_context, "no context is current on this thread"); }

// ---- Kernels

struct Function {
  char* name;
  Entry entry;
  unsigned most_threads, most_shared_bytes, argument_bytes;
};

// An image is the path of a shared library.
Status module_load(Handle* module, const void* image) {
  if (!context_depth) return refuse_without_context();
  *module = dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL);
  return *module ? STATUS_SUCCESS : refuse(status_invalid_image, "%s", dlerror());
}

Status module_function(Handle* function, Handle module, const char* name) {
  const auto entry = reinterpret_cast<Entry>(dlsym(module, "ngpnet_entry"));
  const unsigned most_threads = *static_cast<const int*>(dlsym(module, "ngpnet_most_threads"));
  const unsigned bytes = *static_cast<const int*>(dlsym(module, "ngpnet_argument_bytes"));
  return answer<Handle>(function, new Function{strdup(name), entry, most_threads, shared_bytes_without_asking, bytes});
}

Status function_set_attribute(Handle function, int attribute, int value) {
  if (attribute != FUNCTION_MAX_DYNAMIC_SHARED_BYTES) return refuse(STATUS_NOT_SUPPORTED, "attribute %d", attribute);
  return answer<unsigned>(&static_cast<Function*>(function)->most_shared_bytes, value);
}

Status launch(const LaunchConfig* config, Handle handle, void** arguments, void**) {
  if (!context_depth) return refuse_without_context();
  const Function& function = *static_cast<Function*>(handle);
  const unsigned blocks = config->blocks[0], fields = config->blocks[1], threads = config->threads[0];
  const bool is_flat =
      fields >= 1 && fields < 65536 && config->blocks[2] * config->threads[1] * config->threads[2] == 1;
  if (!is_flat || int(blocks) < 1 || threads < 1 || threads > least<unsigned>(function.most_threads, most_threads) ||
      config->shared_bytes > function.most_shared_bytes) {
    return refuse(STATUS_INVALID_VALUE, "%s cannot be launched as %u blocks of %u threads with %u shared bytes",
                  function.name, blocks, threads, config->shared_bytes);
  }
  const Lock lock;
  const char* failure = run_grid(function.entry, arguments, blocks, fields, threads, config->shared_bytes);
  return failure ? refuse(status_launch_failed, "%s: %s", function.name, failure) : STATUS_SUCCESS;
}

// ---- Graphs. Only a chain, in the order of its making, can be launched; a graph is its own executable.

struct Node {
  Handle function;
  LaunchConfig config;
  alignas(8) char argument[4096];
  Node* next;
};

struct Graph {
  Node* first;
  int n_nodes, n_edges, n_owners;
};

Status set_kernel(Handle, Handle handle, const KernelNode* kernel) {
  Node& node = *static_cast<Node*>(handle);
  node.function = kernel->function, node.config.shared_bytes = kernel->shared_bytes;
  memcpy(node.config.blocks, kernel->blocks, sizeof kernel->blocks);
  memcpy(node.config.threads, kernel->threads, sizeof kernel->threads);
  memcpy(node.argument, kernel->arguments[0], static_cast<Function*>(kernel->function)->argument_bytes);
  return STATUS_SUCCESS;
}

Status add_kernel(Handle* handle, Handle graph_handle, const Handle*, size_t, const KernelNode* kernel) {
  Graph& graph = *static_cast<Graph*>(graph_handle);
  Node** end = &graph.first;
  while (*end) end = &(*end)->next;
  *handle = *end = new Node{};
  ++graph.n_nodes;
  return set_kernel(nullptr, *end, kernel);
}

Status add_edges(Handle graph, const Handle* from, const Handle* to, const GraphEdge*, size_t count) {
  if (count != 1 || static_cast<Node*>(*from)->next != *to) return refuse(STATUS_NOT_SUPPORTED, "not a chain");
  ++static_cast<Graph*>(graph)->n_edges;
  return STATUS_SUCCESS;
}

Status instantiate(Handle* executable, Handle handle, uint64_t) {
  Graph& graph = *static_cast<Graph*>(handle);
  if (graph.n_edges + 1 < graph.n_nodes) return refuse(STATUS_NOT_SUPPORTED, "not a chain");
  ++graph.n_owners;
  return answer(executable, handle);
}

Status release_graph(Handle handle) {
  if (!context_depth) return refuse_without_context();
  Graph* graph = static_cast<Graph*>(handle);
  if (--graph->n_owners) return STATUS_SUCCESS;
  while (Node* node = graph->first) graph->first = node->next, delete node;
  delete graph;
  return STATUS_SUCCESS;
}

Status launch_graph(Handle graph, Handle stream) {
  Status status = refuse_if_captured(stream);
  for (Node* node = static_cast<Graph*>(graph)->first; node && !status; node = node->next) {
    void* argument = node->argument;
    status = launch(&node->config, node->function, &argument, nullptr);
  }
  return status;
}

// ---- Memory

void* pointer_to(Address address) { return reinterpret_cast<void*>(address); }

Status allocate_memory(Address* address, size_t bytes) {
  if (!context_depth) return refuse_without_context();
  if (!bytes) return refuse(STATUS_INVALID_VALUE, "an allocation of no bytes");
  const Lock lock;
  *address = bytes <= size_t(1) << 32 ? Address(allocate(bytes)) : 0;
  return *address ? STATUS_SUCCESS : refuse(STATUS_OUT_OF_MEMORY, "out of memory");
}

Status free_memory(Address address) {
  const Lock lock;
  if (!address || release(pointer_to(address))) return STATUS_SUCCESS;
  return refuse(STATUS_INVALID_VALUE, "cannot free %s", describe(pointer_to(address)));
}

// An address that is near no allocation is the host's.
Status check_range(Address address, size_t bytes) {
  const GuardedMemory* memory = allocation_near(pointer_to(address));
  if (!bytes || (memory ? memory->holds(pointer_to(address), bytes) : address != 0)) return STATUS_SUCCESS;
  return refuse(STATUS_INVALID_VALUE, "%zu bytes from %s are out of bounds", bytes, describe(pointer_to(address)));
}

Status copy(Address to, Address from, size_t bytes, Handle) {
  synchronize();  // as a copy to pageable memory does
  const Lock lock;
  if (const Status status = check_range(to, bytes)) return status;
  if (const Status status = check_range(from, bytes)) return status;
  memmove(pointer_to(to), pointer_to(from), bytes);
  return STATUS_SUCCESS;
}

Status fill(Address to, unsigned char value, size_t bytes, Handle) {
  const Lock lock;
  if (const Status status = check_range(to, bytes)) return status;
  memset(pointer_to(to), value, bytes);
  return STATUS_SUCCESS;
}

Status pointer_attribute(void* value, int attribute, Address address) {
  if (attribute != POINTER_DEVICE_ORDINAL) return refuse(STATUS_NOT_SUPPORTED, "attribute %d", attribute);
  const Lock lock;
  const GuardedMemory* memory = allocation_near(pointer_to(address));
  if (!memory || address - Address(memory->data()) >= memory->size())
    return refuse(STATUS_INVALID_VALUE, "not device memory");
  return answer(static_cast<int*>(value), 0);
}

const char* name_of(Status status) {
  switch (status) {
    case STATUS_INVALID_VALUE: return "CUDA_ERROR_INVALID_VALUE";
    case STATUS_OUT_OF_MEMORY: return "CUDA_ERROR_OUT_OF_MEMORY";
    case STATUS_NOT_SUPPORTED: return "CUDA_ERROR_NOT_SUPPORTED";
    case status_invalid_image: return "CUDA_ERROR_INVALID_IMAGE";
    case status_invalid_context: return "CUDA_ERROR_INVALID_CONTEXT";
    case status_launch_failed: return "CUDA_ERROR_LAUNCH_FAILED";
    case status_capture_unsupported: return "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED";
    default: return "CUDA_ERROR_UNKNOWN";
  }
}

}  // namespace

// A missing initialiser is a build error, so a function that the table gains cannot be forgotten here.
extern "C" const DriverTable ngpnet_emulated_driver = {
    .error_name = [](Status status, const char** text) { return answer(text, name_of(status)); },
    .error_string = [](Status, const char** text) { return answer<const char*>(text, error_text); },

    .context_retain = [](Handle* context, int) { return answer<Handle>(context, &the_context); },
    .context_current = [](Handle* context) { return answer<Handle>(context, context_depth ? &the_context : nullptr); },
    .context_push = [](Handle) { return answer(&context_depth, context_depth + 1); },
    .context_pop =
        [](Handle* context) {
          if (!context_depth) return refuse_without_context();
          if (context) *context = &the_context;
          return answer(&context_depth, context_depth - 1);
        },
    .context_synchronize = [] { return synchronize_stream(ngpnet_emulated_capture.stream); },

    .module_load = module_load,
    .module_function = module_function,
    .function_set_attribute = function_set_attribute,
    .launch = launch,

    .allocate = allocate_memory,
    .free = free_memory,
    .copy = copy,
    .fill = fill,
    .pointer_attribute = pointer_attribute,

    .pool_create = create_handle,
    .pool_set_attribute = succeed,
    .pool_allocate = [](Address* address, size_t bytes, Handle, Handle) { return allocate_memory(address, bytes); },
    .pool_free = [](Address address, Handle) { return free_memory(address); },
    .pool_trim = succeed,

    .stream_create = create_handle,
    .stream_destroy = succeed,
    .stream_synchronize = synchronize_stream,
    .stream_query = query,
    .stream_wait = succeed,
    .stream_is_capturing = [](Handle stream, int* capturing) { return answer<int>(capturing, is_captured(stream)); },
    .exchange_capture_mode = succeed,

    .event_create = create_handle,
    .event_destroy = succeed,
    .event_record = [](Handle, Handle stream) { return refuse_if_captured(stream); },
    .event_query = query,

    .graph_create = [](Handle* graph, unsigned) { return answer<Handle>(graph, new Graph{nullptr, 0, 0, 1}); },
    .graph_destroy = release_graph,
    .graph_add_kernel = add_kernel,
    .graph_add_edges = add_edges,
    .graph_instantiate = instantiate,
    .graph_executable_destroy = release_graph,
    .graph_set_kernel = set_kernel,
    .graph_launch = launch_graph,
};

}  // namespace ngpnet::emulator
