#include "execution/runner.hpp"

#include "execution/checked_context.hpp"
#include "execution/graphs/dependent_launches.hpp"
#include "execution/padding_proof.hpp"

namespace tensoracle::core {
namespace {

constexpr size_t kMaxKnownShapes = 1024;

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus capture;
  TENSORACLE_CUDA(cuStreamIsCapturing, stream, &capture);
  return capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

// TensorRT reads a shape tensor on the host, so one that is on the GPU must be waited for.
Shape read_values(const TensorSpec& tensor, tensoracle_binding binding, CUstream stream) {
  if (shape_of(binding) != tensor.shape) {
    fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(tensor.name), " has shape ",
         format_shape(shape_of(binding)), "; this engine accepts only ", format_shape(tensor.shape), ".");
  }
  std::vector<char> copy(bit_count(tensor.shape, tensor.dtype).value_or(0) / 8);
  if (!binding.on_host && binding.data && !copy.empty()) {
    TENSORACLE_CUDA(cuStreamSynchronize, stream);
    TENSORACLE_CUDA(cuMemcpyAsync, cuda::address(copy.data()), cuda::address(binding.data), copy.size(),
                    stream);
    TENSORACLE_CUDA(cuStreamSynchronize, stream);
    binding.data = copy.data();
  }
  return values_of(binding, tensor);
}

}  // namespace

Runner::Runner(ContextPool& contexts, bool cuda_graphs, bool move_graphs)
    : contexts_(contexts),
      signature_(*contexts.signature),
      order_(contexts.order()),
      cuda_graphs_(cuda_graphs),
      move_graphs_(move_graphs),
      staging_(signature_),
      state_(signature_),
      cold_(profiles_by_size(signature_.profiles)),
      extents_(signature_.input_count) {}

Runner::~Runner() {
  guard(nullptr, [&] { order_.wait_on_host(); });
}

void Runner::pad_with(const Json& values) {
  padding_.emplace(signature_, values, [&](int profile, const std::vector<Shape>& extents) {
    return general_context(profile).set_shapes(extents);
  });
  require_harmless_padding(contexts_.engine, contexts_.signature, padding_->padded_axes(),
                           padding_->values());
}

void Runner::begin_sample() {
  checks_shapes_ = false;
  end_started_call();
  order_.wait_on_host();
  known_.clear();
}

Context& Runner::general_context(int profile) {
  const ContextPolicy& policy = contexts_.policy;
  std::unique_ptr<Context>& context = general_[profile];
  // The new context is made first: that waits for the work of the old one.
  if (!context || (policy.max_shape_changes && context->shape_changes >= policy.max_shape_changes))
    context = contexts_.take(policy.general, profile);
  return *context;
}

Runner::KnownShapes& Runner::find_shapes() {
  if (const auto known = known_.find(extents_); known != known_.end()) return known->second;
  if (known_.size() >= kMaxKnownShapes) {
    for (auto item = known_.begin(); item != known_.end();)
      item = item->second.dedicated ? std::next(item) : known_.erase(item);
  }
  const int profile = signature_.select_profile(extents_);
  const bool bucket = is_bucket(signature_.profiles, profile);
  // A bucket has no other shapes, so its one context is dedicated.
  std::unique_ptr<Context> own = bucket ? contexts_.take(contexts_.policy.recurring, profile) : nullptr;
  Context& context = bucket ? *own : general_context(profile);
  KnownShapes shapes{Layout(signature_, extents_, profile, context.set_shapes(extents_)), ++shapes_seen_,
                     bucket};
  context.layout = shapes.id;
  if (bucket) shapes.dedicated = dedicate(own);
  return known_.emplace(extents_, std::move(shapes)).first->second;
}

bool Runner::read_extents(const tensoracle_binding* bindings, CUstream stream) {
  for (size_t index = 0; index < signature_.input_count; ++index) {
    const TensorSpec& tensor = signature_.tensors[index];
    const tensoracle_binding& input = bindings[index];
    if (tensor.state && !input.data) continue;
    check_dtype(tensor, input);
    if (tensor.shape_tensor) {
      extents_[index] = read_values(tensor, input, stream);
    } else {
      check_rank(input);
      extents_[index].assign(input.shape, input.shape + input.rank);
    }
  }
  return padding_ && padding_->raise(extents_);
}

