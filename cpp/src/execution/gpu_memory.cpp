// GPU memory and a pause of a stream, for callers that measure an engine and have no CUDA library of their
// own.
#include <chrono>
#include <thread>

#include "cuda/device.hpp"
#include "cuda/resources.hpp"
#include "execution/teardown.hpp"
#include "tensoracle/c/gpu.h"

using namespace tensoracle::core;

struct tensoracle_gpu_memory {
  std::shared_ptr<cuda::Buffer> buffer;
};

tensoracle_status tensoracle_gpu_memory_create(int32_t device, const void* content, size_t size,
                                               tensoracle_gpu_memory** memory, tensoracle_error** error) {
  return guard(error, [&] {
    required(memory, "memory");
    const CUcontext context = cuda::primary_context(cuda::resolve_device(device));
    const cuda::ContextScope scope(context);
    auto buffer = make_on_device<cuda::Buffer>(context, cuda::Buffer::Place::device);
    // An empty tensor still needs an address.
    char* const data = buffer->reserve(std::max<size_t>(size, 1));
    if (size) {
      const CUstream stream = nullptr;
      TENSORACLE_CUDA(cuMemcpyAsync, cuda::address(data), cuda::address(required(content, "content")), size,
                      stream);
      TENSORACLE_CUDA(cuStreamSynchronize, stream);
    }
    *memory = new tensoracle_gpu_memory{std::move(buffer)};
  });
}

void* tensoracle_gpu_memory_data(const tensoracle_gpu_memory* memory) {
  return memory ? memory->buffer->data() : nullptr;
}

void tensoracle_gpu_memory_destroy(tensoracle_gpu_memory* memory) { delete memory; }

tensoracle_status tensoracle_gpu_pause(void* stream, uint32_t microseconds, tensoracle_error** error) {
  return guard(error, [&] {
    cuda::initialize();
    const CUhostFn sleep = [](void* time) {
      std::this_thread::sleep_for(std::chrono::microseconds(reinterpret_cast<uintptr_t>(time)));
    };
    TENSORACLE_CUDA(cuLaunchHostFunc, static_cast<CUstream>(stream), sleep,
                    reinterpret_cast<void*>(uintptr_t{microseconds}));
  });
}
