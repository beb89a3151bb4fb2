// Puts a context's kernels for its present shapes through the engine's shape checks.
#pragma once

#include "execution/context_pool.hpp"
#include "execution/layout.hpp"

namespace tensoracle::core {

// `context` is one of `pool`, and is set to `layout`. Runs it once, after the pool's earlier calls, on inputs
// in host memory. If `replayed`, the outputs are those of replaying its CUDA graph.
HostRun run_from_host(ContextPool& pool, Context& context, const Layout& layout,
                      const std::vector<tensoracle_binding>& inputs, bool replayed = false);

// It may run the context so. Throws TENSORACLE_SAMPLE_CHECK_FAILED.
void check_context(ContextPool& pool, Context& context, const Layout& layout);

// The same for every kind of kernel that the raw level may use. It runs them in memory of its own, since the
// caller's work may still be using the pool's.
void check_raw_shapes(ContextPool& pool, const std::vector<Shape>& extents, int profile);

}  // namespace tensoracle::core
