#include <memory>

#include "abi/error.hpp"
#include "cuda/device_scope.hpp"
#include "tensoracle/c/plugin.h"

using namespace tensoracle::core;

struct tensoracle_device_constant {
  ~tensoracle_device_constant() {
    if (!address) return;
    guard(nullptr, [&] {
      const cuda::ContextScope scope(context);
      TENSORACLE_CUDA(cuMemFree, address);
    });
  }

  CUcontext context = nullptr;
  CUdeviceptr address = 0;
};

tensoracle_status tensoracle_device_constant_create(const void* data, size_t size,
                                                    tensoracle_device_constant** constant,
                                                    tensoracle_error** error) {
  return guard(error, [&] {
    required(constant, "constant");
    auto copy = std::make_unique<tensoracle_device_constant>();
    if (size != 0) {
      required(data, "data");
      const cuda::DeviceScope scope(-1);
      TENSORACLE_CUDA(cuCtxGetCurrent, &copy->context);
      TENSORACLE_CUDA(cuMemAlloc, &copy->address, size);
      // A stream of its own waits for no other work, and disturbs no capture.
      CUstream stream;
      TENSORACLE_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
      const std::unique_ptr<CUstream_st, decltype(&cuStreamDestroy)> owner(
          stream, TENSORACLE_CUDA_FUNCTION(cuStreamDestroy));
      TENSORACLE_CUDA(cuMemcpyHtoDAsync, copy->address, data, size, stream);
      TENSORACLE_CUDA(cuStreamSynchronize, stream);
    }
    *constant = copy.release();
  });
}

const void* tensoracle_device_constant_address(const tensoracle_device_constant* constant) {
  return constant ? reinterpret_cast<const void*>(constant->address) : nullptr;
}

void tensoracle_device_constant_destroy(tensoracle_device_constant* constant) { delete constant; }
