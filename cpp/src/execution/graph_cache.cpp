#include "execution/graph_cache.hpp"

#include <algorithm>
#include <string_view>

#include "abi/log.hpp"

namespace tensoracle::core {
namespace {

constexpr uint64_t kIdleCalls = 512;
constexpr const char* kNotReplayable =
    "the engine cannot be replayed as a CUDA graph at this shape; it is enqueued on each call";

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

void GraphCache::try_movable(const std::vector<Addresses>& placements, const std::vector<size_t>& sizes,
                             CUstream stream, const Enqueue& enqueue) {
  tried_movable_ = true;
  usable_ = false;
  std::vector<Capture> captures;
  for (const Addresses& addresses : placements) {
    std::optional<Capture> capture = Capture::record(addresses, stream, enqueue);
    if (!capture) return log_info(kNotReplayable);
    nodes_ = capture->nodes.size();
    captures.push_back(std::move(*capture));
  }
  usable_ = true;
  movable_ = MovableGraph::from(std::move(captures), sizes);
}

CUgraphExec GraphCache::capture(const Addresses& addresses, uint64_t now, CUstream stream,
                                const Enqueue& enqueue) {
  usable_ = false;
  const std::optional<Capture> capture = Capture::record(addresses, stream, enqueue);
  Captured captured{addresses, capture ? capture->instantiate() : nullptr, now};
  const CUgraphExec executable = captured.graph.get();
  if (!executable) {
    log_info(kNotReplayable);
    return nullptr;
  }
  usable_ = true;
  nodes_ = capture->nodes.size();
  if (graphs_.size() < kCapacity) return graphs_.emplace_back(std::move(captured)).graph.get();
  // The driver keeps a graph that is still running until it has finished.
  *std::min_element(graphs_.begin(), graphs_.end(), [](const Captured& a, const Captured& b) {
    return a.last_use < b.last_use;
  }) = std::move(captured);
  return executable;
}

}  // namespace tensoracle::core
