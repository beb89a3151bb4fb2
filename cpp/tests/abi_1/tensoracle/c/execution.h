/* The rules for an engine's tensors, and a runner that stages host memory and replays CUDA graphs over
 * contexts that the caller manages. c/engine.h manages them too, and is the one to use in new code. */
#ifndef TENSORACLE_C_EXECUTION_H
#define TENSORACLE_C_EXECUTION_H

#include "tensoracle/c/base.h"
#include "tensoracle/c/dtype.h"

#define TENSORACLE_MAX_RANK 8

/* One input or output in one call: contiguous, in row-major order. */
typedef struct tensoracle_binding {
  size_t struct_size;
  const char* name;
  void* data;
  int64_t shape[TENSORACLE_MAX_RANK];
  int32_t rank;
  tensoracle_dtype dtype;
  int32_t on_host; /* nonzero: `data` is host memory */
} tensoracle_binding;

/* An engine's inputs, outputs and profiles. Immutable. */
typedef struct tensoracle_signature tensoracle_signature;

/* `description` is JSON:
 *   {"tensors": [{"name", "input": bool, "dtype": "float16", "shape": [-1, 8],
 *                 "host"?: bool, "shape_tensor"?: bool, "linear"?: bool, "data_dependent"?: bool,
 *                 "aliases"?: the input whose memory this output shares}...],
 *    "profiles"?: [{input: {"min": [...], "opt": [...], "max": [...]}}...]}
 * The range of a shape tensor is that of its values.
 * Fails with TENSORACLE_SIGNATURE_MISMATCH, naming the tensor, for an engine that cannot be run. */
TENSORACLE_API tensoracle_status tensoracle_signature_create(const char* description,
                                                             tensoracle_signature** signature,
                                                             tensoracle_error** error);
TENSORACLE_API void tensoracle_signature_destroy(tensoracle_signature* signature);

/* Tensors are numbered with the inputs first, and otherwise in the description's order. */
TENSORACLE_API size_t tensoracle_signature_count(const tensoracle_signature* signature);
TENSORACLE_API size_t tensoracle_signature_input_count(const tensoracle_signature* signature);
/* Fills in name, dtype, rank and shape (-1 where it varies). The name lives as long as the signature. */
TENSORACLE_API tensoracle_status tensoracle_signature_get(const tensoracle_signature* signature, size_t index,
                                                          tensoracle_binding* binding,
                                                          tensoracle_error** error);
/* The error lists the engine's tensors. */
TENSORACLE_API tensoracle_status tensoracle_signature_find(const tensoracle_signature* signature,
                                                           const char* name, size_t* index,
                                                           tensoracle_error** error);
/* As above, but "X" finds the input "__X" if X is an output: ONNX's parser so renames an input that is both.
 */
TENSORACLE_API tensoracle_status tensoracle_signature_find_input(const tensoracle_signature* signature,
                                                                 const char* name, size_t* index,
                                                                 tensoracle_error** error);
/* Nonzero for an input whose values, not only its shape, decide other shapes. */
TENSORACLE_API int32_t tensoracle_signature_is_shape_tensor(const tensoracle_signature* signature,
                                                            size_t index);
/* Nonzero, in an execution's signature, for a tensor that it keeps on the GPU between calls. */
TENSORACLE_API int32_t tensoracle_signature_is_state(const tensoracle_signature* signature, size_t index);

/* Checks the names and shapes of `inputs`, in any order, and picks the profile that holds them all with the
 * most fixed axes, and then the nearest optimum. Every ranged input must be among them; a fixed one may be.
 */
TENSORACLE_API tensoracle_status tensoracle_signature_select(const tensoracle_signature* signature,
                                                             const tensoracle_binding* inputs, size_t count,
                                                             int32_t* profile, tensoracle_error** error);

/* Checks that `bindings`, in any order, give a non-NULL address to each tensor once, and to nothing else. */
TENSORACLE_API tensoracle_status tensoracle_signature_check_addresses(const tensoracle_signature* signature,
                                                                      const tensoracle_binding* bindings,
                                                                      size_t count, tensoracle_error** error);

