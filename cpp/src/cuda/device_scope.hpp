#pragma once

#include <optional>

#include "cuda/device.hpp"

namespace tensoracle::core::cuda {

// Keeps the thread's own context if that is on the right device, and otherwise uses the primary one.
class DeviceScope {
 public:
  explicit DeviceScope(int wanted) {
    initialize();
    const bool has_context = TENSORACLE_CUDA_FUNCTION(cuCtxGetDevice)(&device_) == CUDA_SUCCESS;
    if (has_context && (wanted == -1 || wanted == device_)) return;
    device_ = resolve_device(wanted);
    pushed_.emplace(primary_context(device_));
  }
  int device() const { return device_; }

 private:
  CUdevice device_ = 0;
  std::optional<ContextScope> pushed_;
};

}  // namespace tensoracle::core::cuda
