// Runs an engine as fast as each call allows. It gathers the facts that launch_plan.hpp decides by, and acts.
#pragma once

#include <map>

#include "execution/context_pool.hpp"
#include "execution/graphs/graph_cache.hpp"
#include "execution/staging.hpp"

namespace tensoracle::core {

// For one thread at a time, with its device current. `bindings` holds every tensor, in the signature's order.
class Runner {
 public:
  Runner(ContextPool& contexts, bool cuda_graphs, bool move_graphs);
  // Waits for the launches.
  ~Runner();

  // Checks the inputs, and gives every tensor's shape.
  const Layout& prepare(const tensoracle_binding* bindings, CUstream stream);
  // Says whether the call was a replay.
  bool launch(const tensoracle_binding* bindings, CUstream stream);
  // Starts afresh, with no shape known and no graph.
  void forget_shapes();

  Json statistics() const;

 private:
  struct Lane {
    std::unique_ptr<Context> context;
    GraphCache graphs;
    bool warm = false;
  };

  // One set of input shapes that has been seen.
  struct KnownShapes {
    Layout layout;
    uint64_t id, uses = 0, streak = 0, last_use = 0;
    std::unique_ptr<Lane> lane = nullptr;
  };

  KnownShapes& shapes_of(const tensoracle_binding* bindings, CUstream stream);
  KnownShapes& add_shapes();
  Context& general_context(int profile);
  bool make_room_for_lane();
  void promote_if_due(KnownShapes& shapes);
  CUgraphExec choose_graph(KnownShapes& shapes, const tensoracle_binding* bindings);

  ContextPool& contexts_;
  const tensoracle_signature& signature_;
  StreamOrder& order_;
  const bool cuda_graphs_, move_graphs_;
  // Not the order's stream: other threads may be waiting on that one, which would spoil a capture.
  cuda::Stream capture_stream_;
  Staging staging_;
  std::map<int, std::unique_ptr<Context>> general_;
  std::map<std::vector<Shape>, KnownShapes> known_;

  std::vector<Shape> extents_;  // kept between calls so that a call allocates nothing
  uint64_t calls_ = 0, shapes_seen_ = 0, enqueues_ = 0, captures_ = 0;
  uint64_t replays_ = 0, moved_replays_ = 0, staged_replays_ = 0;
};

}  // namespace tensoracle::core
