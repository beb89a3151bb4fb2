// The CUDA graphs of one execution context at one shape, by the addresses that they were captured with.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "cuda/resources.hpp"

namespace tensoracle::core {

using Addresses = std::vector<void*>;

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
  CUgraphExec capture(const Addresses& addresses, uint64_t now, CUstream stream,
                      const std::function<bool()>& enqueue);

  bool usable() const { return usable_; }
  size_t size() const { return graphs_.size(); }
  // The nodes of the last graph; 0 before the first.
  size_t nodes() const { return nodes_; }

 private:
  struct Captured {
    Addresses addresses;
    cuda::GraphExec graph;
    uint64_t last_use;
  };

  std::vector<Captured> graphs_;
  std::array<size_t, 8> recent_{};
  size_t next_recent_ = 0, nodes_ = 0;
  bool usable_ = true;
};

}  // namespace tensoracle::core
