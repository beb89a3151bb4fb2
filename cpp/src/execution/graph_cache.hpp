// The CUDA graphs of one execution context at one shape, by the addresses that they were captured with.
#pragma once

#include <array>
#include <vector>

#include "execution/movable_graph.hpp"

namespace tensoracle::core {

class GraphCache {
 public:
  static constexpr size_t kCapacity = 8;

  // Null if there is none. `now` counts calls.
  CUgraphExec find(const Addresses& addresses, uint64_t now);

  // Notes the addresses, and says whether they were seen a short while ago.
  bool recurs(const Addresses& addresses);

  // Whether a graph can be added without evicting one that is in use. That keeps a caller who cycles through
  // more buffers than fit from paying for a capture on every call.
  bool has_room(uint64_t now) const;

  // Records what `enqueue` issues to `stream`; nothing runs. Null if it cannot be replayed safely, and from
  // then on usable() is false.
  CUgraphExec capture(const Addresses& addresses, uint64_t now, CUstream stream, const Enqueue& enqueue);

  // Captures at each of the placements, and keeps one graph for all addresses if they show how to move it.
  void try_movable(const std::vector<Addresses>& placements, const std::vector<size_t>& sizes,
                   CUstream stream, const Enqueue& enqueue);
  bool tried_movable() const { return tried_movable_; }
  MovableGraph* movable() const { return movable_.get(); }

  bool usable() const { return usable_; }
  size_t size() const { return graphs_.size() + (movable_ != nullptr); }
  // The nodes of the last graph; 0 before the first.
  size_t nodes() const { return nodes_; }

 private:
  struct Captured {
    Addresses addresses;
    cuda::GraphExec graph;
    uint64_t last_use;
  };

  std::vector<Captured> graphs_;
  std::unique_ptr<MovableGraph> movable_;
  std::array<size_t, 8> recent_{};
  size_t next_recent_ = 0, nodes_ = 0;
  bool usable_ = true;  // false during a capture, so that one which throws is not tried on every call
  bool tried_movable_ = false;
};

}  // namespace tensoracle::core
