#include "execution/launch_plan.hpp"

#include "abi/error.hpp"

namespace tensoracle::core {
namespace {

// Copying through the staging buffers pays if it saves enough launches: each takes about as long as moving
// 256 KiB.
constexpr size_t kNodesWorthStaging = 8, kStagedBytesPerNode = 256 << 10, kMaxStagedBytes = 32 << 20;
// TensorRT-RTX keeps about 20 KB for each change of shape, so this bounds a context at about 20 MB.
constexpr uint32_t kMaxShapeChanges = 1024;

}  // namespace

ContextPolicy plan_contexts(int32_t specialization, bool compiles_kernels, bool ranged) {
  if (specialization < TENSORACLE_SPECIALIZE_AUTO || specialization > TENSORACLE_SPECIALIZE_NEVER)
    fail(TENSORACLE_INVALID_ARGUMENT, "specialization is ", specialization,
         "; use a TENSORACLE_SPECIALIZE value");
  const auto always = [&](tensoracle_strategy strategy) {
    return ContextPolicy{strategy, strategy, strategy, compiles_kernels ? kMaxShapeChanges : 0};
  };
  if (!compiles_kernels || !ranged) return always(TENSORACLE_STRATEGY_LAZY);
  if (specialization == TENSORACLE_SPECIALIZE_EAGER) return always(TENSORACLE_STRATEGY_EAGER);
  if (specialization == TENSORACLE_SPECIALIZE_NEVER) return always(TENSORACLE_STRATEGY_NONE);
  // NONE is the cheapest for a shape that may never return: the others keep up to twice the host memory for
  // it.
  return {TENSORACLE_STRATEGY_NONE, TENSORACLE_STRATEGY_EAGER, TENSORACLE_STRATEGY_LAZY, kMaxShapeChanges};
}

Launch plan_launch(const LaunchFacts& facts) {
  if (!facts.replayable) return Launch::enqueue;
  if (facts.has_graph) return Launch::replay;
  if (facts.movable) return Launch::move;
  if (!facts.warm) return Launch::enqueue;
  if (facts.steady) return Launch::capture;
  if (facts.recurs && facts.has_room) return Launch::capture;
  // Trying to move a graph takes staging buffers too.
  if (facts.bytes > kMaxStagedBytes) return Launch::enqueue;
  if (facts.may_try_moving) return Launch::try_moving;
  if (!facts.nodes) return Launch::examine;
  const bool pays = *facts.nodes >= kNodesWorthStaging && facts.bytes <= *facts.nodes * kStagedBytesPerNode;
  return pays ? Launch::stage : Launch::enqueue;
}

}  // namespace tensoracle::core
