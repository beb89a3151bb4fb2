/* A stand-in for libcuda.so.1, for tests alone. It is never used with NVIDIA's libraries.
 *
 * Its device memory is the heap, so sanitizers see every access. Work on a stream runs as late as CUDA
 * allows, when something waits for it, so a missing wait gives a wrong result every time. These are its own
 * functions. */
#ifndef TENSORACLE_TEST_DRIVER_H
#define TENSORACLE_TEST_DRIVER_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Launches its one kernel, y = x * scale + shift. Returns a CUresult. */
int test_driver_affine(void* stream, const float* x, float* y, uint64_t count, float scale, float shift);

/* Makes the driver call after the next `calls` fail, once; -1 for none. `spared` is a prefix of names that
 * are not counted, or NULL. A call that frees something does so all the same. */
void test_driver_fail_after(int calls, const char* spared);
/* The function that failed since then, or "". */
const char* test_driver_failed(void);

/* Changes a CUdevice_attribute of its GPU, which starts with compute capability 8.6 and 8 of all else. */
void test_driver_set_attribute(int attribute, int value);

/* The streams, events, graphs, libraries and blocks of memory that exist. */
int test_driver_live(void);
/* The calls that were made with no context current, and the captures that began during another. */
int test_driver_misuses(void);

#ifdef __cplusplus
}
#endif
#endif
