/* Safetensors files, mapped into memory. A handle may be used from several threads. */
#ifndef TENSORACLE_C_WEIGHTS_H
#define TENSORACLE_C_WEIGHTS_H

#include "tensoracle/c/base.h"
#include "tensoracle/c/dtype.h"

typedef struct tensoracle_weights tensoracle_weights;

/* A read-only tensor in row-major order. Its pointers live as long as the weights. */
typedef struct tensoracle_weight {
  size_t struct_size;
  const char* name;
  const void* data; /* aligned for its type: a tensor that is misaligned in its file is copied once */
  uint64_t size;    /* in bytes */
  const int64_t* shape;
  int32_t rank;
  tensoracle_dtype dtype;
} tensoracle_weight;

/* Each path is a file, a folder of them, or a sharded *.index.json. Every header is validated here. */
TENSORACLE_API tensoracle_status tensoracle_weights_open(const char* const* paths, size_t count,
                                                         tensoracle_weights** weights,
                                                         tensoracle_error** error);
/* The same, but of each folder it takes the files of a variant: for "fp16", model.fp16.safetensors. A folder
 * that has no such files fails with TENSORACLE_FILE_NOT_FOUND. `variant` may be NULL or "" for none. */
TENSORACLE_API tensoracle_status tensoracle_weights_open_variant(const char* const* paths, size_t count,
                                                                 const char* variant,
                                                                 tensoracle_weights** weights,
                                                                 tensoracle_error** error);
TENSORACLE_API void tensoracle_weights_destroy(tensoracle_weights* weights);

TENSORACLE_API size_t tensoracle_weights_count(const tensoracle_weights* weights);
/* Names are sorted. NULL past the last. */
TENSORACLE_API const char* tensoracle_weights_name(const tensoracle_weights* weights, size_t index);
TENSORACLE_API int tensoracle_weights_contains(const tensoracle_weights* weights, const char* name);

/* Fails with TENSORACLE_MISSING_TENSOR, suggesting the nearest names. */
TENSORACLE_API tensoracle_status tensoracle_weights_get(const tensoracle_weights* weights, const char* name,
                                                        tensoracle_weight* weight, tensoracle_error** error);

/* {"files": [path...], "metadata": {key: text}}. Where files disagree on a key, it has the value that
 * sorts first, whatever their order. */
TENSORACLE_API tensoracle_status tensoracle_weights_describe(const tensoracle_weights* weights,
                                                             tensoracle_document** description,
                                                             tensoracle_error** error);

#endif
