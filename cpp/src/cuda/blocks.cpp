#include "cuda/blocks.hpp"

#include <utility>

#include "tensoracle/c/execution.h"

namespace tensoracle::core::cuda {
namespace {

// Neighbouring axes that are one run in both tensors. The innermost counts bytes.
struct Run {
  size_t size = 1, outer = 1;
};

void copy_runs(Toward direction, char* dense, char* larger, const Run* runs, size_t count, CUstream stream) {
  if (count > 3) {
    size_t dense_step = 1, larger_step = 1;
    for (size_t inner = 0; inner + 1 < count; ++inner) {
      dense_step *= runs[inner].size;
      larger_step *= runs[inner].outer;
    }
    for (size_t index = 0; index < runs[count - 1].size; ++index)
      copy_runs(direction, dense + index * dense_step, larger + index * larger_step, runs, count - 1, stream);
    return;
  }
  CUDA_MEMCPY3D copy{};
  copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
  copy.srcDevice = address(dense);
  copy.dstDevice = address(larger);
  copy.WidthInBytes = copy.srcPitch = runs[0].size;
  copy.Height = copy.srcHeight = runs[1].size;
  copy.Depth = runs[2].size;
  copy.dstPitch = runs[0].outer;
  copy.dstHeight = runs[1].outer;
  if (direction == Toward::dense) {
    std::swap(copy.srcDevice, copy.dstDevice);
    std::swap(copy.srcPitch, copy.dstPitch);
    std::swap(copy.srcHeight, copy.dstHeight);
  }
  if (copy.Height == 1 && copy.Depth == 1) {
    TENSORACLE_CUDA(cuMemcpyAsync, copy.dstDevice, copy.srcDevice, copy.WidthInBytes, stream);
  } else {
    TENSORACLE_CUDA(cuMemcpy3DAsync, &copy, stream);
  }
}

}  // namespace

void fill(void* tensor, size_t bytes, size_t element, uint64_t bits, CUstream stream) {
  const auto low = static_cast<uint32_t>(bits), high = static_cast<uint32_t>(bits >> 32);
  if (element == 1 || bits == 0) {
    TENSORACLE_CUDA(cuMemsetD8Async, address(tensor), static_cast<uint8_t>(bits), bytes, stream);
  } else if (element == 2) {
    TENSORACLE_CUDA(cuMemsetD16Async, address(tensor), static_cast<uint16_t>(bits), bytes / 2, stream);
  } else {
    TENSORACLE_CUDA(cuMemsetD32Async, address(tensor), low, bytes / 4, stream);
    if (element == 8 && high != low)
      TENSORACLE_CUDA(cuMemsetD2D32Async, address(tensor) + 4, 8, high, 1, bytes / 8, stream);
  }
}

void copy_corner(Toward direction, void* dense, const Shape& shape, void* larger, const Shape& outer,
                 size_t element, CUstream stream) {
  Run runs[TENSORACLE_MAX_RANK + 1] = {{element, element}};
  size_t count = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 0) return;
    if (runs[count - 1].size != runs[count - 1].outer) ++count;
    runs[count - 1].size *= static_cast<size_t>(shape[axis]);
    runs[count - 1].outer *= static_cast<size_t>(outer[axis]);
  }
  copy_runs(direction, static_cast<char*>(dense), static_cast<char*>(larger), runs, count, stream);
}

}  // namespace tensoracle::core::cuda
