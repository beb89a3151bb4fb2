// Records an enqueue as a CUDA graph. Nothing runs.
#pragma once

#include <functional>

#include "cuda/resources.hpp"
#include "execution/relocation.hpp"

namespace tensoracle::core {

// Issues one inference to the stream that is being captured. False if the engine does not allow that.
using Enqueue = std::function<bool(const Addresses&)>;

struct Capture {
  // Nothing if the enqueue cannot be captured, or could not be replayed safely. The stream has left capture
  // mode either way.
  static std::optional<Capture> record(const Addresses& addresses, CUstream stream, const Enqueue& enqueue);

  // Null if the driver refuses.
  cuda::GraphExec instantiate() const;

  Addresses addresses;
  cuda::Graph graph;
  std::vector<CUgraphNode> nodes;
};

}  // namespace tensoracle::core
