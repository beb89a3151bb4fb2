/* TensorRT plugin libraries (docs/plugins.md). The rules are here; the caller lends the registry. */
#ifndef TENSORACLE_C_PLUGIN_H
#define TENSORACLE_C_PLUGIN_H

#include "tensoracle/c/base.h"

/* Checks, without loading it, that a file is a shared library for this CPU with TensorRT's plugin entry
 * points. */
TENSORACLE_API tensoracle_status tensoracle_plugin_check(const char* path, tensoracle_error** error);

/* The text that a callback returns must stay valid until the next callback. */
typedef struct tensoracle_plugin_registry {
  size_t struct_size;
  void* user;
  /* The backend's name, and whether its engines can hold a plugin layer. */
  const char* backend;
  int32_t holds_plugins;
  /* The registered creators, each as "namespace\tname\tversion\n". NULL fails the call. */
  const char* (*list)(void* user);
  /* Has the registry load a library. Returns NULL if it did, and otherwise the registry's complaint. */
  const char* (*load)(void* user, const char* path);
} tensoracle_plugin_registry;

/* Registers each library, unless one with the same bytes is registered already. All are checked before the
 * first is loaded, and none is ever unloaded. `libraries` may be NULL; otherwise it receives
 * [{"path", "digest", "creators": [{"namespace", "name", "version"}]}]. Safe from several threads. */
TENSORACLE_API tensoracle_status tensoracle_plugins_register(const char* const* paths, size_t count,
                                                             const tensoracle_plugin_registry* registry,
                                                             tensoracle_document** libraries,
                                                             tensoracle_error** error);

/* Call with TensorRT's messages after it has refused a plan. Fails with TENSORACLE_PLUGIN_ERROR, and says
 * what to do, if the cause is a creator that is not registered. */
TENSORACLE_API tensoracle_status tensoracle_plugins_diagnose(const char* messages, tensoracle_error** error);

/* A copy of some bytes in the memory of the calling thread's current device, complete when this returns.
 * Destroy it before its CUDA context. */
typedef struct tensoracle_device_constant tensoracle_device_constant;
TENSORACLE_API tensoracle_status tensoracle_device_constant_create(const void* data, size_t size,
                                                                   tensoracle_device_constant** constant,
                                                                   tensoracle_error** error);
/* Aligned to 256 bytes. NULL for a constant with no bytes. */
TENSORACLE_API const void* tensoracle_device_constant_address(const tensoracle_device_constant* constant);
TENSORACLE_API void tensoracle_device_constant_destroy(tensoracle_device_constant* constant);

#endif
