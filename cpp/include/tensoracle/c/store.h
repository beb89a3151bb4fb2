/* Finding, building and reading engine files. */
#ifndef TENSORACLE_C_STORE_H
#define TENSORACLE_C_STORE_H

#include "tensoracle/c/base.h"
#include "tensoracle/c/execution.h"
#include "tensoracle/c/weights.h"

/* The cache folder as an absolute path: {"path", "layers": [path...]}. `cache_dir` may be NULL. Creates
 * nothing. */
TENSORACLE_API tensoracle_status tensoracle_cache_locate(const char* cache_dir,
                                                         tensoracle_document** location,
                                                         tensoracle_error** error);

/* One engine file, mapped, with every checksum verified. */
typedef struct tensoracle_entry tensoracle_entry;

/* `query` is JSON: {"path"} or {"name" and/or "key"}, with "backend", "device", "cache_dir", "cache_layers".
 * A name or a key must single out one entry that "backend" can load here; with "latest": true, the
 * last one of that name to be built is taken. "will_load": false leaves out warnings about running it.
 *
 * {"plan": path, "backend"} opens a bare TensorRT plan, which has no checksums. Its key is its digest, its
 * identity has "bare_plan": true, and its "io" is empty. "allow_host_code": true lets it run the code that a
 * version-compatible plan carries. "value_ranges" lists, for each profile, {input: {"min", "opt", "max"}} of
 * the shape tensors whose ranges the backend does not report. */
TENSORACLE_API tensoracle_status tensoracle_entry_open(const char* query, tensoracle_entry** entry,
                                                       tensoracle_error** error);
TENSORACLE_API void tensoracle_entry_destroy(tensoracle_entry* entry);

/* Writes the entry's plan, bare, to the file `path`, which appears whole or not at all. */
TENSORACLE_API tensoracle_status tensoracle_entry_save_plan(const tensoracle_entry* entry, const char* path,
                                                            tensoracle_error** error);

/* {"path" (null if it could not be saved), "key", "built", "reason", "size", "seconds": {"hashing",
 * "waiting", "building", "verifying"}, "identity", "io", "build", "plugins": [path...], "samples"} */
TENSORACLE_API tensoracle_status tensoracle_entry_describe(const tensoracle_entry* entry,
                                                           tensoracle_document** description,
                                                           tensoracle_error** error);

/* The plan. It lives as long as the entry. NULL for a program, whose description has "build": {"program":
 * {"plans": their number, "launches": [name...]}}. */
TENSORACLE_API const void* tensoracle_entry_plan(const tensoracle_entry* entry, size_t* size);

/* The bytes of the tensor `name` in one of the description's "samples". They live as long as the entry. Of a
 * tensor that has a "step" there, they are every step-th element. */
TENSORACLE_API tensoracle_status tensoracle_entry_sample_data(const tensoracle_entry* entry, size_t sample,
                                                              const char* name, const void** data,
                                                              size_t* size, tensoracle_error** error);

/* Call before TensorRT sees the plan. `backend` is JSON: {"name", "version"}. Fails with
 * TENSORACLE_INCOMPATIBLE_ENGINE, naming the difference, for the wrong backend, version, platform or GPU. */
TENSORACLE_API tensoracle_status tensoracle_entry_check_compatible(const tensoracle_entry* entry,
                                                                   const char* backend, int32_t device,
                                                                   tensoracle_error** error);

/* A wish for one engine. Not safe from several threads at once. */
typedef struct tensoracle_request tensoracle_request;

/* Validates the declaration, and finds the files that it names. It is JSON, with no unknown field. */
/* clang-format off */
/* These fields enter the key:
 *   name                  required: 1 to 255 bytes
 *   backend               required: {"name": "tensorrt", "tensorrt_rtx" or "tensorrt_lean",
 *                         "version": the loaded library's four numbers}
 *   graph_version         text. Without it, the network stands for the graph.
 *   model                 an object of what else a front end knows to shape the engine
 *   params                an object; 2 and 2.0 differ
 *   weights, plugins, graph_files   lists of paths, by their contents
 *   profiles              [{input: {"min", "opt", "max"}}...], each naming the same inputs
 *   optimization_level    0 to 5; by default 3
 *   workspace_limit       bytes
 *   tf32, refittable      by default false
 *   compute_capabilities  TensorRT-RTX only: a list such as [86, 89]
 *   version_compatible, exclude_lean_runtime   TensorRT only: booleans
 *   hardware_compatibility          TensorRT only: "ampere_plus" or "same_compute_capability"
 * These do not:
 *   io                    {tensor: {"dtype"?, "shape"?}}, with -1 for any size. It must list every output.
 *   device                by default -1. With TensorRT its kind enters the key.
 *   cache_dir, cache_layers         a path, and a list of paths
 *   no_build, check_graph, lock_timeout   two booleans, and seconds. These five default to the environment's.
 *   force_rebuild         by default false
 *   miss_reason           text that explains a miss, in place of the differences from the nearest entry
 *   will_load             true if you go on to load the plan: one that cannot be saved is then still returned
 */
