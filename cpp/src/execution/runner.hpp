// Runs an engine as fast as each call allows. It gathers the facts that launch_plan.hpp decides by, and acts.
#pragma once

#include <map>

#include "execution/context_pool.hpp"
#include "execution/graphs/graph_cache.hpp"
#include "execution/staging.hpp"
#include "execution/state.hpp"

namespace tensoracle::core {

// For one thread at a time, with its device current. `bindings` holds every tensor, in the signature's order.
class Runner {
 public:
  Runner(ContextPool& contexts, bool cuda_graphs, bool move_graphs);
  // Waits for the launches.
  ~Runner();

  // From now on, calls between buckets are padded with these values. Throws as Padding does, and if they
  // would reach an answer.
  void pad_with(const Json& values);

  // Checks the inputs, and gives every tensor's shape.
  const Layout& prepare(const tensoracle_binding* bindings, CUstream stream);
  // Says whether the call was a replay.
  bool launch(const tensoracle_binding* bindings, CUstream stream);
  // As tensoracle_execution_start and tensoracle_execution_collect. It gives every tensor's shape, or null.
  const Layout* start(const tensoracle_binding* inputs);
  void collect(const tensoracle_binding* bindings);
  // As tensoracle_execution_warm_up and tensoracle_execution_reset.
  size_t warm_up_next();
  void reset_state() { state_.reset(); }
  // Starts afresh for one of the entry's samples, with no shape known and no graph. The sample is the check
  // of its shapes, so the runner makes no other from then on.
  void begin_sample();

  Json statistics() const;

 private:
  struct DedicatedContext {
    std::unique_ptr<Context> context;
    GraphCache graphs;
    bool warm = false;
  };

  // One set of input shapes that has been seen.
  struct KnownShapes {
    Layout layout;
    uint64_t id;
    bool bucket;
    uint64_t uses = 0, streak = 0, last_use = 0;
    std::unique_ptr<DedicatedContext> dedicated = nullptr;
    std::optional<tensoracle_strategy> checked = {};  // the kernels that have passed the shape checks
    bool in_callers_graph = false;                    // then its context is kept for good
  };

  struct Call {
    KnownShapes& shapes;
    const Layout& given;    // as the caller has the tensors: smaller, if they are padded
    bool captured = false;  // the caller is recording the stream into a CUDA graph

    bool padded() const { return &given != &shapes.layout; }
  };

  // Sets extents_, and says whether it padded them.
  bool read_extents(const tensoracle_binding* bindings, CUstream stream);
  Call read_call(const tensoracle_binding* bindings, CUstream stream);
  Call read_captured_call(const tensoracle_binding* bindings, CUstream stream);
  void launch_into_capture(const Call& call, const tensoracle_binding* bindings, CUstream stream);
  KnownShapes& find_shapes();
  Context& general_context(int profile);
  bool make_room_for_context();
  std::unique_ptr<DedicatedContext> dedicate(std::unique_ptr<Context>& context);
  void give_own_context(KnownShapes& shapes);
  void promote_if_due(KnownShapes& shapes);
  Context& shaped_context(KnownShapes& shapes);
  void place(const Layout& layout, const tensoracle_binding* bindings, bool all_staged);
  CUgraphExec choose_graph(const Call& call, const tensoracle_binding* bindings);
  void run_on_zeros(const Layout& layout, Context& context, DedicatedContext* dedicated);
  void end_started_call();

  ContextPool& contexts_;
  const tensoracle_signature& signature_;
  StreamOrder& order_;
  const bool cuda_graphs_, move_graphs_;
  bool checks_shapes_ = true;
  // Not the order's stream: other threads may be waiting on that one, which would spoil a capture.
  cuda::Stream capture_stream_;
  Staging staging_;
  State state_;
  std::optional<Padding> padding_;
  std::vector<int> cold_;  // the profiles that are yet to be warmed up, largest last
  std::map<int, std::unique_ptr<Context>> general_;
  std::map<std::vector<Shape>, KnownShapes> known_;

  const Layout* started_ = nullptr;  // that of the call to collect
  std::vector<tensoracle_binding> started_bindings_;
  bool unfinished_ = false;  // a started call may still be running, even if it failed

  std::vector<Shape> extents_;  // kept between calls so that a call allocates nothing
  uint64_t calls_ = 0, shapes_seen_ = 0, enqueues_ = 0, captures_ = 0;
  uint64_t replays_ = 0, moved_replays_ = 0, staged_replays_ = 0;
};

}  // namespace tensoracle::core
