/* Plain C99 against the installed SDK. `consumer_c store` saves an entry; `consumer_c BUNDLE` operates on it.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensoracle/c/bundle.h>
#include <tensoracle/c/cache.h>
#include <tensoracle/c/compare.h>
#include <tensoracle/c/store.h>

static tensoracle_error* error;

static void check(tensoracle_status status) {
  if (status == TENSORACLE_OK) return;
  fprintf(stderr, "%d: %s\n", (int)status, tensoracle_error_message(error));
  tensoracle_error_destroy(error);
  exit(1);
}

/* The store does not look into a plan, so any bytes will do. */
static int build(void* plan, tensoracle_request* request, const tensoracle_weights* weights,
                 int32_t define_only) {
  const char* network =
      "{\"tensors\": [{\"name\": \"y\", \"input\": false, \"dtype\": \"float32\", \"shape\": [4]}]}";
  (void)weights;
  return tensoracle_request_set_network(request, network, NULL) ||
         (!define_only && tensoracle_request_set_plan(request, plan, strlen(plan), NULL));
}

static void store(void) {
  char plan[] = "a plan";
  tensoracle_request_callbacks callbacks = {.struct_size = sizeof callbacks, .user = plan, .build = build};
  tensoracle_request* request;
  tensoracle_entry* entry;
  tensoracle_document* facts;
  size_t size;
  check(
      tensoracle_request_create("{\"name\": \"from-c\", \"graph_version\": \"1\","
                                " \"backend\": {\"name\": \"tensorrt_rtx\", \"version\": \"1.6.1.120\"}}",
                                &request, &error));
  check(tensoracle_request_resolve(request, &callbacks, &entry, &error));
  check(tensoracle_entry_describe(entry, &facts, &error));
  const char* stored = tensoracle_entry_plan(entry, &size);
  printf("built %d: %.*s\n", (int)tensoracle_document_integer(facts, "/built", -1), (int)size, stored);
  tensoracle_document_destroy(facts);
  tensoracle_entry_destroy(entry);
  tensoracle_request_destroy(request);
}

static void list_and_prune(void) {
  tensoracle_document *listing, *plan, *report;
  check(tensoracle_cache_list(NULL, &listing, &error));
  check(tensoracle_cache_plan_prune("{\"max_size\": 0}", &plan, &error));
  check(tensoracle_cache_prune(tensoracle_document_json(plan), &report, &error));
  printf("listed %s\nremoved %s\n", tensoracle_document_string(listing, "/entries/0/name"),
         tensoracle_document_string(report, "/removed/0/name"));
  tensoracle_document_destroy(report);
  tensoracle_document_destroy(plan);
  tensoracle_document_destroy(listing);
}

static void compare(void) {
  const float found[] = {1, 2, 3.5f}, expected[] = {1, 2, 3};
  const int64_t shape[] = {3};
  tensoracle_compare_operand candidate = {
      .struct_size = sizeof candidate, .data = found, .dtype = TENSORACLE_FLOAT32};
  tensoracle_compare_operand reference = candidate;
  tensoracle_comparison result = {.struct_size = sizeof result};
  reference.data = expected;
  check(tensoracle_compare(&candidate, &reference, shape, 1, NULL, &result, &error));
  printf("error %g at %d\n", result.max_absolute_error, (int)result.worst.index);
}

int main(int count, char** arguments) {
  tensoracle_bundle* bundle;
  if (count != 2) return 2;
  if (strcmp(arguments[1], "store") == 0) {
    store();
    return 0;
  }
  check(tensoracle_bundle_open(arguments[1], &bundle, &error));
  list_and_prune();
  compare();
  printf("bundle %s\n", tensoracle_bundle_digest(bundle));
  tensoracle_bundle_destroy(bundle);
  return 0;
}
