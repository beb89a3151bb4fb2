/* A loaded engine and its executions. Threads may share each of them. They may be destroyed in any order, and
 * from inside a backend callback too: the teardown then waits for the library's call to end. In a forked
 * child every call fails with TENSORACLE_BAD_STATE, and destroying frees nothing. */
#ifndef TENSORACLE_C_ENGINE_H
#define TENSORACLE_C_ENGINE_H

#include "tensoracle/c/backend.h"
#include "tensoracle/c/store.h"

typedef struct tensoracle_engine tensoracle_engine;

/* Has `backend` load `entry` on `device`, checks it against `io` (JSON, or NULL) and imports its saved
 * kernels. Call tensoracle_entry_check_compatible first. The table is copied. `entry` and the table's `user`
 * stay the caller's, and must live until `release` is called, which a failure does too if the table is valid.
 */
TENSORACLE_API tensoracle_status tensoracle_engine_create(tensoracle_entry* entry, int32_t device,
                                                          const char* io, const tensoracle_backend* backend,
                                                          tensoracle_engine** engine,
                                                          tensoracle_error** error);
/* The engine stays loaded until its executions are closed too. */
TENSORACLE_API void tensoracle_engine_destroy(tensoracle_engine* engine);

/* What `load` delivered, with the ranges of shape tensors added, and "buckets": the numbers of the profiles
 * that have one shape for each input, smallest first, if there are several profiles. */
TENSORACLE_API tensoracle_status tensoracle_engine_describe(const tensoracle_engine* engine,
                                                            tensoracle_document** description,
                                                            tensoracle_error** error);

/* Runs the entry's samples, enqueued and replayed, unless they have passed on this kind of GPU. Call it
 * before the engine serves. Fails with TENSORACLE_SAMPLE_CHECK_FAILED. */
TENSORACLE_API tensoracle_status tensoracle_engine_check_samples(tensoracle_engine* engine,
                                                                 tensoracle_error** error);

/* Calls `change`, on this thread with the device current, while no execution of the engine is in a call and
 * the GPU has finished all its work: the time to refit the plan. `change` returns 0, or nonzero to fail the
 * call with TENSORACLE_CALLBACK_FAILED. If it leaves `*spoiled` nonzero, the weights are a mixture, and the
 * executions refuse every call until a later change sets it to 0. */
TENSORACLE_API tensoracle_status tensoracle_engine_change(tensoracle_engine* engine,
                                                          int (*change)(void* user, int32_t* spoiled),
                                                          void* user, tensoracle_error** error);

/* For a check that takes several calls, and that the caller therefore runs itself. `remember` keeps its
 * verdict beside the entry, for this kind of GPU: `failure` says what was wrong, and is empty for a pass.
 * `recall` gives {"failure": that, or null if there is none for `claim`}, which the caller owns. */
TENSORACLE_API tensoracle_status tensoracle_engine_remember(tensoracle_engine* engine, const char* claim,
                                                            const char* failure, tensoracle_error** error);
TENSORACLE_API tensoracle_status tensoracle_engine_recall(const tensoracle_engine* engine, const char* claim,
                                                          tensoracle_document** verdict,
                                                          tensoracle_error** error);

/* For a caller that joins requests along the first axis. `inputs` is a JSON list of the names of those that
 * have the rows. The caller owns `verdict`: {"independent", "why": how the rows affect each other}. It may
 * run the engine, once for each kind of GPU, and keeps the verdict beside the entry. */
TENSORACLE_API tensoracle_status tensoracle_engine_check_rows(tensoracle_engine* engine, const char* inputs,
                                                              tensoracle_document** verdict,
                                                              tensoracle_error** error);

/* Likewise for a caller that fills the other axes of inputs itself. `pad` is as in the execution's options,
 * and each varying axis but the first of an input that it names is tried. Fails with
 * TENSORACLE_INVALID_ARGUMENT, naming the output and the axis, if the filling reaches an answer. */
TENSORACLE_API tensoracle_status tensoracle_engine_check_padding(tensoracle_engine* engine, const char* pad,
                                                                 tensoracle_error** error);

/* Saves the kernels that TensorRT-RTX has compiled, merged with those of other processes. */
TENSORACLE_API tensoracle_status tensoracle_engine_save_kernels(tensoracle_engine* engine,
                                                                tensoracle_error** error);

/* Activation memory for several executions, of any engines on `device`. Their calls take turns, on the host
 * and on the GPU. It is freed once it has been destroyed and they are closed. */
