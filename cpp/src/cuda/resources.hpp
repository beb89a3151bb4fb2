// Owners of CUDA resources. Their context must be current when they are created and destroyed.
#pragma once

#include <memory>
#include <vector>

#include "cuda/driver.hpp"

namespace tensoracle::core::cuda {

// Failures are ignored: nothing can be done about them, and at exit the driver may be gone already.
struct Release {
  void operator()(CUstream stream) const noexcept;
  void operator()(CUevent event) const noexcept;
  void operator()(CUgraph graph) const noexcept;
  void operator()(CUgraphExec graph) const noexcept;
};

using Stream = std::unique_ptr<CUstream_st, Release>;
using Event = std::unique_ptr<CUevent_st, Release>;
using Graph = std::unique_ptr<CUgraph_st, Release>;
using GraphExec = std::unique_ptr<CUgraphExec_st, Release>;

// It does not synchronise with the default stream.
Stream make_stream();
Event make_event();

// A block that can be replaced by a larger one. Outgrown blocks stay until the end: freeing one would wait
// for the whole device, and graphs may point into it. Since sizes double, they add up to less than the last
// one.
class Buffer {
 public:
  enum class Place { device, pinned };

  explicit Buffer(Place place) : place_(place) {}
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  // At least `size` bytes. The content is lost if it has to grow.
  char* reserve(size_t size);
  char* data() const { return blocks_.empty() ? nullptr : blocks_.back(); }

 private:
  Place place_;
  size_t size_ = 0;
  std::vector<char*> blocks_;
};

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace tensoracle::core::cuda
