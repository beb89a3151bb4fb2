// A call on host memory in two halves, for a caller that must not wait between them.
#include <algorithm>

#include "execution/runner.hpp"

namespace tensoracle::core {

const Layout* Runner::start(const tensoracle_binding* inputs) {
  const tensoracle_binding* const end = inputs + signature_.input_count;
  const auto is_on_host = [](const tensoracle_binding& input) { return input.on_host && input.data; };
  if (!state_.empty() || unfinished_ || !std::all_of(inputs, end, is_on_host)) return nullptr;
  const CUstream stream = order_.own();
  const bool padded = read_extents(inputs, stream);
  const auto known = known_.find(extents_);
  if (known == known_.end() || !known->second.dedicated || !known->second.dedicated->warm) return nullptr;
  KnownShapes& shapes = known->second;
  const Layout& given = padded ? padding_->cut(shapes.layout) : shapes.layout;

  started_bindings_ = given.tensors;
  for (size_t index = 0; index < started_bindings_.size(); ++index) {
    started_bindings_[index].data = index < signature_.input_count ? inputs[index].data : nullptr;
    started_bindings_[index].on_host = 1;
  }
  place(shapes.layout, started_bindings_.data(), true);
  if (padded) staging_.pad(given, *padding_);
  GraphCache& graphs = shapes.dedicated->graphs;
  CUgraphExec graph = graphs.find(staging_.addresses(), calls_);
  if (!graphs.usable() || !(graph || graphs.movable())) return nullptr;
  if (!graph) {
    graph = graphs.movable()->move_to(staging_.addresses());
    ++moved_replays_;
  }
  shapes.last_use = ++calls_;
  ++replays_;

  order_.enter(stream);
  unfinished_ = true;
  staging_.copy_in(stream);
  TENSORACLE_CUDA(cuGraphLaunch, graph, stream);
  staging_.copy_out(stream);
  order_.leave();
  return started_ = &given;
}

void Runner::collect(const tensoracle_binding* bindings) {
  if (!started_) {
    fail(TENSORACLE_BAD_STATE,
         "there is no started call to collect: none was started, or another call has come between");
  }
  for (size_t index = signature_.input_count; index < started_bindings_.size(); ++index) {
    if (!bindings[index].on_host) {
      fail(TENSORACLE_INVALID_ARGUMENT, "output ", quote(signature_.tensors[index].name),
           " is on the GPU; a started call is collected into host memory");
    }
  }
  started_->check(signature_, bindings);
  end_started_call();
  std::copy_n(bindings, started_bindings_.size(), started_bindings_.begin());
  staging_.deliver_to_host();
}

// Until the stream has finished, its copies use the staging buffers.
void Runner::end_started_call() {
  started_ = nullptr;
  if (!unfinished_) return;
  TENSORACLE_CUDA(cuStreamSynchronize, order_.own());
  unfinished_ = false;
}

}  // namespace tensoracle::core