typedef struct tensoracle_activations tensoracle_activations;
TENSORACLE_API tensoracle_status tensoracle_activations_create(int32_t device, uint64_t size,
                                                               tensoracle_activations** activations,
                                                               tensoracle_error** error);
TENSORACLE_API void tensoracle_activations_destroy(tensoracle_activations* activations);

/* When TensorRT-RTX compiles kernels for a particular shape: if it recurs, always, or never. */
enum { TENSORACLE_SPECIALIZE_AUTO = 0, TENSORACLE_SPECIALIZE_EAGER = 1, TENSORACLE_SPECIALIZE_NEVER = 2 };
/* Whether a graph is pointed at new addresses by rewriting its kernels' arguments. AUTO: unless the engine
 * has plugins. */
enum { TENSORACLE_MOVE_AUTO = 0, TENSORACLE_MOVE_ALWAYS = 1, TENSORACLE_MOVE_NEVER = 2 };

/* Zero gives each default. */
typedef struct tensoracle_execution_options {
  size_t struct_size;
  tensoracle_activations* activations; /* NULL: memory of its own. It need not outlive the call. */
  int32_t specialization;
  int32_t no_cuda_graphs; /* nonzero: every call is enqueued plainly */
  int32_t move_graphs;
  /* JSON, or NULL. In a name, `*` is any text.
   * `pad` is {input: a number, "inf", "-inf" or "nan"}. A call between buckets is filled with those values to
   * the next bucket, and its outputs are cut back. Values that would reach an answer are refused. */
  const char* pad;
  /* {input: output}: each output stays on the GPU as that input of the next call, and starts as zeros. Give
   * their bindings no data. An input that has data replaces the state, and an output that has gets a copy. */
  const char* state;
} tensoracle_execution_options;

/* One sequence of calls to an engine. Threads that share one take turns. */
typedef struct tensoracle_execution tensoracle_execution;

/* Creates the first context, which may compile kernels for seconds. `options` may be NULL. Fails with
 * TENSORACLE_SIGNATURE_MISMATCH, naming the tensor, for an engine that cannot be run. */
TENSORACLE_API tensoracle_status tensoracle_execution_create(tensoracle_engine* engine,
                                                             const tensoracle_execution_options* options,
                                                             tensoracle_execution** execution,
                                                             tensoracle_error** error);
/* Waits for its launches, saves new kernels and frees what it holds. Later calls fail with
 * TENSORACLE_BAD_STATE. Other threads may be calling it meanwhile, which destroy does not allow. */
TENSORACLE_API void tensoracle_execution_close(tensoracle_execution* execution);
TENSORACLE_API void tensoracle_execution_destroy(tensoracle_execution* execution);
/* Fails as any other call would after close or a fork. It does not wait for its turn. */
TENSORACLE_API tensoracle_status tensoracle_execution_check_open(const tensoracle_execution* execution,
                                                                 tensoracle_error** error);

/* The order of its tensors, and a non-blocking stream for callers that have none. Both are the execution's,
 * and live until it is destroyed. */
TENSORACLE_API const tensoracle_signature* tensoracle_execution_signature(
    const tensoracle_execution* execution);
TENSORACLE_API void* tensoracle_execution_stream(const tensoracle_execution* execution);

/* Checks the inputs, and fills in name, dtype, rank and shape of the outputs. `bindings` holds every tensor,
 * in the signature's order. `stream` is the one to launch on; only a shape tensor on the GPU is read there.
 */
TENSORACLE_API tensoracle_status tensoracle_execution_prepare(tensoracle_execution* execution,
                                                              tensoracle_binding* bindings, size_t count,
                                                              void* stream, tensoracle_error** error);

/* Checks all of `bindings` and runs the engine on `stream`, after the execution's earlier launches. It waits
 * for the result if any tensor but a shape tensor is on the host. On a stream that is being captured, the
 * launch joins the caller's graph, which is valid until the execution is closed; the launch before it must
 * have had the same shapes. An output that aliases an input is updated in place if both have one address, and
 * otherwise starts as its copy. */
TENSORACLE_API tensoracle_status tensoracle_execution_launch(tensoracle_execution* execution,
                                                             const tensoracle_binding* bindings, size_t count,
                                                             void* stream, tensoracle_error** error);

