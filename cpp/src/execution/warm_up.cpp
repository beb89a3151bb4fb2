// Does before the first request what would otherwise make one wait: compiling, allocating and capturing.
#include "execution/runner.hpp"

namespace tensoracle::core {

void Runner::run_on_zeros(const Layout& layout, Context& context, DedicatedContext* dedicated) {
  std::vector<tensoracle_binding> bindings = layout.tensors;
  for (tensoracle_binding& binding : bindings) {
    binding.data = nullptr;
    binding.on_host = 1;
  }
  const CUstream stream = order_.own();
  const bool moves = dedicated && cuda_graphs_ && move_graphs_ && state_.empty();
  place(layout, bindings.data(), true);
  // This may grow the staging buffer, so it comes before anything is issued.
  const std::vector<Addresses> placements = moves ? staging_.trial_placements() : std::vector<Addresses>();
  order_.enter(stream);
  state_.reset();
  staging_.clear(stream);
  state_.copy_in(layout, bindings.data(), stream);
  context.enqueue(staging_.addresses(), stream);
  if (dedicated) dedicated->warm = true;
  if (!dedicated || !cuda_graphs_) return;

  GraphCache& graphs = dedicated->graphs;
  if (moves && graphs.usable() && !graphs.tried_movable())
    graphs.try_movable(placements, staging_.movable_sizes());
  // State that has two buffers needs a graph for each way round. A graph's first launch uploads it.
  for (int way = 0; way < (state_.empty() ? 1 : 2) && graphs.usable(); ++way) {
    place(layout, bindings.data(), true);
    const Addresses& addresses = staging_.addresses();
    CUgraphExec graph =
        graphs.movable() ? graphs.movable()->move_to(addresses) : graphs.find(addresses, calls_);
    if (!graph) graph = graphs.capture(addresses, calls_);
    state_.copy_in(layout, bindings.data(), stream);
    if (graph) TENSORACLE_CUDA(cuGraphLaunch, graph, stream);
    state_.advance(layout);
    state_.reset();
  }
}

// The largest comes first, so that the buffers need not grow, and move, under the graphs of the others.
size_t Runner::warm_up_next() {
  end_started_call();
  state_.reset();
  if (cold_.empty()) return 0;
  const int profile = cold_.back();
  extents_ = extents_at(signature_, profile, &ShapeRange::opt);
  if (signature_.select_profile(extents_) == profile) {
    KnownShapes& shapes = find_shapes();
    give_own_context(shapes);
    run_on_zeros(shapes.layout, shaped_context(shapes), shapes.dedicated.get());
  }
  // Shapes that are new to a range go through its general context.
  if (!is_bucket(signature_.profiles, profile) && signature_.ranged()) {
    Context& general = general_context(profile);
    run_on_zeros(Layout(signature_, extents_, profile, general.set_shapes(extents_)), general, nullptr);
  }
  order_.wait_on_host();
  cold_.pop_back();
  return cold_.size();
}

}  // namespace tensoracle::core
