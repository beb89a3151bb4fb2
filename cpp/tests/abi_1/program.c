/* A program as it was compiled against the C ABI of release 0.2, whose headers lie frozen beside it. It
 * passes each struct that can grow, alone and in arrays, and gets them back. It runs on the test driver. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensoracle/c/compare.h>
#include <tensoracle/c/engine.h>
#include <tensoracle/c/plugin.h>

#include "../driver/test_driver.h"

#define CHECK(condition) check(condition, #condition, __LINE__)
#define CALL(function, ...) CHECK(function(__VA_ARGS__, &error) == TENSORACLE_OK)
#define TENSORS                                                                   \
  "\"tensors\": ["                                                                \
  "{\"name\": \"x\", \"input\": true, \"dtype\": \"float32\", \"shape\": [-1]},"  \
  "{\"name\": \"y\", \"input\": false, \"dtype\": \"float32\", \"shape\": [-1]}," \
  "{\"name\": \"z\", \"input\": false, \"dtype\": \"float32\", \"shape\": [-1]}]"
#define PROFILES "\"profiles\": [{\"x\": {\"min\": [1], \"opt\": [2], \"max\": [8]}}]"

static tensoracle_error* error;
static float x[] = {1, 2, 3}, y[] = {3, 5, 7}, z[] = {-1, -2, -3};

static void check(int passed, const char* text, int line) {
  if (passed) return;
  fprintf(stderr, "line %d: %s: %s\n", line, text, error ? tensoracle_error_message(error) : "false");
  exit(1);
}

static tensoracle_binding bind(const char* name, float* data) {
  const tensoracle_binding binding = {sizeof binding, name, data, {3}, 1, TENSORACLE_FLOAT32, 1};
  return binding;
}

static int build(void* user, tensoracle_request* request, const tensoracle_weights* weights,
                 int32_t define_only) {
  tensoracle_weight weight = {.struct_size = sizeof weight};
  (void)user;
  CALL(tensoracle_weights_get, weights, "w", &weight);
  CHECK(weight.struct_size == sizeof weight && weight.size == 4 && !define_only);
  return tensoracle_request_set_network(request, "{" TENSORS "}", NULL) ||
         tensoracle_request_set_plan(request, "plan", 4, NULL);
}

static int load(void* user, tensoracle_deliver deliver, void* sink) {
  static const char description[] = "{" TENSORS ", " PROFILES ", \"activation_bytes\": 64}";
  (void)user;
  deliver(sink, description, sizeof description - 1);
  return 0;
}

static void release(void* user) { ++*(int*)user; }

static int create(void* user, tensoracle_strategy strategy, void** context) {
  (void)user;
  (void)strategy;
  *context = calloc(1, sizeof(int64_t));
  return 0;
}

static int attach(void* user, void* context, int32_t profile, void* activations, void* stream) {
  CHECK(user && context && profile == 0 && activations && stream);
  return 0;
}

static void destroy(void* user, void* context) {
  (void)user;
  free(context);
}

static int set_shapes(void* user, void* context, tensoracle_binding* const* tensors) {
  (void)user;
  CHECK(strcmp(tensors[2]->name, "z") == 0 && tensors[1]->struct_size >= sizeof **tensors);
  tensors[1]->shape[0] = tensors[2]->shape[0] = *(int64_t*)context = tensors[0]->shape[0];
  return 0;
}

static int enqueue(void* user, void* context, void* const* addresses, void* stream, int32_t capturing) {
  const uint64_t count = (uint64_t)*(int64_t*)context;
  (void)user;
  (void)capturing;
  return test_driver_affine(stream, addresses[0], addresses[1], count, 2, 1) ||
         test_driver_affine(stream, addresses[0], addresses[2], count, -1, 0);
}

static tensoracle_entry* store(void) {
  static const char header[] = "{\"w\":{\"dtype\":\"F32\",\"shape\":[1],\"data_offsets\":[0,4]}}  ";
  const uint64_t header_size = sizeof header - 1;
  const tensoracle_binding sample[] = {bind("x", x), bind("y", y), bind("z", z)};
  const tensoracle_request_callbacks callbacks = {.struct_size = sizeof callbacks, .build = build};
  tensoracle_request* request;
  tensoracle_entry* entry;
  FILE* file = fopen("w.safetensors", "wb");
  CHECK(file && fwrite(&header_size, 8, 1, file) && fputs(header, file) >= 0 && fwrite(x, 4, 1, file) &&
        !fclose(file));
  CALL(tensoracle_request_create,
       "{\"name\": \"old\", \"graph_version\": \"1\", \"cache_dir\": \"cache\", \"force_rebuild\": "
       "true, " PROFILES
       ", \"weights\": [\"w.safetensors\"], \"backend\": {\"name\": \"tensorrt_rtx\", \"version\": "
       "\"1.6.1.120\"}}",
       &request);
  CALL(tensoracle_request_add_sample, request, sample, 3, 0, 0);
  CALL(tensoracle_request_resolve, request, &callbacks, &entry);
  tensoracle_request_destroy(request);
  return entry;
}

static void run(tensoracle_entry* entry) {
  int released = 0, call;
  int32_t profile = -1;
  float found_y[3], found_z[3];
  tensoracle_binding bindings[] = {bind("x", x), bind("y", found_y), bind("z", found_z)},
                     described = bind("", NULL);
  const tensoracle_backend backend = {sizeof backend, &released,  load,    release, create, attach,
                                      destroy,        set_shapes, enqueue, NULL,    NULL,   NULL};
  const tensoracle_execution_options options = {.struct_size = sizeof options};
  tensoracle_signature* signature;
  tensoracle_engine* engine;
  tensoracle_execution* execution;
  tensoracle_document* statistics;
  CALL(tensoracle_signature_create, "{" TENSORS ", " PROFILES "}", &signature);
  CALL(tensoracle_signature_get, signature, 2, &described);
  CHECK(described.struct_size == sizeof described && strcmp(described.name, "z") == 0);
  CALL(tensoracle_signature_select, signature, bindings, 1, &profile);
  CALL(tensoracle_signature_check_addresses, signature, bindings, 3);
  CALL(tensoracle_engine_create, entry, 0, NULL, &backend, &engine);
  CALL(tensoracle_engine_check_samples, engine);
  CALL(tensoracle_execution_create, engine, &options, &execution);
  for (call = 0; call < 6; ++call) {
    memset(bindings + 1, 0, 2 * sizeof *bindings);
    CALL(tensoracle_execution_prepare, execution, bindings, 3, tensoracle_execution_stream(execution));
    CHECK(bindings[2].shape[0] == 3 && bindings[2].struct_size == sizeof *bindings);
    bindings[1].data = memset(found_y, 0, sizeof found_y);
    bindings[2].data = memset(found_z, 0, sizeof found_z);
    bindings[1].on_host = bindings[2].on_host = 1;
    CALL(tensoracle_execution_launch, execution, bindings, 3, tensoracle_execution_stream(execution));
    CHECK(memcmp(found_y, y, sizeof y) == 0 && memcmp(found_z, z, sizeof z) == 0);
  }
  CALL(tensoracle_execution_statistics, execution, &statistics);
  CHECK(tensoracle_document_integer(statistics, "/replays", 0) > 0 && profile == 0);
  tensoracle_document_destroy(statistics);
  tensoracle_execution_destroy(execution);
  tensoracle_engine_destroy(engine);
  tensoracle_signature_destroy(signature);
  CHECK(released == 1 && test_driver_live() == 0);
}

static void compare(void) {
  const int64_t shape[] = {3};
  const tensoracle_compare_operand one = {.struct_size = sizeof one, .data = x, .dtype = TENSORACLE_FLOAT32};
  const tensoracle_compare_operand other = {
      .struct_size = sizeof other, .data = y, .dtype = TENSORACLE_FLOAT32};
  const tensoracle_compare_options options = {.struct_size = sizeof options, .atol = 2, .has_tolerance = 1};
  tensoracle_comparison result = {.struct_size = sizeof result};
  CALL(tensoracle_compare, &one, &other, shape, 1, &options, &result);
  CHECK(result.struct_size == sizeof result && result.mismatch_count == 2 && result.max_absolute_error == 4);
  result.struct_size = sizeof result - 8;
  CHECK(tensoracle_compare(&one, &other, shape, 1, &options, &result, NULL) == TENSORACLE_INVALID_ARGUMENT);
}

static const char* list_nothing(void* user) { return user; }
static const char* load_nothing(void* user, const char* path) { return user ? path : NULL; }

int main(void) {
  char nothing[] = "";
  const tensoracle_plugin_registry registry = {sizeof registry, nothing,     "tensorrt", 1,
                                               list_nothing,    load_nothing};
  tensoracle_entry* entry = store();
  run(entry);
  tensoracle_entry_destroy(entry);
  compare();
  CALL(tensoracle_plugins_register, NULL, 0, &registry, NULL);
  puts("1 passed, 0 failed");
  return 0;
}
