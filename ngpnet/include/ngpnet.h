/* ngpnet's C interface: a table of function pointers, so there is nothing to link and no CUDA header to find.
 *
 *   const NgpnetApi* api = (const NgpnetApi*)address;  // `field.c_api` in Python, after `field.prepare()`
 *   NgpnetArguments call = ngpnet_arguments();
 *   call.n = n, call.x = x, call.params = params, call.y = y, call.stream = stream;
 *   if (api->forward(api->field, &call) != NGPNET_OK) puts(api->last_error());
 *
 * Any thread may call any function at any time. None enters Python, takes the GIL, compiles or unwinds. On a GPU a
 * pass only enqueues work, and can be captured in a graph; on the CPU it returns when it is done.
 *
 * Later versions only append to the structs, and a zero in a new argument keeps the old behaviour. */
#ifndef NGPNET_H
#define NGPNET_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NGPNET_API_VERSION 2

enum {
  NGPNET_OK = 0,
  NGPNET_INVALID_ARGUMENT = 1,
  NGPNET_NOT_PREPARED = 2,
  NGPNET_OUT_OF_MEMORY = 3,
  NGPNET_CUDA_ERROR = 4
};

enum { NGPNET_FLOAT16 = 0, NGPNET_BFLOAT16 = 1, NGPNET_FLOAT32 = 2 };

typedef struct NgpnetField NgpnetField;

/* Buffers are on the field's device, dense, row-major, and aligned to their elements. Results are overwritten, and one
 * that is null is not computed. A pass ignores the buffers that it has no use for, so one struct serves them all. */
typedef struct NgpnetArguments {
  size_t size; /* sizeof(NgpnetArguments) */
  int64_t n;   /* the rows that the buffers have room for */
  /* Optional, on the device, and read in stream order: for each field, how many of its n rows take part. */
  const int32_t* row_limit;
  void* stream; /* a CUstream or cudaStream_t; null is CUDA's default stream */

  const float* x;        /* [n, n_input_dims] of input_dtype; cast the pointer if that has 16 bits */
  const void* params;    /* [n_params] of param_dtype */
  const void* dy;        /* [n, n_output_dims] of output_dtype */
  const float* ddx;      /* like x */
  const float* ddparams; /* [n_params] */

  void* y;        /* like dy */
  float* dx;      /* like x */
  float* dparams; /* [n_params] */
  void* ddy;      /* like dy */

  /* Optional, at any alignment, each with the size that it has. */
  void* saved; /* forward fills it, and later passes on the same rows start from it */
  size_t saved_bytes;
  void* workspace; /* without it, scratch comes from a stream-ordered pool */
  size_t workspace_bytes;

  uint64_t seed;        /* for stochastic interpolation */
  int32_t accumulate;   /* not 0: add to dparams */
  int32_t limit_levels; /* not 0: only each grid's `active_levels` coarsest levels count */
  int64_t active_levels;

  /* From version 2 on. */
  int64_t n_fields;   /* each buffer holds so many fields' parts, one after another; 0 is 1 */
  const float *u, *v; /* like x */
} NgpnetArguments;

/* Each field has its own table, which is valid while the Python object lives or a `retain` is outstanding.
 * Functions that return an int return NGPNET_OK, or another code after setting `last_error`. */
typedef struct NgpnetApi {
  uint32_t version; /* check that it is at least NGPNET_API_VERSION */
  uint32_t size;    /* of this struct */
  NgpnetField* field;

  int64_t n_input_dims, n_output_dims, n_params;
  int32_t output_dtype, param_dtype;
  int32_t device; /* the GPU's ordinal, or -1 for the CPU */

  /* Reads x and params; writes y. */
  int (*forward)(NgpnetField* field, const NgpnetArguments* arguments);
  /* Also reads dy; writes the gradients of <dy, y> to dx and dparams. */
  int (*backward)(NgpnetField* field, const NgpnetArguments* arguments);
  /* Also reads ddx and ddparams. With S = <ddx, backward's dx> + <ddparams, backward's dparams>, it writes dS/dx,
   * dS/dparams and dS/d(dy) to dx, dparams and ddy. ddy alone needs no dy. */
  int (*double_backward)(NgpnetField* field, const NgpnetArguments* arguments);

  /* Sizes that serve up to n rows; for the workspace, in every pass that has been prepared so far. */
  int (*saved_bytes)(NgpnetField* field, int64_t n, size_t* bytes);
  int (*workspace_bytes)(NgpnetField* field, int64_t n, size_t* bytes);

  /* The text of this thread's latest failure, or "". It stays valid until the thread's next failure. */
  const char* (*last_error)(void);

  void (*retain)(NgpnetField* field);
  void (*release)(NgpnetField* field);

  /* From version 2 on. */
  int32_t input_dtype;
  /* Reads x, params, dy, u and v. With H an output's Hessian by the input, it writes u^T H v to ddy, and the gradients
   * of <dy, ddy> to dx and dparams. ddy alone needs no dy. It takes `field.prepare("triple_backward")`. */
  int (*triple_backward)(NgpnetField* field, const NgpnetArguments* arguments);
  /* The two sizes, for up to n_fields fields. */
  int (*saved_bytes_of_fields)(NgpnetField* field, int64_t n, int64_t n_fields, size_t* bytes);
  int (*workspace_bytes_of_fields)(NgpnetField* field, int64_t n, int64_t n_fields, size_t* bytes);
} NgpnetApi;

typedef struct NgpnetOptimizer NgpnetOptimizer;

/* `optimizer.c_api` in Python, from version 2 on. It lasts, and reports errors, as a field's table does. The steps of
 * one optimizer share its state, so the caller must order them. */
typedef struct NgpnetOptimizerApi {
  uint32_t version;
  uint32_t size; /* of this struct */
  NgpnetOptimizer* optimizer;

  int64_t n_params;
  int32_t device;
  const float* inference_params; /* like params, on the device, from the first update on; null without an average */

  /* Moves each field's params by its dparams, unless those hold a NaN or an infinity. Both are [n_fields, n_params]. */
  int (*step)(NgpnetOptimizer* optimizer, float* params, const float* dparams, void* stream);
  /* For the steps, and replays of captured ones, that follow on the stream. It cannot be captured itself. */
  int (*set_learning_rate)(NgpnetOptimizer* optimizer, float rate, void* stream);

  const char* (*last_error)(void);
  void (*retain)(NgpnetOptimizer* optimizer);
  void (*release)(NgpnetOptimizer* optimizer);

  int64_t n_fields;
} NgpnetOptimizerApi;

/* No rows and no buffers. */
static inline NgpnetArguments ngpnet_arguments(void) {
  NgpnetArguments arguments;
  memset(&arguments, 0, sizeof(arguments));
  arguments.size = sizeof(arguments);
  return arguments;
}

#ifdef __cplusplus
}
#endif

#endif
