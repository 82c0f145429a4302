/* Every driver function that ngpnet calls, with its CUDA 12.3 signature, so that building needs no toolkit.
 * Each device holds one table. The comments name the functions that ngpnet/jit/gpu.py puts there, in this order;
 * the test suite's emulator puts host functions there instead. */
#ifndef NGPNET_DRIVER_TABLE_H
#define NGPNET_DRIVER_TABLE_H

#include <stddef.h>
#include <stdint.h>

typedef int Status;       /* CUresult */
typedef void* Handle;     /* a context, module, function, pool, stream, event, graph or node */
typedef uint64_t Address; /* CUdeviceptr */

enum {
  STATUS_SUCCESS = 0,
  STATUS_INVALID_VALUE = 1,
  STATUS_OUT_OF_MEMORY = 2,
  STATUS_NOT_INITIALIZED = 3,
  STATUS_NOT_READY = 600,
  STATUS_NOT_SUPPORTED = 801,

  FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8,
  LAUNCH_PROGRAMMATIC_SERIALIZATION = 6,
  POOL_RELEASE_THRESHOLD = 4,
  POINTER_DEVICE_ORDINAL = 9,
  EVENT_DISABLE_TIMING = 2,
  STREAM_NON_BLOCKING = 1,
  STREAM_PER_THREAD = 2,
  CAPTURE_MODE_RELAXED = 2,
  PORT_PROGRAMMATIC = 1,
  EDGE_PROGRAMMATIC = 1
};

typedef struct LaunchAttribute {
  int id;
  union {
    int flag;
    uint64_t padding[8];
  } value;
} LaunchAttribute;

typedef struct LaunchConfig {
  unsigned blocks[3];
  unsigned threads[3];
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned n_attributes;
} LaunchConfig;

typedef struct KernelNode {
  Handle function;
  unsigned blocks[3];
  unsigned threads[3];
  unsigned shared_bytes;
  void** arguments;
  void** extra;
  Handle kernel, context; /* null, since there is a function */
} KernelNode;

typedef struct GraphEdge {
  unsigned char from_port, to_port, type, reserved[5];
} GraphEdge;

typedef struct PoolProperties {
  int allocation_type; /* 1: pinned */
  int handle_types;
  int location_type; /* 1: a device */
  int ordinal;
  uint64_t reserved[9];
} PoolProperties;

typedef struct DriverTable {
  Status (*error_name)(Status error, const char** text);   /* cuGetErrorName */
  Status (*error_string)(Status error, const char** text); /* cuGetErrorString */

  Status (*context_retain)(Handle* context, int ordinal); /* cuDevicePrimaryCtxRetain */
  Status (*context_current)(Handle* context);             /* cuCtxGetCurrent */
  Status (*context_push)(Handle context);                 /* cuCtxPushCurrent */
  Status (*context_pop)(Handle* context);                 /* cuCtxPopCurrent */
  Status (*context_synchronize)(void);                    /* cuCtxSynchronize */

  Status (*module_load)(Handle* module, const void* image);                     /* cuModuleLoadData */
  Status (*module_function)(Handle* function, Handle module, const char* name); /* cuModuleGetFunction */
  Status (*function_set_attribute)(Handle function, int attribute, int value);  /* cuFuncSetAttribute */
  /* `arguments[0]` points to the kernel's one argument, its words. */
  Status (*launch)(const LaunchConfig* config, Handle function, void** arguments, void** extra); /* cuLaunchKernelEx */

  Status (*allocate)(Address* address, size_t bytes);                           /* cuMemAlloc */
  Status (*free)(Address address);                                              /* cuMemFree */
  Status (*copy)(Address to, Address from, size_t bytes, Handle stream);        /* cuMemcpyAsync */
  Status (*fill)(Address to, unsigned char value, size_t bytes, Handle stream); /* cuMemsetD8Async */
  Status (*pointer_attribute)(void* value, int attribute, Address address);     /* cuPointerGetAttribute */

  Status (*pool_create)(Handle* pool, const PoolProperties* properties);               /* cuMemPoolCreate */
  Status (*pool_set_attribute)(Handle pool, int attribute, void* value);               /* cuMemPoolSetAttribute */
  Status (*pool_allocate)(Address* address, size_t bytes, Handle pool, Handle stream); /* cuMemAllocFromPoolAsync */
  Status (*pool_free)(Address address, Handle stream);                                 /* cuMemFreeAsync */
  Status (*pool_trim)(Handle pool, size_t bytes_to_keep);                              /* cuMemPoolTrimTo */

  Status (*stream_create)(Handle* stream, unsigned flags);            /* cuStreamCreate */
  Status (*stream_destroy)(Handle stream);                            /* cuStreamDestroy */
  Status (*stream_synchronize)(Handle stream);                        /* cuStreamSynchronize */
  Status (*stream_query)(Handle stream);                              /* cuStreamQuery */
  Status (*stream_wait)(Handle stream, Handle event, unsigned flags); /* cuStreamWaitEvent */
  Status (*stream_is_capturing)(Handle stream, int* capturing);       /* cuStreamIsCapturing */
  Status (*exchange_capture_mode)(int* mode);                         /* cuThreadExchangeStreamCaptureMode */

  Status (*event_create)(Handle* event, unsigned flags); /* cuEventCreate */
  Status (*event_destroy)(Handle event);                 /* cuEventDestroy */
  Status (*event_record)(Handle event, Handle stream);   /* cuEventRecord */
  Status (*event_query)(Handle event);                   /* cuEventQuery */

  /* These are null if the driver is older than 12.3, since its graphs cannot start a kernel early. */
  Status (*graph_create)(Handle* graph, unsigned flags); /* cuGraphCreate */
  Status (*graph_destroy)(Handle graph);                 /* cuGraphDestroy */
  Status (*graph_add_kernel)(Handle* node, Handle graph, const Handle* after, size_t count,
                             const KernelNode* kernel); /* cuGraphAddKernelNode */
  Status (*graph_add_edges)(Handle graph, const Handle* from, const Handle* to, const GraphEdge* edges,
                            size_t count);                                       /* cuGraphAddDependencies */
  Status (*graph_instantiate)(Handle* executable, Handle graph, uint64_t flags); /* cuGraphInstantiateWithFlags */
  Status (*graph_executable_destroy)(Handle executable);                         /* cuGraphExecDestroy */
  Status (*graph_set_kernel)(Handle executable, Handle node, const KernelNode*); /* cuGraphExecKernelNodeSetParams */
  Status (*graph_launch)(Handle executable, Handle stream);                      /* cuGraphLaunch */
} DriverTable;

#endif
