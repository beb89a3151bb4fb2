#include "execution/graphs/graph_cache.hpp"

#include <algorithm>
#include <string_view>

#include "abi/log.hpp"
#include "execution/graphs/graph_image.hpp"

namespace tensoracle::core {
namespace {

constexpr uint64_t kIdleCalls = 512;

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

void GraphCache::give_up(const char* why) {
  failures_ = kMaxFailures;
  log_info("the engine is enqueued on each call at this shape, not replayed as a CUDA graph: ", why);
}

void GraphCache::note_failure() {
  if (++failures_ == kMaxFailures) give_up("it cannot be captured");
}

std::optional<Capture> GraphCache::record_once(const Addresses& addresses) {
  std::optional<Capture> capture;
  try {
    capture = recorder_(addresses);
  } catch (const Error& failure) {
    // The backend's own failure, such as Ctrl-C, says nothing about graphs.
    if (failure.status != TENSORACLE_CALLBACK_FAILED) note_failure();
    throw;
  }
  if (!capture) {
    note_failure();
  } else if (!capture->self_contained()) {
    give_up("its graph would use host memory or host code");
    capture.reset();
  }
  return capture;
}

// A kernel that is given a new seed or count on each enqueue would keep the captured one for ever. So the
// first capture is made twice.
std::optional<Capture> GraphCache::record(const Addresses& addresses) {
  const std::optional<Capture> first = nodes_ ? std::nullopt : record_once(addresses);
  if (!nodes_ && !first) return std::nullopt;
  std::optional<Capture> capture = record_once(addresses);
  if (!capture || nodes_) return capture;
  const std::optional<GraphImage> one = image_of(*first), other = image_of(*capture);
  if (one && other ? one->nodes != other->nodes : distrust_) {
    give_up(one && other ? "two captures at the same addresses differ"
                         : "its kernels' arguments cannot be read");
    return std::nullopt;
  }
  nodes_ = capture->nodes.size();
  return capture;
}

bool GraphCache::try_movable(const std::vector<Addresses>& placements, const std::vector<size_t>& sizes) {
  std::vector<Capture> captures;
  for (const Addresses& addresses : placements) {
    std::optional<Capture> capture = record(addresses);
    if (!capture) return false;
    captures.push_back(std::move(*capture));
  }
  tried_movable_ = true;
  movable_ = MovableGraph::from(std::move(captures), sizes);
  return true;
}

CUgraphExec GraphCache::capture(const Addresses& addresses, uint64_t now) {
  const std::optional<Capture> capture = record(addresses);
  if (!capture) return nullptr;
  Captured captured{addresses, capture->instantiate(), now};
  const CUgraphExec executable = captured.graph.get();
  if (!executable) {
    note_failure();
    return nullptr;
  }
  failures_ = 0;
  if (graphs_.size() < kCapacity) return graphs_.emplace_back(std::move(captured)).graph.get();
  // The driver keeps a graph that is still running until it has finished.
  *std::min_element(graphs_.begin(), graphs_.end(), [](const Captured& a, const Captured& b) {
    return a.last_use < b.last_use;
  }) = std::move(captured);
  return executable;
}

}  // namespace tensoracle::core
