#include "execution/graphs/capture.hpp"

#include <algorithm>

namespace tensoracle::core {
namespace {

// A node that reads host memory or runs host code would see the context's state at replay, not at capture.
bool is_self_contained(CUgraphNode node) {
  CUgraphNodeType type;
  TENSORACLE_CUDA(cuGraphNodeGetType, node, &type);
  if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    CUDA_MEMCPY3D copy;
    TENSORACLE_CUDA(cuGraphMemcpyNodeGetParams, node, &copy);
    return copy.srcMemoryType == CU_MEMORYTYPE_DEVICE && copy.dstMemoryType == CU_MEMORYTYPE_DEVICE;
  }
  return type == CU_GRAPH_NODE_TYPE_KERNEL || type == CU_GRAPH_NODE_TYPE_MEMSET ||
         type == CU_GRAPH_NODE_TYPE_EMPTY;
}

}  // namespace

std::optional<Capture> Capture::record(const Addresses& addresses, CUstream stream, const Enqueue& enqueue) {
  Capture capture{addresses, nullptr, {}};
  const auto end = [&] {
    CUgraph raw = nullptr;
    const CUresult result = TENSORACLE_CUDA_FUNCTION(cuStreamEndCapture)(stream, &raw);
    capture.graph.reset(raw);
    return result == CUDA_SUCCESS;
  };
  // Relaxed, so that other threads, and TensorRT's own allocations on this one, go on undisturbed.
  TENSORACLE_CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  bool enqueued = false;
  try {
    enqueued = enqueue();
  } catch (...) {
    end();
    throw;
  }
  if (!end() || !enqueued) return std::nullopt;
  size_t count = 0;
  TENSORACLE_CUDA(cuGraphGetNodes, capture.graph.get(), nullptr, &count);
  capture.nodes.resize(count);
  if (count) TENSORACLE_CUDA(cuGraphGetNodes, capture.graph.get(), capture.nodes.data(), &count);
  return capture;
}

bool Capture::self_contained() const { return std::all_of(nodes.begin(), nodes.end(), is_self_contained); }

cuda::GraphExec Capture::instantiate() const {
  CUgraphExec executable = nullptr;
  const CUresult result = TENSORACLE_CUDA_FUNCTION(cuGraphInstantiateWithFlags)(&executable, graph.get(), 0);
  return cuda::GraphExec(result == CUDA_SUCCESS ? executable : nullptr);
}

}  // namespace tensoracle::core