Runner::Call Runner::read_call(const tensoracle_binding* bindings, CUstream stream) {
  if (is_capturing(stream)) return read_captured_call(bindings, stream);
  end_started_call();
  const bool padded = read_extents(bindings, stream);
  state_.complete(extents_, bindings);
  KnownShapes& shapes = find_shapes();
  return {shapes, padded ? padding_->cut(shapes.layout) : shapes.layout};
}

const Layout& Runner::prepare(const tensoracle_binding* bindings, CUstream stream) {
  return read_call(bindings, stream).given;
}

bool Runner::make_room_for_context() {
  size_t dedicated = 0;
  KnownShapes* idlest = nullptr;
  for (auto& [extents, shapes] : known_) {
    if (!shapes.dedicated || shapes.bucket || shapes.in_callers_graph) continue;
    ++dedicated;
    if (!idlest || shapes.last_use < idlest->last_use) idlest = &shapes;
  }
  if (dedicated < std::max(kMaxDedicatedContexts, signature_.profiles.size())) return true;
  if (calls_ - idlest->last_use < kIdleCallsToGiveWay) return false;
  order_.wait_on_host();
  idlest->dedicated.reset();
  idlest->uses = 0;
  return true;
}

// It takes the context, unless it fails.
std::unique_ptr<Runner::DedicatedContext> Runner::dedicate(std::unique_ptr<Context>& context) {
  if (cuda_graphs_ && !capture_stream_) capture_stream_ = cuda::make_stream();
  const auto record = [this, own = context.get()](const Addresses& addresses) {
    ++captures_;
    std::optional<Capture> capture = own->capture(addresses, capture_stream_.get());
    // The driver removes no edge from a graph that allocates.
    if (capture && contexts_.engine->has_idle_edges && capture->self_contained())
      make_idle_edges_ordinary(capture->graph.get());
    return capture;
  };
  return std::unique_ptr<DedicatedContext>(
      new DedicatedContext{std::move(context), GraphCache(record, contexts_.engine->has_plugins)});
}

// Unless it has one, a dedicated context would gain nothing, or there is no room.
void Runner::give_own_context(KnownShapes& shapes) {
  const ContextPolicy& policy = contexts_.policy;
  if (shapes.dedicated || !(cuda_graphs_ || policy.specializes())) return;
  if (!make_room_for_context()) {
    shapes.uses = 0;
    shapes.streak = 0;
    return;
  }
  std::unique_ptr<Context>& general = general_[shapes.layout.profile];
  // A dedicated context would keep for good what the general context has gathered from its changes of shape.
  const bool reusable = general && !policy.specializes() &&
                        (!policy.max_shape_changes || general->shape_changes <= kUsesForContext);
  std::unique_ptr<Context> fresh =
      reusable ? nullptr : contexts_.take(policy.recurring, shapes.layout.profile);
  shapes.dedicated = dedicate(reusable ? general : fresh);
}

void Runner::promote_if_due(KnownShapes& shapes) {
  shapes.streak = shapes.last_use + 1 == calls_ ? shapes.streak + 1 : 1;
  shapes.last_use = calls_;
  ++shapes.uses;
  if (deserves_context(shapes.streak, shapes.uses)) give_own_context(shapes);
}

Context& Runner::shaped_context(KnownShapes& shapes) {
  Context& context = shapes.dedicated ? *shapes.dedicated->context : general_context(shapes.layout.profile);
  if (context.layout != shapes.id) {
    context.set_shapes(shapes.layout.extents);
    context.layout = shapes.id;
  }
  if (shapes.checked != context.strategy && checks_shapes_) {
    check_context(contexts_, context, shapes.layout);
    shapes.checked = context.strategy;
  }
  return context;
}

void Runner::place(const Layout& layout, const tensoracle_binding* bindings, bool all_staged) {
  staging_.place(layout, bindings, all_staged);
  state_.place(layout, staging_.addresses());
}

