// The decisions of an execution, as pure functions: which contexts it makes, and how it launches a call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tensoracle/c/engine.h"

namespace tensoracle::core {

struct ContextPolicy {
  // For shapes that are new to a run, shapes that recur in it, and the raw level.
  tensoracle_strategy general, recurring, raw;
  // A context is replaced after this many changes of shape; 0 for never.
  uint32_t max_shape_changes;

  bool specializes() const { return general != recurring; }
};

// `compiles_kernels` is true of TensorRT-RTX. `ranged` says whether any input has a range.
ContextPolicy plan_contexts(int32_t specialization, bool compiles_kernels, bool ranged);

// A graph is valid only while the context that it was captured from keeps its shape. So shapes share one
// general context for each profile until they recur, and then each gets a dedicated context.
// Each bucket has one from its first call. Other shapes have this many, or one for each profile.
inline constexpr size_t kMaxDedicatedContexts = 8;
// A shape gets a dedicated context on its third call in a row, or its sixteenth in all.
inline constexpr uint64_t kStreakForContext = 3, kUsesForContext = 16;
// A dedicated context takes about 100 ms to replace, so only one that has been idle for this many calls gives
// way.
inline constexpr uint64_t kIdleCallsToGiveWay = 1024;

constexpr bool deserves_context(uint64_t streak, uint64_t uses) {
  return streak >= kStreakForContext || uses >= kUsesForContext;
}

// What is known of one call, and of its shape's dedicated context.
struct LaunchFacts {
  bool replayable = false;  // graphs are on, the shape has its context, and no replay has been wrong
  bool has_graph = false;   // for this call's addresses
  bool steady = false;      // all its addresses are the execution's own, as for padding and state
  bool movable = false;     // there is a graph that can be pointed at any addresses
  bool warm = false;        // TensorRT ends setting a shape in the first enqueue, which cannot be captured
  bool recurs = false;      // these addresses were seen a short while ago
  bool has_room = false;    // for one more graph
  bool may_try_moving = false;  // it is allowed, and has not been tried
  std::optional<size_t> nodes;  // of the dedicated context's graphs, once one has been captured
  size_t bytes = 0;             // of all tensors
};

enum class Launch {
  enqueue,
  replay,      // the graph for these addresses
  capture,     // make that graph, and replay it
  move,        // point the movable graph at the tensors
  stage,       // copy the tensors to and from the addresses of one graph
  try_moving,  // find out whether a graph can be moved, and plan again
  examine,     // count a graph's nodes, and plan again
};

Launch plan_launch(const LaunchFacts& facts);

}  // namespace tensoracle::core
