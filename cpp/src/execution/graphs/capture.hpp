// Records an enqueue as a CUDA graph. Nothing runs.
#pragma once

#include <functional>

#include "cuda/resources.hpp"
#include "execution/graphs/relocation.hpp"

namespace tensoracle::core {

// Issues one inference to the stream that is being captured. False if the engine does not allow that.
using Enqueue = std::function<bool()>;

struct Capture {
  // Nothing if the enqueue was refused, or something spoilt the capture. The stream has left capture mode
  // either way, and also if `enqueue` throws.
  static std::optional<Capture> record(const Addresses& addresses, CUstream stream, const Enqueue& enqueue);

  // Whether a replay would touch nothing but the GPU.
  bool self_contained() const;
  // Null if the driver refuses.
  cuda::GraphExec instantiate() const;

  Addresses addresses;
  cuda::Graph graph;
  std::vector<CUgraphNode> nodes;
};

}  // namespace tensoracle::core
