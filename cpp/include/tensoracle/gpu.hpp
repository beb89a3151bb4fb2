#pragma once

#include "tensoracle/base.hpp"
#include "tensoracle/c/gpu.h"

namespace tensoracle {

// See tensoracle_gpu_describe for the fields.
inline document describe_gpu(int device = -1) { return document::from(tensoracle_gpu_describe, device); }

// Keeps a device's primary context current on this thread.
class device_scope {
 public:
  explicit device_scope(int device) { detail::call(tensoracle_gpu_push, device); }
  ~device_scope() { tensoracle_gpu_pop(); }
  device_scope(const device_scope&) = delete;
  device_scope& operator=(const device_scope&) = delete;
};

}  // namespace tensoracle