// Null for a plain enqueue.
CUgraphExec Runner::choose_graph(const Call& call, const tensoracle_binding* bindings) {
  KnownShapes& shapes = call.shapes;
  if (!cuda_graphs_ || !shapes.dedicated) return nullptr;
  GraphCache& graphs = shapes.dedicated->graphs;
  const Addresses& addresses = staging_.addresses();
  CUgraphExec graph = graphs.find(addresses, calls_);
  LaunchFacts facts;
  facts.has_graph = graph != nullptr;
  facts.steady = call.padded() || !state_.empty();
  facts.warm = shapes.dedicated->warm;
  facts.bytes = shapes.layout.staging_size;
  if (!graph && !graphs.movable()) {
    facts.recurs = graphs.recurs(addresses);
    facts.has_room = graphs.has_room(calls_);
  }
  while (true) {
    facts.replayable = graphs.usable();
    facts.movable = graphs.movable() != nullptr;
    facts.may_try_moving = move_graphs_ && !graphs.tried_movable();
    facts.nodes = graphs.nodes();
    switch (plan_launch(facts)) {
      case Launch::enqueue:
        return nullptr;
      case Launch::replay:
        return graph;
      case Launch::capture:
        return graphs.capture(addresses, calls_);
      case Launch::move:
        graph = graphs.movable()->move_to(addresses);
        ++moved_replays_;
        return graph;
      case Launch::stage:
        staging_.place(shapes.layout, bindings, true);
        graph = graphs.find(addresses, calls_);
        staged_replays_ += graph != nullptr;
        return graph ? graph : graphs.capture(addresses, calls_);
      case Launch::try_moving:
        if (!graphs.try_movable(staging_.trial_placements(), staging_.movable_sizes())) return nullptr;
        break;
      case Launch::examine:
        if (!graphs.examine(addresses)) return nullptr;
        break;
    }
  }
}

bool Runner::launch(const tensoracle_binding* bindings, CUstream requested) {
  const Call call = read_call(bindings, requested);
  KnownShapes& shapes = call.shapes;
  call.given.check(signature_, bindings);
  if (call.captured) {
    launch_into_capture(call, bindings, requested);
    return false;
  }
  ++calls_;
  promote_if_due(shapes);
  Context& context = shaped_context(shapes);
  // With state, the other tensors are copied so that two graphs at most serve every step.
  place(shapes.layout, bindings, call.padded() || !state_.empty());
  if (call.padded()) staging_.pad(call.given, *padding_);
  const CUgraphExec graph = choose_graph(call, bindings);

  // On the default stream TensorRT would wait for the whole device.
  const bool detour = !graph && StreamOrder::is_default(requested);
  const CUstream on = detour ? order_.own() : requested;
  order_.enter(requested);
  if (detour) order_.enter(on);
  try {
    staging_.copy_in(on);
    state_.copy_in(shapes.layout, bindings, on);
    if (graph) {
      ++replays_;
      TENSORACLE_CUDA(cuGraphLaunch, graph, on);
    } else {
      ++enqueues_;
      context.enqueue(staging_.addresses(), on);
      if (shapes.dedicated) shapes.dedicated->warm = true;
    }
    staging_.copy_out(on);
    state_.copy_out(shapes.layout, bindings, on);
    state_.advance(shapes.layout);
    if (staging_.uses_host()) {
      TENSORACLE_CUDA(cuStreamSynchronize, on);
      order_.settle();
      staging_.deliver_to_host();
    } else {
      if (detour) order_.enter(requested);
      order_.leave();
    }
  } catch (...) {
    // The caller is about to free what the work above may still be using.
    TENSORACLE_CUDA_FUNCTION(cuStreamSynchronize)(on);
    order_.settle();
    throw;
  }
  return graph != nullptr;
}

Json Runner::statistics() const {
  size_t graphs = 0, contexts = 0;
  for (const auto& [profile, context] : general_) contexts += context != nullptr;
  for (const auto& [extents, shapes] : known_) {
    if (!shapes.dedicated) continue;
    ++contexts;
    graphs += shapes.dedicated->graphs.size();
  }
  return {{"enqueues", enqueues_},
          {"replays", replays_},
          {"moved_replays", moved_replays_},
          {"staged_replays", staged_replays_},
          {"captures", captures_},
          {"graphs", graphs},
          {"contexts", contexts}};
}

}  // namespace tensoracle::core
