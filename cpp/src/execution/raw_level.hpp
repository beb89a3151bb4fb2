// Enqueues on the caller's own buffers and stream, with no staging and no graphs.
#pragma once

#include <map>

#include "execution/context_pool.hpp"

namespace tensoracle::core {

// For one thread at a time, with its device current.
class RawLevel {
 public:
  explicit RawLevel(ContextPool& contexts)
      : contexts_(contexts), needs_shapes_(contexts.signature->ranged()) {}

  void clear_shapes();
  void set_shapes(const std::vector<tensoracle_binding>& inputs);
  // Fills in name, dtype, rank and shape.
  void describe(const char* name, tensoracle_binding& tensor) const;
  void enqueue(const std::vector<tensoracle_binding>& bindings, CUstream stream);
  // Null if the engine cannot be captured.
  cuda::Graph capture(const std::vector<tensoracle_binding>& bindings);

 private:
  ContextPool& contexts_;
  std::map<int, std::unique_ptr<Context>> by_profile_;
  // Both are set by a set_shapes that succeeds, and cleared by any other.
  Context* current_ = nullptr;
  std::vector<tensoracle_binding> tensors_;
  bool needs_shapes_;
};

}  // namespace tensoracle::core