/* Which of `count` patterns, where * is any text, applies to a tensor's `name`: the name itself, else the
 * longest that matches it, and of those the first by its bytes. `index` is `count` if none matches. */
TENSORACLE_API tensoracle_status tensoracle_best_pattern(const char* const* patterns, size_t count,
                                                         const char* name, size_t* index,
                                                         tensoracle_error** error);

/* Execution contexts, lent to a runner. A callback returns 0, or nonzero to fail the runner's call with
 * TENSORACLE_CALLBACK_FAILED. The device's primary context is current during each. `bindings` and `addresses`
 * hold every tensor, in the signature's order. */
typedef struct tensoracle_context_callbacks {
  size_t struct_size;
  void* user;
  /* A context on `profile` that uses `workspace` for its activations. With `specialized` it is for one shape
   * that keeps recurring. `stream` is for setting the profile; the runner waits for it. */
  int (*create)(void* user, int32_t profile, int32_t specialized, void* workspace, void* stream,
                void** context);
  void (*destroy)(void* user, void* context);
  /* Sets the inputs' shapes, and fills in those of the outputs. */
  int (*set_shapes)(void* user, void* context, tensoracle_binding* bindings);
  /* `capturing` is nonzero while the runner records a graph: a failure then only means "cannot be captured".
   */
  int (*enqueue)(void* user, void* context, void* const* addresses, void* stream, int32_t capturing);
} tensoracle_context_callbacks;

typedef struct tensoracle_runner_options {
  size_t struct_size;
  uint64_t workspace_size; /* bytes of activation memory, which all of the runner's contexts share */
  int32_t device;
  int32_t cuda_graphs; /* nonzero: replay recurring calls as CUDA graphs */
  int32_t specializes; /* nonzero: a specialised context differs from a general one */
  /* Nonzero: a context is replaced after this many changes of shape. TensorRT-RTX keeps 20 KB or more of host
   * memory for each until the context is destroyed. */
  uint32_t max_shape_changes;
} tensoracle_runner_options;

/* Runs one engine, one call at a time: it is not safe from several threads at once. */
typedef struct tensoracle_runner tensoracle_runner;

/* The signature and the callbacks' `user` must outlive the runner. No callback is called yet. */
TENSORACLE_API tensoracle_status tensoracle_runner_create(const tensoracle_signature* signature,
                                                          const tensoracle_runner_options* options,
                                                          const tensoracle_context_callbacks* callbacks,
                                                          tensoracle_runner** runner,
                                                          tensoracle_error** error);
/* Waits for the runner's work. In a forked child it frees nothing. */
TENSORACLE_API void tensoracle_runner_destroy(tensoracle_runner* runner);

/* The activation memory, and a non-blocking stream for callers that have none. The runner owns both. */
TENSORACLE_API void* tensoracle_runner_workspace(const tensoracle_runner* runner);
TENSORACLE_API void* tensoracle_runner_stream(const tensoracle_runner* runner);

/* Checks the inputs' types and shapes, and fills in name, dtype, rank and shape of the outputs. `bindings`
 * holds every tensor, in the signature's order. `stream` is the one to launch on; nothing is issued to it. */
TENSORACLE_API tensoracle_status tensoracle_runner_prepare(tensoracle_runner* runner,
                                                           tensoracle_binding* bindings, size_t count,
                                                           void* stream, tensoracle_error** error);

/* Checks all of `bindings` and runs the engine on `stream`, after the runner's earlier calls. It waits for
 * the result if any tensor is on the host, and otherwise does not wait. The stream must not be capturing. */
TENSORACLE_API tensoracle_status tensoracle_runner_launch(tensoracle_runner* runner,
                                                          const tensoracle_binding* bindings, size_t count,
                                                          void* stream, tensoracle_error** error);

/* {"enqueues", "replays", "moved_replays", "staged_replays", "captures", "graphs", "contexts"}: counts of
 * calls by the way they ran, and of what the runner holds now. */
TENSORACLE_API tensoracle_status tensoracle_runner_statistics(const tensoracle_runner* runner,
                                                              tensoracle_document** statistics,
                                                              tensoracle_error** error);

#endif