/* clang-format on */
TENSORACLE_API tensoracle_status tensoracle_request_create(const char* declaration,
                                                           tensoracle_request** request,
                                                           tensoracle_error** error);
TENSORACLE_API void tensoracle_request_destroy(tensoracle_request* request);

/* Copies one sample, before the request is resolved: every input, and the outputs to check, in host memory.
 */
TENSORACLE_API tensoracle_status tensoracle_request_add_sample(tensoracle_request* request,
                                                               const tensoracle_binding* tensors,
                                                               size_t count, double atol, double rtol,
                                                               tensoracle_error** error);

/* A callback returns 0, or nonzero to fail the call with TENSORACLE_CALLBACK_FAILED and leave nothing behind.
 * Only `build` is required. All are called on the caller's thread. */
typedef struct tensoracle_request_callbacks {
  size_t struct_size;
  void* user;
  /* Defines the network and calls tensoracle_request_set_network. Then, unless `define_only` is nonzero,
   * builds it and calls tensoracle_request_set_plan. The weights stay valid until the request is destroyed.
   * It may be called to define, and then to build: the second call may build the network of the first,
   * without setting it again. With no "graph_version" the first call always comes, and comes before there is
   * a key. */
  int (*build)(void* user, tensoracle_request* request, const tensoracle_weights* weights,
               int32_t define_only);
  /* On a miss, before building: may put the entry's file into the cache folder. */
  int (*fetch)(void* user, tensoracle_request* request);
  /* Called several times a second while another process builds: a chance to cancel. */
  int (*poll)(void* user);
} tensoracle_request_callbacks;

/* The entry for the declaration: found and verified, or built and saved. One caller builds while the others
 * wait. If the declaration says "will_load", an engine that could not be saved is still returned. Call it
 * once. */
TENSORACLE_API tensoracle_status tensoracle_request_resolve(tensoracle_request* request,
                                                            const tensoracle_request_callbacks* callbacks,
                                                            tensoracle_entry** entry,
                                                            tensoracle_error** error);

/* For the callbacks: {"key", "identity", "path" (of the entry), "cache_dir", "split_products",
 * "needs_earlier_entry"}. "split_products" asks the build callback to give fp32 matrix products their full
 * precision, by splitting their operands into parts that TF32 holds exactly. The last is true if building is
 * forbidden and an earlier release would have stored the engine under another key. */
TENSORACLE_API tensoracle_status tensoracle_request_describe(const tensoracle_request* request,
                                                             tensoracle_document** description,
                                                             tensoracle_error** error);

/* clang-format off */
/* `network` is JSON:
 *   tensors        the inputs and outputs: {"name", "input", "dtype", "shape", "shape_tensor"?}. A dtype is
 *                  NumPy's name, and a size that varies is -1.
 *   format         2, which promises that nothing is left out. Without it, the graph needs a version, only
 *                  `tensors` is required, and check_graph compares the texts that both records have.
 *   all_tensors    every tensor: its "name", and a text for each thing that has been set on it. A tensor's
 *                  number is its place here.
 *   layers         each one's "name" and other fields. A field is a text, a list of tensors' numbers (null
 *                  where none is connected), or a constant: {"dtype", "count", "address"}. The text
 *                  "unreadable" says what could not be read, and makes a version necessary. "earlier" has
 *                  what a record without `format` called otherwise.
 *   network        such fields for the network as a whole
 *   profiles       optional: the ranges to build with, where only the network could resolve the declaration's
 *   fp32_products  optional: whether it has fp32 products or convolutions, which TensorRT-RTX runs in TF32
 *   splittable_products  optional: whether it has fp32 matrix products that the callback can split
 *
 * The memory of its constants must stay as it is until the plan or another network has been set, or else
 * until tensoracle_request_resolve returns. The declared inputs, io and samples are checked against it before
 * a build. */
