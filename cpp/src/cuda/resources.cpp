#include "cuda/resources.hpp"

#include <algorithm>

#include "abi/error.hpp"

namespace tensoracle::core::cuda {

void Release::operator()(CUstream stream) const noexcept {
  guard(nullptr, [&] { TENSORACLE_CUDA(cuStreamDestroy, stream); });
}
void Release::operator()(CUevent event) const noexcept {
  guard(nullptr, [&] { TENSORACLE_CUDA(cuEventDestroy, event); });
}
void Release::operator()(CUgraph graph) const noexcept {
  guard(nullptr, [&] { TENSORACLE_CUDA(cuGraphDestroy, graph); });
}
void Release::operator()(CUgraphExec graph) const noexcept {
  guard(nullptr, [&] { TENSORACLE_CUDA(cuGraphExecDestroy, graph); });
}

Stream make_stream() {
  CUstream stream;
  TENSORACLE_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return Stream(stream);
}

Event make_event() {
  CUevent event;
  TENSORACLE_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  return Event(event);
}

char* Buffer::reserve(size_t size) {
  if (size <= size_) return data();
  const size_t wanted = std::max(size, 2 * size_);
  blocks_.reserve(blocks_.size() + 1);
  void* block = nullptr;
  if (place_ == Place::pinned) {
    TENSORACLE_CUDA(cuMemHostAlloc, &block, wanted, 0);
  } else {
    CUdeviceptr allocated;
    TENSORACLE_CUDA(cuMemAlloc, &allocated, wanted);
    block = reinterpret_cast<void*>(allocated);
  }
  size_ = wanted;
  return blocks_.emplace_back(static_cast<char*>(block));
}

Buffer::~Buffer() {
  for (char* block : blocks_) {
    guard(nullptr, [&] {
      place_ == Place::pinned ? TENSORACLE_CUDA(cuMemFreeHost, block)
                              : TENSORACLE_CUDA(cuMemFree, address(block));
    });
  }
}

}  // namespace tensoracle::core::cuda
