// Devices and their primary contexts.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "cuda/driver.hpp"

namespace tensoracle::core::cuda {

// Checks an ordinal. -1 becomes the calling thread's current device, or 0 if it has none.
int resolve_device(int device);

int device_attribute(int device, CUdevice_attribute attribute);

// The CUDA version that the driver supports, such as 13000.
int driver_version();

// What makes two cards interchangeable for a TensorRT plan.
nlohmann::json gpu_kind(int device);

// The context that the CUDA runtime, and so TensorRT and the frameworks, use. It is kept for the life of the
// process.
CUcontext primary_context(int device);

// Keeps a context current on this thread. It costs one query if the context is current already.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false;
};

}  // namespace tensoracle::core::cuda
