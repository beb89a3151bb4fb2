#include "cuda/device.hpp"

#include <map>
#include <mutex>

#include "abi/json.hpp"
#include "tensoracle/c/gpu.h"

namespace tensoracle::core::cuda {
namespace {

int device_count() {
  int count = 0;
  TENSORACLE_CUDA(cuDeviceGetCount, &count);
  return count;
}

void pop_context() noexcept {
  if (forked()) return;
  CUcontext popped;
  guard(nullptr, [&] { TENSORACLE_CUDA(cuCtxPopCurrent, &popped); });
}

}  // namespace

int resolve_device(int device) {
  initialize();
  if (device == -1) return current_device();
  if (const int count = device_count(); device < 0 || device >= count) {
    fail(TENSORACLE_INVALID_ARGUMENT, "there is no device ", device, "; this process sees ", count,
         count == 1 ? " GPU" : " GPUs", ", numbered from 0");
  }
  return device;
}

int device_attribute(int device, CUdevice_attribute attribute) {
  int value = 0;
  TENSORACLE_CUDA(cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

int driver_version() {
  int version = 0;
  TENSORACLE_CUDA(cuDriverGetVersion, &version);
  return version;
}

Json gpu_kind(int device) {
  char name[256] = {};
  size_t memory = 0;
  TENSORACLE_CUDA(cuDeviceGetName, name, sizeof name - 1, device);
  TENSORACLE_CUDA(cuDeviceTotalMem, &memory, device);
  Json kind;
  kind["name"] = name;
  kind["compute_capability"] = 10 * device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                               device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  // Cards of one kind differ by a few MiB with the driver and the firmware.
  kind["memory_gib"] = (memory + (size_t{1} << 29)) >> 30;
  for (const auto& [field, attribute] : {
           std::pair{"multiprocessors", CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
           {"memory_bus_width", CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH},
           {"l2_size", CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE},
           {"shared_memory_per_block", CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK},
           {"shared_memory_per_block_opt_in", CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
           {"shared_memory_per_multiprocessor", CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR},
           {"texture_alignment", CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT},
           {"integrated", CU_DEVICE_ATTRIBUTE_INTEGRATED},
           {"ecc", CU_DEVICE_ATTRIBUTE_ECC_ENABLED},
       }) {
    kind[field] = device_attribute(device, attribute);
  }
  return kind;
}

CUcontext primary_context(int device) {
  initialize();
  static std::mutex mutex;
  static std::map<int, CUcontext> retained;
  const std::lock_guard lock(mutex);
  CUcontext& context = retained[device];
  if (!context) TENSORACLE_CUDA(cuDevicePrimaryCtxRetain, &context, device);
  return context;
}

ContextScope::ContextScope(CUcontext context) {
  initialize();
  CUcontext current = nullptr;
  TENSORACLE_CUDA(cuCtxGetCurrent, &current);
  if (current == context) return;
  TENSORACLE_CUDA(cuCtxPushCurrent, context);
  pushed_ = true;
}

ContextScope::~ContextScope() {
  if (pushed_) pop_context();
}

}  // namespace tensoracle::core::cuda

using namespace tensoracle::core;

tensoracle_status tensoracle_gpu_describe(int32_t device, tensoracle_document** description,
                                          tensoracle_error** error) {
  return guard(error, [&] {
    required(description, "description");
    const int ordinal = cuda::resolve_device(device);
    *description = make_document({{"device", ordinal},
                                  {"count", cuda::device_count()},
                                  {"driver", cuda::driver_version()},
                                  {"kind", cuda::gpu_kind(ordinal)}});
  });
}

int32_t tensoracle_gpu_current(void) {
  int device = 0;
  guard(nullptr, [&] { device = cuda::current_device(); });
  return device;
}

tensoracle_status tensoracle_gpu_push(int32_t device, tensoracle_error** error) {
  return guard(
      error, [&] { TENSORACLE_CUDA(cuCtxPushCurrent, cuda::primary_context(cuda::resolve_device(device))); });
}

void tensoracle_gpu_pop(void) { cuda::pop_context(); }

tensoracle_status tensoracle_gpu_order(int32_t device, void* earlier, void* later, tensoracle_error** error) {
  return guard(error, [&] {
    const cuda::ContextScope scope(cuda::primary_context(cuda::resolve_device(device)));
    CUevent event;
    TENSORACLE_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    const std::unique_ptr<CUevent_st, decltype(&cuEventDestroy)> owner(
        event, TENSORACLE_CUDA_FUNCTION(cuEventDestroy));
    TENSORACLE_CUDA(cuEventRecord, event, static_cast<CUstream>(earlier));
    TENSORACLE_CUDA(cuStreamWaitEvent, static_cast<CUstream>(later), event, 0);
  });
}

tensoracle_status tensoracle_gpu_synchronize(void* stream, tensoracle_error** error) {
  return guard(error, [&] {
    cuda::initialize();
    TENSORACLE_CUDA(cuStreamSynchronize, static_cast<CUstream>(stream));
  });
}

tensoracle_status tensoracle_gpu_copy(void* destination, const void* source, size_t size, void* stream,
                                      tensoracle_error** error) {
  return guard(error, [&] {
    cuda::initialize();
    if (size == 0) return;
    TENSORACLE_CUDA(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(destination),
                    reinterpret_cast<CUdeviceptr>(source), size, static_cast<CUstream>(stream));
    TENSORACLE_CUDA(cuStreamSynchronize, static_cast<CUstream>(stream));
  });
}