/* clang-format on */
TENSORACLE_API tensoracle_status tensoracle_request_set_network(tensoracle_request* request,
                                                                const char* network,
                                                                tensoracle_error** error);

/* For the build callback, after the network: copies a sample whose outputs are the source model's own
 * answers. It does not enter the key, since no two machines compute those alike. `rule` is JSON: {"source":
 * what gave them, "advice": what to try if they differ, "outputs": {name: {"limit": the relative error that
 * is allowed, "scale": the output's usual magnitude}}}. Two optional fields keep the entry small. "kept" is
 * the most elements to store of each output. "drawn": {input: {"seed", "pool"}} says that the input's data is
 * only a pool of that many elements, from which the whole is drawn by tensoracle_draw_tensor. */
TENSORACLE_API tensoracle_status tensoracle_request_add_reference(tensoracle_request* request,
                                                                  const tensoracle_binding* tensors,
                                                                  size_t count, const char* rule,
                                                                  tensoracle_error** error);

/* Adds the fields of a JSON object to the entry's "notes", which are not in its key. Call it from the build
 * callback, before the plan. The field "log" is for the totals that the builder logged: the sizes that they
 * name are kept in its place, as "activation_bytes" and "weight_bytes". For a program it is a list, with the
 * log of each plan. */
TENSORACLE_API tensoracle_status tensoracle_request_add_notes(tensoracle_request* request, const char* notes,
                                                              tensoracle_error** error);

/* Saves the entry. The plan is not used after this returns. */
TENSORACLE_API tensoracle_status tensoracle_request_set_plan(tensoracle_request* request, const void* plan,
                                                             size_t size, tensoracle_error** error);

/* Saves the entry as a program, in place of a plan. `program` is JSON, as docs/formats.md describes it. The
 * three arrays have the `count` sections that it names: its plans, constants and bundles' files. Nothing is
 * used after this returns. Fails with TENSORACLE_CORRUPT_ENGINE for a program that a load would refuse. */
TENSORACLE_API tensoracle_status tensoracle_request_set_program(tensoracle_request* request,
                                                                const char* program, const char* const* names,
                                                                const void* const* contents,
                                                                const size_t* sizes, size_t count,
                                                                tensoracle_error** error);

/* For a declaration with "refittable": true, from the build callback, once the network is set.
 * {"donors": [path...], "constants": [{"layer", "field", "digest", "memory"}...]}: the entries that differ
 * only in their constants' values, the latest first, and this network's constants. An entry lists its own, in
 * the same order, under "build". Those with one number in "memory" are one weight in its plan. */
TENSORACLE_API tensoracle_status tensoracle_request_find_donors(const tensoracle_request* request,
                                                                tensoracle_document** found,
                                                                tensoracle_error** error);

/* tensoracle_request_set_plan, for the plan of `donor` with every changed constant refitted. */
TENSORACLE_API tensoracle_status tensoracle_request_set_refitted_plan(tensoracle_request* request,
                                                                      const tensoracle_entry* donor,
                                                                      const void* plan, size_t size,
                                                                      tensoracle_error** error);

/* A builder's side of a build with a timing cache. All three are required, and return as the callbacks above
 * do. `data` is a serialised timing cache that lives for the call; a `size` of 0 means an empty one. */
typedef struct tensoracle_timing_callbacks {
  size_t struct_size;
  void* user;
  /* Gives the builder a timing cache with this content, and says whether it took it. */
  int (*attach)(void* user, const void* data, size_t size, int32_t* accepted);
  /* Builds and keeps the plan, and says whether there is one. */
  int (*build)(void* user, int32_t* built);
  /* Adds this content to the attached cache, and serialises that. `*merged` stays the caller's, and must live
   * until tensoracle_request_build_with_timings returns. A `*merged_size` of 0 saves nothing. */
  int (*merge)(void* user, const void* data, size_t size, const void** merged, size_t* merged_size);
} tensoracle_timing_callbacks;

/* For the build callback, with TensorRT: builds with the timings of earlier builds for this backend version
 * and target, and adds this build's to them. Timings that are damaged, refused or cannot be saved are no
 * failure. */
TENSORACLE_API tensoracle_status
tensoracle_request_build_with_timings(const tensoracle_request* request,
                                      const tensoracle_timing_callbacks* callbacks, tensoracle_error** error);

#endif
