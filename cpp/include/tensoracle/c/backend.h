/* What the library needs of TensorRT to run an engine. It links no TensorRT, so the caller supplies these
 * callbacks. They only call TensorRT: the library decides when, and makes them take turns where they must. */
#ifndef TENSORACLE_C_BACKEND_H
#define TENSORACLE_C_BACKEND_H

#include "tensoracle/c/execution.h"

/* When TensorRT-RTX compiles kernels for a particular shape: in the background, at once, or never. */
typedef int32_t tensoracle_strategy;
enum { TENSORACLE_STRATEGY_LAZY = 0, TENSORACLE_STRATEGY_EAGER = 1, TENSORACLE_STRATEGY_NONE = 2 };

/* What `enqueue` returns when TensorRT refuses a stream that is being captured. */
enum { TENSORACLE_NOT_CAPTURABLE = 2 };

/* Takes a copy of bytes that a callback has produced. `sink` is the pointer that came with it. */
typedef void (*tensoracle_deliver)(void* sink, const void* data, size_t size);

/* A callback returns 0, or 1 to fail the library's call with TENSORACLE_CALLBACK_FAILED. Each runs on the
 * thread that called the library, with the device's primary context current, and gets `user` first. */
typedef struct tensoracle_backend {
  size_t struct_size;
  void* user;

  /* Loads the entry's plan, and delivers the JSON that tensoracle_signature_create takes, with the field
   * "activation_bytes" added. The ranges of shape tensors may be left out: the entry has them. An entry with
   * live weights loads only if "live_weights_bound" is true. */
  int (*load)(void* user, tensoracle_deliver deliver, void* sink);
  /* The last callback, after every context has been destroyed. It also follows a failed `load`. */
  void (*release)(void* user);

  /* A context that owns no activation memory. */
  int (*create_context)(void* user, tensoracle_strategy strategy, void** context);
  /* Once for a context, before it runs: its profile, and its activation memory, which is NULL if the engine
   * needs none. `stream` is for setting the profile; the library waits for it. */
  int (*attach)(void* user, void* context, int32_t profile, void* activations, void* stream);
  void (*destroy_context)(void* user, void* context);

  /* `tensors` points to every tensor, in the signature's order. Sets the inputs' shapes, and for a shape
   * tensor the host address in `data`. Fills in rank and shape of the outputs, with -1 for a size that
   * depends on the data. */
  int (*set_shapes)(void* user, void* context, tensoracle_binding* const* tensors);
  /* Issues one inference. `addresses` holds one for every tensor, in the signature's order. `capturing` is
   * nonzero while the library records a graph. */
  int (*enqueue)(void* user, void* context, void* const* addresses, void* stream, int32_t capturing);

  /* These three are for TensorRT-RTX, whose contexts share a cache of compiled kernels, and otherwise NULL.
   * Import adds saved kernels to the cache, and sets `*accepted` unless TensorRT-RTX refuses them. */
  int (*import_kernels)(void* user, const void* data, size_t size, int32_t* accepted);
  /* Delivers the cache's content, or nothing if it cannot be had. */
  int (*export_kernels)(void* user, tensoracle_deliver deliver, void* sink);
  /* Delivers the union of two exports, or nothing if either is refused. It leaves the cache alone. */
  int (*merge_kernels)(void* user, const void* one, size_t one_size, const void* other, size_t other_size,
                       tensoracle_deliver deliver, void* sink);

  /* For an entry that is a program, in place of `load`: once for each of its plans. It delivers what `load`
   * would, and sets `*plan_user`, which the callbacks for that plan's contexts get in place of `user`. The
   * plans share one cache of compiled kernels, and `release` frees them all. */
  int (*load_plan)(void* user, const void* plan, size_t size, void** plan_user, tensoracle_deliver deliver,
                   void* sink);
} tensoracle_backend;

/* Takes the time of one launch of a program. It returns as a backend's callback does. */
typedef int (*tensoracle_launch_report)(void* user, const char* name, const char* kernel, float milliseconds);

/* For a profile: from now on, each kernel that a program launches on this thread is waited for and reported.
 * Such calls cannot be captured. A `report` of NULL ends that. */
TENSORACLE_API void tensoracle_time_launches(tensoracle_launch_report report, void* user);

/* For the message of a failed `load`. {"advice": what to do if `backend` is known to refuse a GPU of this
 * compute capability (such as 90), and otherwise ""}. `backend` is JSON: {"name", "version"}. The caller
 * destroys the document. */
TENSORACLE_API tensoracle_status tensoracle_backend_advise(const char* backend, int32_t compute_capability,
                                                           tensoracle_document** advice,
                                                           tensoracle_error** error);

/* Calls `work(user)` as if it were one of those callbacks: an engine or execution that this thread closes or
 * destroys meanwhile is torn down when `work` returns. Use it around your own calls into TensorRT if its
 * logger can run a garbage collector or a signal handler. */
TENSORACLE_API void tensoracle_backend_call(void (*work)(void* user), void* user);

#endif
