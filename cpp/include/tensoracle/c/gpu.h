/* The GPUs of this machine. The CUDA driver is opened by the first call that needs it; without a driver or a
 * GPU that call fails with TENSORACLE_NO_GPU, and in a forked child of a process that used CUDA with
 * TENSORACLE_BAD_STATE. A `device` of -1 is the calling thread's current device, or 0 if it has none. */
#ifndef TENSORACLE_C_GPU_H
#define TENSORACLE_C_GPU_H

#include "tensoracle/c/base.h"

/* {"device": ordinal, "count": GPUs, "driver": CUDA version such as 13000, "kind": {...}}.
 * "kind" holds what makes two cards interchangeable for a TensorRT plan. */
TENSORACLE_API tensoracle_status tensoracle_gpu_describe(int32_t device, tensoracle_document** description,
                                                         tensoracle_error** error);

/* The calling thread's current device, or 0. It does not initialise CUDA, so that another thread can. */
TENSORACLE_API int32_t tensoracle_gpu_current(void);

/* Makes the device's primary context current on this thread, until the matching tensoracle_gpu_pop. */
TENSORACLE_API tensoracle_status tensoracle_gpu_push(int32_t device, tensoracle_error** error);
TENSORACLE_API void tensoracle_gpu_pop(void);

/* Makes work issued to `later` from now on wait for the work already issued to `earlier`. The host does not
 * wait. */
TENSORACLE_API tensoracle_status tensoracle_gpu_order(int32_t device, void* earlier, void* later,
                                                      tensoracle_error** error);

/* Waits for a stream's work. The stream's context must be current. */
TENSORACLE_API tensoracle_status tensoracle_gpu_synchronize(void* stream, tensoracle_error** error);

/* Copies between any two of host and device memory, after the work already on `stream`, and waits for it.
 * A context must be current. */
TENSORACLE_API tensoracle_status tensoracle_gpu_copy(void* destination, const void* source, size_t size,
                                                     void* stream, tensoracle_error** error);

/* Memory on a GPU, for a caller that has no CUDA library of its own. It starts as a copy of the `size` bytes
 * of `content`, which stay the caller's. The caller destroys it once no work uses it. */
typedef struct tensoracle_gpu_memory tensoracle_gpu_memory;
TENSORACLE_API tensoracle_status tensoracle_gpu_memory_create(int32_t device, const void* content,
                                                              size_t size, tensoracle_gpu_memory** memory,
                                                              tensoracle_error** error);
TENSORACLE_API void* tensoracle_gpu_memory_data(const tensoracle_gpu_memory* memory);
TENSORACLE_API void tensoracle_gpu_memory_destroy(tensoracle_gpu_memory* memory);

/* Makes the stream's later work wait so long. The host does not wait. The stream's context must be current.
 */
TENSORACLE_API tensoracle_status tensoracle_gpu_pause(void* stream, uint32_t microseconds,
                                                      tensoracle_error** error);

#endif
