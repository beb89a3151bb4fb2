// The CUDA graphs of one execution context at one shape, by the addresses that they were captured with.
#pragma once

#include <array>
#include <vector>

#include "execution/graphs/movable_graph.hpp"

namespace tensoracle::core {

class GraphCache {
 public:
  static constexpr size_t kCapacity = 8;

  using Recorder = std::function<std::optional<Capture>(const Addresses&)>;

  // With `distrust`, an enqueue whose kernels cannot be read, and so not compared, is never replayed.
  GraphCache(Recorder recorder, bool distrust) : recorder_(std::move(recorder)), distrust_(distrust) {}

  // Null if there is none. `now` counts calls.
  CUgraphExec find(const Addresses& addresses, uint64_t now);

  // Notes the addresses, and says whether they were seen a short while ago.
  bool recurs(const Addresses& addresses);

  // Whether a graph can be added without evicting one that is in use. That keeps a caller who cycles through
  // more buffers than fit from paying for a capture on every call.
  bool has_room(uint64_t now) const;

  // These three record enqueues; nothing runs. Each gives false or null if a capture failed.
  //
  // Learns whether a replay would equal an enqueue, and how many nodes it has.
  bool examine(const Addresses& addresses) { return record(addresses).has_value(); }
  // Keeps a graph for these addresses.
  CUgraphExec capture(const Addresses& addresses, uint64_t now);
  // Captures at each of the placements, and keeps one graph for all addresses if they show how to move it.
  bool try_movable(const std::vector<Addresses>& placements, const std::vector<size_t>& sizes);

  bool tried_movable() const { return tried_movable_; }
  MovableGraph* movable() const { return movable_.get(); }
  bool usable() const { return failures_ < kMaxFailures; }
  size_t size() const { return graphs_.size() + (movable_ != nullptr); }
  // Nothing before the first capture.
  std::optional<size_t> nodes() const { return nodes_; }

 private:
  // A device-wide wait on any thread spoils a capture, so one failure does not show that the engine forbids
  // it.
  static constexpr int kMaxFailures = 3;

  struct Captured {
    Addresses addresses;
    cuda::GraphExec graph;
    uint64_t last_use;
  };

  std::optional<Capture> record_once(const Addresses& addresses);
  std::optional<Capture> record(const Addresses& addresses);
  void note_failure();
  void give_up(const char* why);

  const Recorder recorder_;
  const bool distrust_;
  std::vector<Captured> graphs_;
  std::unique_ptr<MovableGraph> movable_;
  std::array<size_t, 8> recent_{};
  size_t next_recent_ = 0;
  std::optional<size_t> nodes_;
  int failures_ = 0;
  bool tried_movable_ = false;
};

}  // namespace tensoracle::core
