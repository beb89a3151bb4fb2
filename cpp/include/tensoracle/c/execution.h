/* An engine's tensors, and the rules for their names, shapes and profiles. */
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
 *                 "aliases"?: the input whose memory this output shares,
 *                 "lengths"?: [[axis, the output that has its true size]...]}...],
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

/* Nonzero for an output that is a length: one int64, the true size of an axis that depends on the data. An
 * output with such an axis is given memory for its upper bound, and its elements are packed at the start. */
TENSORACLE_API int32_t tensoracle_signature_is_length(const tensoracle_signature* signature, size_t index);
/* After a call whose lengths were in host memory, gives each output in `bindings` its true shape. */
TENSORACLE_API tensoracle_status tensoracle_signature_trim(const tensoracle_signature* signature,
                                                           tensoracle_binding* bindings, size_t count,
                                                           tensoracle_error** error);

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

/* The profile that a call is padded to: of those that are large enough, the one that fixes the most axes, and
 * then gives the fewest elements. `sizes` has the call's `axes` sizes. `bounds` has the least and the
 * greatest size of each axis in each profile, in that order. Returns `profiles` if none is large enough. */
TENSORACLE_API size_t tensoracle_choose_bucket(const int64_t* bounds, size_t profiles, const int64_t* sizes,
                                               size_t axes);

/* ONNX's parser renames an input that is an output too, and callers go on using the model's name. This gives
 * both names of an input. `outputs` has the `count` names of the
 * outputs. The caller destroys the document, {"in_network", "in_model"}; `name` may be either. */
TENSORACLE_API tensoracle_status tensoracle_input_names(const char* name, const char* const* outputs,
                                                        size_t count, tensoracle_document** names,
                                                        tensoracle_error** error);

#endif
