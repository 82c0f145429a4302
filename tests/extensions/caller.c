/* A user of ngpnet.h in plain C. Python sets the arguments by name, so only the header knows their layout. */
#include <ngpnet.h>
#include <pthread.h>
#include <stdlib.h>

/* With zeros after it, where a later version's members would be. */
NgpnetArguments* new_arguments(void) {
  NgpnetArguments* arguments = calloc(2, sizeof(NgpnetArguments));
  *arguments = ngpnet_arguments();
  return arguments;
}

void free_arguments(NgpnetArguments* arguments) { free(arguments); }
size_t arguments_size(void) { return sizeof(NgpnetArguments); }

#define SET(member, type)           \
  if (!strcmp(name, #member)) {     \
    arguments->member = (type)value; \
    return 1;                       \
  }

int set(NgpnetArguments* arguments, const char* name, intptr_t value) {
  SET(size, size_t) SET(n, int64_t) SET(row_limit, void*) SET(stream, void*)
  SET(x, void*) SET(params, void*) SET(dy, void*) SET(ddx, void*) SET(ddparams, void*)
  SET(y, void*) SET(dx, void*) SET(dparams, void*) SET(ddy, void*) SET(u, void*) SET(v, void*)
  SET(saved, void*) SET(saved_bytes, size_t) SET(workspace, void*) SET(workspace_bytes, size_t)
  SET(seed, uint64_t) SET(accumulate, int32_t) SET(limit_levels, int32_t) SET(active_levels, int64_t)
  SET(n_fields, int64_t)
  return 0;
}

int forward(const NgpnetApi* api, NgpnetArguments* call) { return api->forward(api->field, call); }
int backward(const NgpnetApi* api, NgpnetArguments* call) { return api->backward(api->field, call); }
int double_backward(const NgpnetApi* api, NgpnetArguments* call) { return api->double_backward(api->field, call); }
int triple_backward(const NgpnetApi* api, NgpnetArguments* call) { return api->triple_backward(api->field, call); }
int saved_bytes(const NgpnetApi* api, int64_t n, size_t* bytes) { return api->saved_bytes(api->field, n, bytes); }
int workspace_bytes(const NgpnetApi* api, int64_t n, size_t* size) { return api->workspace_bytes(api->field, n, size); }
int saved_bytes_of_fields(const NgpnetApi* api, int64_t n, int64_t n_fields, size_t* size) {
  return api->saved_bytes_of_fields(api->field, n, n_fields, size);
}
int workspace_bytes_of_fields(const NgpnetApi* api, int64_t n, int64_t n_fields, size_t* size) {
  return api->workspace_bytes_of_fields(api->field, n, n_fields, size);
}
const char* last_error(const NgpnetApi* api) { return api->last_error(); }
void retain(const NgpnetApi* api) { api->retain(api->field); }
void release(const NgpnetApi* api) { api->release(api->field); }

typedef struct Work {
  const NgpnetApi* api;
  NgpnetArguments* call;
  int code;
} Work;

static void* hold_and_forward(void* argument) {
  Work* work = argument;
  retain(work->api);
  work->code = forward(work->api, work->call);
  release(work->api);
  return NULL;
}

int forward_on_another_thread(const NgpnetApi* api, NgpnetArguments* call) {
  Work work = {api, call, -1};
  pthread_t thread;
  if (!pthread_create(&thread, NULL, hold_and_forward, &work)) pthread_join(thread, NULL);
  return work.code;
}

/* Takes `n_steps` on consecutive gradients, and halves the rate before each. */
int train(const NgpnetOptimizerApi* api, float* params, const float* gradients, int n_steps, float rate, void* stream) {
  const int64_t size = api->n_fields * api->n_params;
  int step, code = NGPNET_OK;
  for (step = 0; step < n_steps && !code; ++step) {
    code = api->set_learning_rate(api->optimizer, rate /= 2, stream);
    if (!code) code = api->step(api->optimizer, params, gradients ? gradients + step * size : NULL, stream);
  }
  return code;
}

const char* optimizer_error(const NgpnetOptimizerApi* api) { return api->last_error(); }
void hold_optimizer(const NgpnetOptimizerApi* api, int holds) { (holds ? api->retain : api->release)(api->optimizer); }

void describe_optimizer(const NgpnetOptimizerApi* api, int64_t* facts) {
  *facts++ = api->version == NGPNET_API_VERSION && api->size == sizeof(NgpnetOptimizerApi);
  *facts++ = api->n_params;
  *facts++ = api->device;
  *facts++ = (intptr_t)api->inference_params;
}

void describe(const NgpnetApi* api, int64_t* facts) {
  *facts++ = api->version == NGPNET_API_VERSION && api->size == sizeof(NgpnetApi);
  *facts++ = api->n_input_dims;
  *facts++ = api->n_output_dims;
  *facts++ = api->n_params;
  *facts++ = api->output_dtype;
  *facts++ = api->param_dtype;
  *facts++ = api->device;
  *facts++ = api->input_dtype;
}
