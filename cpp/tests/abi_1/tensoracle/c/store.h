/* Finding, building and reading engine files. docs/c-api.md describes the JSON that these functions take. */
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

/* Bytes that the library read for the caller. */
typedef struct tensoracle_blob tensoracle_blob;
TENSORACLE_API const void* tensoracle_blob_data(const tensoracle_blob* blob);
TENSORACLE_API size_t tensoracle_blob_size(const tensoracle_blob* blob);
TENSORACLE_API void tensoracle_blob_destroy(tensoracle_blob* blob);

/* One engine file, mapped, with every checksum verified. */
typedef struct tensoracle_entry tensoracle_entry;

/* `query` is JSON: {"path"} or {"name" and/or "key"}, with "backend", "device", "cache_dir", "cache_layers".
 * A name or a key must single out one entry that "backend" can load here. */
TENSORACLE_API tensoracle_status tensoracle_entry_open(const char* query, tensoracle_entry** entry,
                                                       tensoracle_error** error);
TENSORACLE_API void tensoracle_entry_destroy(tensoracle_entry* entry);

/* {"path" (null if it could not be saved), "key", "built", "reason", "size", "seconds": {"hashing",
 * "waiting", "building", "verifying"}, "identity", "io", "build", "plugins": [path...]} */
TENSORACLE_API tensoracle_status tensoracle_entry_describe(const tensoracle_entry* entry,
                                                           tensoracle_document** description,
                                                           tensoracle_error** error);

/* The plan. It lives as long as the entry. */
TENSORACLE_API const void* tensoracle_entry_plan(const tensoracle_entry* entry, size_t* size);

/* Call before TensorRT sees the plan. `backend` is JSON: {"name", "version"}. Fails with
 * TENSORACLE_INCOMPATIBLE_ENGINE, naming the difference, for the wrong backend, version, platform or GPU. */
TENSORACLE_API tensoracle_status tensoracle_entry_check_compatible(const tensoracle_entry* entry,
                                                                   const char* backend, int32_t device,
                                                                   tensoracle_error** error);

/* Call after TensorRT has loaded the plan, with the engine's description (see tensoracle_signature_create).
 * Checks it against `io`, if that is not NULL, records the time of use, and lets go of the plan's pages. */
TENSORACLE_API tensoracle_status tensoracle_entry_loaded(tensoracle_entry* entry, const char* description,
                                                         const char* io, tensoracle_error** error);

/* Call before creating a context. As tensoracle_signature_create, but from the record of the network, which
 * knows of shape tensors that TensorRT-RTX's loaded engine does not report and then crashes on. */
TENSORACLE_API tensoracle_status tensoracle_entry_check_runnable(const tensoracle_entry* entry,
                                                                 tensoracle_error** error);

/* Whether the entry has samples that have not yet passed on this kind of GPU. */
TENSORACLE_API tensoracle_status tensoracle_entry_needs_check(const tensoracle_entry* entry, int32_t device,
                                                              int32_t* needed, tensoracle_error** error);
/* Runs the samples, and records the verdict beside the entry. Fails with TENSORACLE_SAMPLE_CHECK_FAILED. */
TENSORACLE_API tensoracle_status tensoracle_entry_check_samples(const tensoracle_entry* entry,
                                                                tensoracle_runner* runner,
                                                                tensoracle_error** error);

/* TensorRT-RTX's compiled kernels for this entry, GPU kind, driver and TF32 state. `*kernels` is NULL if
 * there are none; a damaged file is dropped. A write that the folder does not allow is logged, and is no
 * failure. */
TENSORACLE_API tensoracle_status tensoracle_entry_read_kernels(const tensoracle_entry* entry, int32_t device,
                                                               tensoracle_blob** kernels,
                                                               tensoracle_error** error);
TENSORACLE_API tensoracle_status tensoracle_entry_write_kernels(const tensoracle_entry* entry, int32_t device,
                                                                const void* data, size_t size,
                                                                tensoracle_error** error);

/* Zero, with a warning, if kernels of `size` bytes are too many to save: every later process would load them
 * all. Then stop saving for this entry. Its first kernels are saved whatever their size, so do not ask. */
TENSORACLE_API int32_t tensoracle_entry_has_room_for_kernels(const tensoracle_entry* entry, size_t size);

/* A wish for one engine. Not safe from several threads at once. */
typedef struct tensoracle_request tensoracle_request;

/* Validates the declaration (JSON) and opens the files that it names. */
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
   */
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

/* For the callbacks: {"key", "identity", "path" (of the entry), "cache_dir"}. */
TENSORACLE_API tensoracle_status tensoracle_request_describe(const tensoracle_request* request,
                                                             tensoracle_document** description,
                                                             tensoracle_error** error);

/* `network` is JSON: {"tensors": as in tensoracle_signature_create, "layers": [{field: text}...],
 * "fp32_products": bool}. Checks the declared inputs, io and samples against it. */
TENSORACLE_API tensoracle_status tensoracle_request_set_network(tensoracle_request* request,
                                                                const char* network,
                                                                tensoracle_error** error);

/* Saves the entry. The plan is not used after this returns. */
TENSORACLE_API tensoracle_status tensoracle_request_set_plan(tensoracle_request* request, const void* plan,
                                                             size_t size, tensoracle_error** error);

/* TensorRT's timing cache, shared by the builds for one backend version and target. As for kernels above. */
TENSORACLE_API tensoracle_status tensoracle_request_read_timings(const tensoracle_request* request,
                                                                 tensoracle_blob** timings,
                                                                 tensoracle_error** error);
TENSORACLE_API tensoracle_status tensoracle_request_write_timings(const tensoracle_request* request,
                                                                  const void* data, size_t size,
                                                                  tensoracle_error** error);

#endif
