/* Statuses, errors and documents: what every other part of the C ABI uses.
 *
 * - A function that can fail returns a status. Its last parameter, if not NULL, then receives an error that
 * the caller destroys. Output parameters are written only on success. No exception leaves the library.
 * - Handles are opaque. Each has one destroy function, which accepts NULL.
 * - A struct starts with struct_size: set it to sizeof the struct. Later versions only append fields, and
 * accept the struct of any other version. In an array, the first struct's size is the stride.
 * - Text is UTF-8 and ends with NUL. A returned pointer lives as long as the handle that it came from. */
#ifndef TENSORACLE_C_BASE_H
#define TENSORACLE_C_BASE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define TENSORACLE_API extern "C" __attribute__((visibility("default")))
#else
#define TENSORACLE_API extern __attribute__((visibility("default")))
#endif

typedef int32_t tensoracle_status;
enum {
  TENSORACLE_OK = 0,
  TENSORACLE_INVALID_ARGUMENT = 1,
  TENSORACLE_FILE_NOT_FOUND = 2,
  TENSORACLE_IO_ERROR = 3,
  TENSORACLE_OUT_OF_MEMORY = 4,
  TENSORACLE_INTERNAL_ERROR = 5,
  TENSORACLE_CALLBACK_FAILED = 6, /* a callback of the caller's returned nonzero */
  TENSORACLE_BAD_WEIGHTS = 7,
  TENSORACLE_MISSING_TENSOR = 8,
  TENSORACLE_CORRUPT_ENGINE = 9,
  TENSORACLE_INCOMPATIBLE_ENGINE = 10,
  TENSORACLE_BUILD_FAILED = 11,
  TENSORACLE_CACHE_MISS = 12,
  TENSORACLE_LOCK_TIMEOUT = 13,
  TENSORACLE_STALE_GRAPH = 14,
  TENSORACLE_CUDA_ERROR = 15,
  TENSORACLE_NO_GPU = 16,
  TENSORACLE_BAD_STATE = 17, /* closed, forked, or used out of order */
  TENSORACLE_PLUGIN_ERROR = 18,
  TENSORACLE_SAMPLE_CHECK_FAILED = 19,
  TENSORACLE_BAD_BUNDLE = 20,
  TENSORACLE_MISSING_CUBIN = 21,
  TENSORACLE_CORRUPT_CUBIN = 22,
  TENSORACLE_CUBIN_ARCHITECTURE = 23,
  TENSORACLE_PLUGIN_BUNDLE_MISMATCH = 24,
  TENSORACLE_EXECUTION_FAILED = 25,
  TENSORACLE_BACKEND_ERROR = 26,
  TENSORACLE_SIGNATURE_MISMATCH = 27,
  TENSORACLE_LOAD_FAILED = 28
};

/* The library's version, such as "0.1.0". */
TENSORACLE_API const char* tensoracle_version(void);

typedef struct tensoracle_error tensoracle_error;
TENSORACLE_API tensoracle_status tensoracle_error_status(const tensoracle_error* error);
TENSORACLE_API const char* tensoracle_error_message(const tensoracle_error* error);
/* A stable word for the cause within the status, such as "truncated", or "". */
TENSORACLE_API const char* tensoracle_error_kind(const tensoracle_error* error);
TENSORACLE_API void tensoracle_error_destroy(tensoracle_error* error);

/* An immutable JSON value. Reports and listings are documents, so that they can grow without a new ABI.
 * `pointer` is a JSON pointer such as "/entries/0/name"; "" is the whole value. */
typedef struct tensoracle_document tensoracle_document;
TENSORACLE_API const char* tensoracle_document_json(const tensoracle_document* document);
/* NULL unless there is a string at `pointer`. */
TENSORACLE_API const char* tensoracle_document_string(const tensoracle_document* document,
                                                      const char* pointer);
/* `otherwise` unless there is an integer or a boolean at `pointer`. */
TENSORACLE_API int64_t tensoracle_document_integer(const tensoracle_document* document, const char* pointer,
                                                   int64_t otherwise);
/* `otherwise` unless there is a number at `pointer`. */
TENSORACLE_API double tensoracle_document_number(const tensoracle_document* document, const char* pointer,
                                                 double otherwise);
/* The length of the array or object at `pointer`, else 0. */
TENSORACLE_API size_t tensoracle_document_size(const tensoracle_document* document, const char* pointer);
TENSORACLE_API void tensoracle_document_destroy(tensoracle_document* document);

#endif
