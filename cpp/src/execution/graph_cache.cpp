#include "execution/graph_cache.hpp"

#include <algorithm>
#include <string_view>

#include "abi/log.hpp"

namespace tensoracle::core {
namespace {

constexpr uint64_t kIdleCalls = 512;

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

// Null if the capture failed. The stream has left capture mode either way.
cuda::Graph record(CUstream stream, const std::function<bool()>& enqueue) {
  // Relaxed, so that other threads, and TensorRT's own allocations on this one, go on undisturbed.
  TENSORACLE_CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  const bool enqueued = enqueue();
  CUgraph raw = nullptr;
  const CUresult result = TENSORACLE_CUDA_FUNCTION(cuStreamEndCapture)(stream, &raw);
  cuda::Graph graph(raw);
  return enqueued && result == CUDA_SUCCESS ? std::move(graph) : nullptr;
}

}  // namespace

CUgraphExec GraphCache::find(const Addresses& addresses, uint64_t now) {
  for (Captured& captured : graphs_) {
    if (captured.addresses != addresses) continue;
    captured.last_use = now;
    return captured.graph.get();
  }
  return nullptr;
}

bool GraphCache::recurs(const Addresses& addresses) {
  const size_t hash = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(addresses.data()), addresses.size() * sizeof(void*)});
  const bool seen = std::find(recent_.begin(), recent_.end(), hash) != recent_.end();
  recent_[next_recent_++ % recent_.size()] = hash;
  return seen;
}

bool GraphCache::has_room(uint64_t now) const {
  // The last place is kept for the graph on the staging buffers, which serves any addresses.
  const auto busy = std::count_if(graphs_.begin(), graphs_.end(),
                                  [&](const Captured& item) { return now - item.last_use < kIdleCalls; });
  return static_cast<size_t>(busy) + 1 < kCapacity;
}

CUgraphExec GraphCache::capture(const Addresses& addresses, uint64_t now, CUstream stream,
                                const std::function<bool()>& enqueue) {
  usable_ = false;
  const cuda::Graph graph = record(stream, enqueue);
  std::vector<CUgraphNode> nodes;
  if (graph) {
    TENSORACLE_CUDA(cuGraphGetNodes, graph.get(), nullptr, &nodes_);
    nodes.resize(nodes_);
    if (nodes_) TENSORACLE_CUDA(cuGraphGetNodes, graph.get(), nodes.data(), &nodes_);
  }
  CUgraphExec executable = nullptr;
  if (!graph || !std::all_of(nodes.begin(), nodes.end(), is_self_contained) ||
      TENSORACLE_CUDA_FUNCTION(cuGraphInstantiateWithFlags)(&executable, graph.get(), 0) != CUDA_SUCCESS) {
    log_info("the engine cannot be replayed as a CUDA graph at this shape; it is enqueued on each call");
    return nullptr;
  }
  usable_ = true;
  Captured captured{addresses, cuda::GraphExec(executable), now};
  if (graphs_.size() < kCapacity) return graphs_.emplace_back(std::move(captured)).graph.get();
  // The driver keeps a graph that is still running until it has finished.
  *std::min_element(graphs_.begin(), graphs_.end(), [](const Captured& a, const Captured& b) {
    return a.last_use < b.last_use;
  }) = std::move(captured);
  return executable;
}

}  // namespace tensoracle::core