/* A call on host memory in two halves, for an event loop. This copies the inputs, replays their shapes' graph
 * on the execution's stream, and fills in the outputs as prepare does. It never compiles, captures or waits:
 * it sets `started` to 0 and does nothing if the call would, if an input is on the GPU, if the execution
 * keeps state, or if an earlier one is yet to be collected. Launch it then. A prepare, launch or warm-up
 * drops a started call. */
TENSORACLE_API tensoracle_status tensoracle_execution_start(tensoracle_execution* execution,
                                                            tensoracle_binding* bindings, size_t count,
                                                            int32_t* started, tensoracle_error** error);
/* Says whether the execution's stream has finished. It keeps this thread busy for up to `seconds` until it
 * has. */
TENSORACLE_API tensoracle_status tensoracle_execution_wait(tensoracle_execution* execution, double seconds,
                                                           int32_t* finished, tensoracle_error** error);
/* Waits for the started call, and writes its outputs. `bindings` are start's, with host memory for each
 * output. */
TENSORACLE_API tensoracle_status tensoracle_execution_collect(tensoracle_execution* execution,
                                                              const tensoracle_binding* bindings,
                                                              size_t count, tensoracle_error** error);

/* Compiles, runs on zeros and captures one more profile, at its optimum, and gives the number that are left.
 * Call it until none is; it then saves the kernels. It resets the state. */
TENSORACLE_API tensoracle_status tensoracle_execution_warm_up(tensoracle_execution* execution, size_t* left,
                                                              tensoracle_error** error);
/* The next launch starts from a state of zeros. */
TENSORACLE_API tensoracle_status tensoracle_execution_reset(tensoracle_execution* execution,
                                                            tensoracle_error** error);

/* The raw level, where the caller owns the buffers, and nothing is padded or kept. This sets the shapes of
 * all ranged inputs, by name and in any order, and chooses the profile. A shape tensor gives its values in
 * host memory, as int32 or int64. After a failure nothing can be enqueued until a call succeeds. */
TENSORACLE_API tensoracle_status tensoracle_execution_set_shapes(tensoracle_execution* execution,
                                                                 const tensoracle_binding* inputs,
                                                                 size_t count, tensoracle_error** error);
/* Forgets the shapes, as a failed call above does: for a caller that refuses its own arguments. */
TENSORACLE_API tensoracle_status tensoracle_execution_clear_shapes(tensoracle_execution* execution,
                                                                   tensoracle_error** error);
/* Fills in name, dtype, rank and shape of one tensor under those shapes. Fails with TENSORACLE_BAD_STATE if
 * it varies and none are set. */
TENSORACLE_API tensoracle_status tensoracle_execution_get_tensor(tensoracle_execution* execution,
                                                                 const char* name, tensoracle_binding* tensor,
                                                                 tensoracle_error** error);
/* Issues one inference. `bindings` gives the name and the device address of every tensor but the shape
 * tensors, in any order. It neither copies nor waits, so the caller may be capturing `stream`. */
TENSORACLE_API tensoracle_status tensoracle_execution_enqueue(tensoracle_execution* execution,
                                                              const tensoracle_binding* bindings,
                                                              size_t count, void* stream,
                                                              tensoracle_error** error);
/* Records that inference as a CUDA graph, in turn with the captures of other threads. Nothing runs, and it
 * must have run at these shapes before. `graph` gets a CUgraph that the caller owns, or NULL if the engine
 * cannot be captured. It is valid until the shapes of its profile are set again. */
TENSORACLE_API tensoracle_status tensoracle_execution_capture(tensoracle_execution* execution,
                                                              const tensoracle_binding* bindings,
                                                              size_t count, void** graph,
                                                              tensoracle_error** error);

/* {"enqueues", "replays", "moved_replays", "staged_replays", "captures", "graphs", "contexts"}: counts of
 * calls by the way they ran, and of what the execution holds now. The caller destroys the document. */
TENSORACLE_API tensoracle_status tensoracle_execution_statistics(tensoracle_execution* execution,
                                                                 tensoracle_document** statistics,
                                                                 tensoracle_error** error);

/* The library starts no thread to save kernels. A caller that can wait asks this after a call: it gives the
 * seconds after which to call the function below, once for each burst of new shapes, and otherwise 0. */
TENSORACLE_API double tensoracle_execution_save_delay(tensoracle_execution* execution);
/* As tensoracle_engine_save_kernels. It does nothing after close, which has saved them. */
TENSORACLE_API tensoracle_status tensoracle_execution_save_kernels(tensoracle_execution* execution,
                                                                   tensoracle_error** error);

#endif
