/* Holding an engine to the answers of its source: the ONNX model or the module that it was built from. */
#ifndef TENSORACLE_C_REFERENCE_H
#define TENSORACLE_C_REFERENCE_H

#include "tensoracle/c/engine.h"

/* Fills the `size` bytes of `tensor` with elements drawn from the `pool_size` bytes of `pool`, as a check
 * draws a stored input that has a "seed". Both stay the caller's. */
TENSORACLE_API tensoracle_status tensoracle_draw_tensor(const void* pool, size_t pool_size,
                                                        tensoracle_dtype dtype, uint64_t seed, void* tensor,
                                                        size_t size, tensoracle_error** error);

/* Judges `count` outputs of an engine by the source's, which have the same names and order. All are in host
 * memory, and stay the caller's. `rule` is as for tensoracle_request_add_reference. The caller owns
 * `verdict`:
 * {"passed", "words": what is wrong, or else how near the worst output came to its limit, "error": the figure
 * of that output that is held against its limit, or null if it is infinite}. */
TENSORACLE_API tensoracle_status tensoracle_judge_outputs(const tensoracle_binding* found,
                                                          const tensoracle_binding* expected, size_t count,
                                                          const char* rule, tensoracle_document** verdict,
                                                          tensoracle_error** error);

/* Records beside the entry how the engine did on its caller's own example, which is never stored. `failure`
 * says what was wrong, or is NULL for a pass. After a failure tensoracle_engine_check_samples refuses the
 * entry on this kind of GPU, unless the engine has a source with which to try an example again. */
TENSORACLE_API tensoracle_status tensoracle_engine_record_example(tensoracle_engine* engine,
                                                                  const char* failure,
                                                                  tensoracle_error** error);

/* Where a source puts its answer. It lives for one call of `answer`. */
typedef struct tensoracle_answer tensoracle_answer;

/* Copies made-up inputs and the source's outputs for them. The arguments are those of
 * tensoracle_request_add_reference. */
TENSORACLE_API tensoracle_status tensoracle_answer_set(tensoracle_answer* answer,
                                                       const tensoracle_binding* tensors, size_t count,
                                                       const char* rule, tensoracle_error** error);

typedef struct tensoracle_source {
  size_t struct_size;
  void* user;
  /* Called before the first run of new shapes, on the thread that runs them; several threads may call it at
   * once. `query` is a JSON object. Its "inputs" has each one's shape, or for a shape tensor its values;
   * each "attempt", from 0, needs other values; "has_stored_rows" says whether the samples could serve. It
   * calls tensoracle_answer_set, or leaves it out if it has no answer. It returns 0, or nonzero to fail the
   * run with TENSORACLE_CALLBACK_FAILED. It may be NULL. */
  int (*answer)(void* user, const char* query, tensoracle_answer* answer);
  /* Called once the source is no longer needed. It may be NULL. */
  void (*release)(void* user);
  /* The entry that has the engine's present weights, after tensoracle_engine_change. NULL is the one that it
   * was loaded from. It stays the caller's, and must live until `release` is called. */
  const tensoracle_entry* entry;
} tensoracle_source;

/* An engine whose entry has references checks each shape before its first run, and again when TensorRT-RTX
 * has specialised its kernels: against `source` if that answers, and otherwise against the stored samples.
 * A run of a shape that failed gives TENSORACLE_SAMPLE_CHECK_FAILED. The table is copied. */
TENSORACLE_API tensoracle_status tensoracle_engine_set_source(tensoracle_engine* engine,
                                                              const tensoracle_source* source,
                                                              tensoracle_error** error);

#endif
