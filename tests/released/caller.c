/* A C program written against 0c5f594. It includes that commit's header, which lies beside it. */
#include "ngpnet.h"

#define CHECK(condition) \
  if (!(condition)) return __LINE__

typedef struct Buffers {
  const int32_t* row_limit;
  const float *x, *params, *dy;
  float *y, *dx, *dparams, *dx2, *dparams2, *ddy;
  void *saved, *workspace;
} Buffers;

/* Makes the calls of `passes` in program.py. Returns 0, or the line that failed. */
int passes(const NgpnetApi* api, int64_t n, int64_t n_params, const Buffers* buffers, size_t scratch_bytes,
           void* stream) {
  /* Where a later header has more members, this caller has memory of its own, which is not zero. */
  struct {
    NgpnetArguments call;
    char other[256];
  } frame;
  NgpnetArguments* call = &frame.call;
  memset(&frame, 0xff, sizeof(frame));
  *call = ngpnet_arguments();

  CHECK(api->version >= NGPNET_API_VERSION && api->size >= sizeof(NgpnetApi));
  CHECK(api->n_input_dims == 3 && api->n_output_dims == 2 && api->n_params == n_params && api->device >= -1);
  CHECK(api->output_dtype == NGPNET_FLOAT32 && api->param_dtype == NGPNET_FLOAT32);
  api->retain(api->field);

  call->n = n, call->row_limit = buffers->row_limit, call->stream = stream, call->seed = 1;
  call->y = buffers->y;
  CHECK(api->forward(api->field, call) == NGPNET_INVALID_ARGUMENT && *api->last_error());

  call->saved = buffers->saved, call->workspace = buffers->workspace;
  CHECK(api->saved_bytes(api->field, n, &call->saved_bytes) == NGPNET_OK);
  CHECK(api->workspace_bytes(api->field, n, &call->workspace_bytes) == NGPNET_OK);
  CHECK(call->saved_bytes <= scratch_bytes && call->workspace_bytes <= scratch_bytes);
  call->x = buffers->x, call->params = buffers->params, call->dy = buffers->dy;
  CHECK(api->forward(api->field, call) == NGPNET_OK);

  call->dx = buffers->dx;
  CHECK(api->backward(api->field, call) == NGPNET_NOT_PREPARED);
  call->dparams = buffers->dparams;
  CHECK(api->backward(api->field, call) == NGPNET_OK);
  call->accumulate = 1;
  CHECK(api->backward(api->field, call) == NGPNET_OK);

  call->saved = NULL, call->accumulate = 0, call->limit_levels = 1, call->active_levels = 2;
  call->ddx = buffers->x, call->ddparams = buffers->params;
  call->dx = buffers->dx2, call->dparams = buffers->dparams2, call->ddy = buffers->ddy;
  CHECK(api->double_backward(api->field, call) == NGPNET_OK);

  api->release(api->field);
  return 0;
}
