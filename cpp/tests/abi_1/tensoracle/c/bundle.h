/* Cubin bundles: verifying them, and launching their kernels (docs/bundle.md). Verifying needs no GPU. Every
 * function may be called from any thread, on the same handle too. A `device` of -1 is the calling thread's
 * current device, or 0 if it has none. */
#ifndef TENSORACLE_C_BUNDLE_H
#define TENSORACLE_C_BUNDLE_H

#include "tensoracle/c/base.h"
#include "tensoracle/c/dtype.h"

#define TENSORACLE_MAX_KERNEL_ARGUMENTS 256

/* What a cubin, a fatbin or a PTX text holds: {"format", "architecture", "kernels": [{"symbol",
 * "architecture", "parameters": [{"offset", "size"}], "registers", "shared_memory", "stack"}]}. `label` names
 * it in messages. */
TENSORACLE_API tensoracle_status tensoracle_cubin_describe(const void* data, size_t size, const char* label,
                                                           tensoracle_document** description,
                                                           tensoracle_error** error);

/* Checks a declaration, which is a JSON object with a manifest entry's "kernel", "variant", "symbol",
 * "signature", "divisible_by" and "dynamic_shared_memory". Unless `data` is NULL, also checks it against that
 * code. */
TENSORACLE_API tensoracle_status tensoracle_cubin_check(const char* declaration, const void* data,
                                                        size_t size, const char* label,
                                                        tensoracle_error** error);

/* A bundle that has passed verification. It holds its own copy of the bytes. */
typedef struct tensoracle_bundle tensoracle_bundle;

TENSORACLE_API tensoracle_status tensoracle_bundle_open(const char* root, tensoracle_bundle** bundle,
                                                        tensoracle_error** error);

/* Supplies one file of a bundle, or leaves `*data` NULL if there is none. The bytes must stay valid until the
 * next call. It need not supply more than `limit` + 1 bytes. It returns nonzero to give up. */
typedef int32_t (*tensoracle_bundle_reader)(void* context, const char* name, uint64_t limit,
                                            const void** data, size_t* size);

/* Verifies a bundle that is not a folder: one in an archive, or embedded in a program. */
TENSORACLE_API tensoracle_status tensoracle_bundle_read(tensoracle_bundle_reader reader, void* context,
                                                        const char* label, tensoracle_bundle** bundle,
                                                        tensoracle_error** error);
TENSORACLE_API void tensoracle_bundle_destroy(tensoracle_bundle* bundle);

TENSORACLE_API const char* tensoracle_bundle_digest(const tensoracle_bundle* bundle);
TENSORACLE_API tensoracle_status tensoracle_bundle_manifest(const tensoracle_bundle* bundle,
                                                            tensoracle_document** manifest,
                                                            tensoracle_error** error);

/* Checks that a shared library embeds exactly this bundle. The library is read, never loaded. */
TENSORACLE_API tensoracle_status tensoracle_bundle_check_plugin(const tensoracle_bundle* bundle,
                                                                const char* path, tensoracle_error** error);
TENSORACLE_API tensoracle_status tensoracle_bundle_check_plugin_bytes(const tensoracle_bundle* bundle,
                                                                      const void* data, size_t size,
                                                                      const char* label,
                                                                      tensoracle_error** error);

/* All variants of one kernel. It may outlive its bundle, and must outlive any CUDA graph that captured it. */
typedef struct tensoracle_kernel tensoracle_kernel;

TENSORACLE_API tensoracle_status tensoracle_bundle_kernel(const tensoracle_bundle* bundle, const char* name,
                                                          tensoracle_kernel** kernel,
                                                          tensoracle_error** error);
TENSORACLE_API void tensoracle_kernel_destroy(tensoracle_kernel* kernel);

/* {"name", "signature": [[name, type]]} */
TENSORACLE_API tensoracle_status tensoracle_kernel_describe(const tensoracle_kernel* kernel,
                                                            tensoracle_document** description,
                                                            tensoracle_error** error);

/* Loads every variant now instead of at its first launch. */
TENSORACLE_API tensoracle_status tensoracle_kernel_load(tensoracle_kernel* kernel, int32_t device,
                                                        tensoracle_error** error);

enum {
  TENSORACLE_ARGUMENT_ADDRESS = 1,  /* value.natural */
  TENSORACLE_ARGUMENT_SIGNED = 2,   /* value.integer */
  TENSORACLE_ARGUMENT_UNSIGNED = 3, /* value.natural */
  TENSORACLE_ARGUMENT_REAL = 4,     /* value.real */
  TENSORACLE_ARGUMENT_BOOL = 5      /* value.natural, 0 or 1 */
};

/* A value for one parameter, converted to the declared type if it fits. It is an array element and never
 * grows, so it has no struct_size. */
typedef struct tensoracle_argument {
  int32_t kind;
  tensoracle_dtype dtype; /* of the elements at an address, or TENSORACLE_DTYPE_UNKNOWN to skip that check */
  union {
    uint64_t natural;
    int64_t integer;
    double real;
  } value;
} tensoracle_argument;

typedef struct tensoracle_launch {
  size_t struct_size;
  uint32_t grid[3]; /* a grid with no blocks launches nothing */
  uint32_t block[3];
  uint32_t shared_memory; /* dynamic, in bytes; the kernel gets at least what it declares */
  int32_t device;
  void* stream;
} tensoracle_launch;

/* Checks the arguments, chooses a variant and queues it. It does not wait, and can be captured in a CUDA
 * graph. It uses the thread's current context if that is on the device, and otherwise the device's primary
 * context. */
TENSORACLE_API tensoracle_status tensoracle_kernel_launch(tensoracle_kernel* kernel,
                                                          const tensoracle_launch* launch,
                                                          const tensoracle_argument* arguments, size_t count,
                                                          tensoracle_error** error);

/* The cubin that a launch would use: {"variant", "architecture", "file"}. With a `compute_capability` such as
 * 86 no GPU is needed; with 0 it is that of `device`. */
TENSORACLE_API tensoracle_status tensoracle_kernel_select(const tensoracle_kernel* kernel,
                                                          const tensoracle_argument* arguments, size_t count,
                                                          int32_t compute_capability, int32_t device,
                                                          tensoracle_document** choice,
                                                          tensoracle_error** error);

/* In the three queries below, a `variant` of NULL or "" is the most specialised one. */

/* What tensoracle_kernel_select gives, and the driver's "registers", "shared_memory",
 * "max_dynamic_shared_memory", "local_memory", "constant_memory", "max_threads_per_block", "ptx_version" and
 * "binary_version". */
TENSORACLE_API tensoracle_status tensoracle_kernel_attributes(tensoracle_kernel* kernel, const char* variant,
                                                              int32_t device,
                                                              tensoracle_document** attributes,
                                                              tensoracle_error** error);

/* How many blocks of `threads` threads one multiprocessor runs at once. */
TENSORACLE_API tensoracle_status tensoracle_kernel_active_blocks(tensoracle_kernel* kernel,
                                                                 const char* variant, int32_t device,
                                                                 uint32_t threads, uint32_t shared_memory,
                                                                 uint32_t* blocks, tensoracle_error** error);

/* The dynamic shared memory that each block may have if `blocks` of them are to share a multiprocessor. */
TENSORACLE_API tensoracle_status tensoracle_kernel_available_shared_memory(
    tensoracle_kernel* kernel, const char* variant, int32_t device, uint32_t threads, uint32_t blocks,
    uint32_t* shared_memory, tensoracle_error** error);

#endif
