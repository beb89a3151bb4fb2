#include "execution/runner.hpp"

#include <algorithm>
#include <cstring>

#include "cuda/device.hpp"
#include "platform/threads.hpp"

using namespace tensoracle::core;

namespace {

constexpr size_t kAlignment = 256;  // what TensorRT asks of a tensor's address
constexpr size_t kMaxLayouts = 1024, kMaxLanes = 8;
// A shape gets a lane on its third call in a row, or its sixteenth in all.
constexpr uint64_t kStreakForLane = 3, kUsesForLane = 16;
// A lane takes about 100 ms to replace, so only one that has been idle for this many calls gives way.
constexpr uint64_t kLaneIdleCalls = 1024;
// Copying through the staging buffers pays if it saves enough launches: each takes about as long as moving
// 256 KiB.
constexpr size_t kNodesWorthStaging = 8, kStagedBytesPerNode = 256 << 10, kMaxStagedBytes = 32 << 20;

void check_callback(int result) {
  if (result != 0) fail(TENSORACLE_CALLBACK_FAILED, "an execution context failed");
}

void check_dtype(const TensorSpec& tensor, const tensoracle_binding& binding) {
  if (binding.dtype == tensor.dtype) return;
  const char* found = tensoracle_dtype_name(binding.dtype);
  fail(TENSORACLE_INVALID_ARGUMENT, tensor.input ? "input " : "output ", quote(tensor.name), " is ",
       found ? found : "of an unknown type", "; this engine ", tensor.input ? "takes " : "gives ",
       tensoracle_dtype_name(tensor.dtype), ". Convert it first.");
}

void refuse_capture(CUstream stream) {
  CUstreamCaptureStatus capture;
  TENSORACLE_CUDA(cuStreamIsCapturing, stream, &capture);
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    fail(TENSORACLE_BAD_STATE,
         "the stream is being captured, and run manages graphs of its own. Use enqueue in your own graph.");
  }
}

// One core cannot fill the memory bus, and a large batch of images would spend more time here than on the
// GPU.
void copy_on_host(void* destination, const void* source, size_t size) {
  constexpr size_t kPiece = 1 << 20, kThreads = 4;
  if (size < 3 * kPiece) return void(std::memcpy(destination, source, size));
  parallel_for((size + kPiece - 1) / kPiece, std::min<unsigned>(kThreads, available_cores()),
               [&](size_t piece) {
                 const size_t offset = piece * kPiece;
                 std::memcpy(static_cast<char*>(destination) + offset,
                             static_cast<const char*>(source) + offset, std::min(kPiece, size - offset));
               });
}

}  // namespace

tensoracle_runner::tensoracle_runner(const tensoracle_signature& engine,
                                     const tensoracle_runner_options& options,
                                     const tensoracle_context_callbacks& callbacks)
    : signature(engine),
      device(options.device),
      cuda_context(cuda::primary_context(device)),
      callbacks_(callbacks),
      cuda_graphs_(options.cuda_graphs),
      specializes_(options.specializes),
      max_shape_changes_(options.max_shape_changes),
      workspace_(cuda::Buffer::Place::device),
      staging_(cuda::Buffer::Place::device),
      pinned_(cuda::Buffer::Place::pinned),
      addresses_(engine.tensors.size()) {
  workspace_.reserve(options.workspace_size);
}

tensoracle_runner::~tensoracle_runner() {
  guard(nullptr, [&] { order_.wait_on_host(); });
}

std::unique_ptr<tensoracle_runner::Context> tensoracle_runner::make_context(int profile, bool specialized) {
  std::unique_ptr<Context> context(new Context{callbacks_});
  // A new context may prepare the workspace, which earlier calls may still be using.
  order_.wait_on_host();
  check_callback(
      callbacks_.create(callbacks_.user, profile, specialized, workspace(), stream(), &context->handle));
  TENSORACLE_CUDA(cuStreamSynchronize, stream());
  return context;
}

tensoracle_runner::Context& tensoracle_runner::general_context(int profile) {
  std::unique_ptr<Context>& context = general_[profile];
  // The new context is made first: that waits for the work of the old one.
  if (!context || (max_shape_changes_ && context->shape_changes >= max_shape_changes_))
    context = make_context(profile, false);
  return *context;
}

void tensoracle_runner::set_shapes(Context& context, Layout& layout) {
  if (context.layout == layout.id) return;
  context.layout = 0;
  ++context.shape_changes;
  check_callback(callbacks_.set_shapes(callbacks_.user, context.handle, layout.tensors.data()));
  context.layout = layout.id;
}

tensoracle_runner::Layout tensoracle_runner::make_layout(const tensoracle_binding* bindings) {
  Layout layout;
  layout.id = ++layouts_made_;
  layout.tensors.resize(signature.tensors.size());
  std::vector<Shape> shapes;
  for (size_t index = 0; index < signature.input_count; ++index) shapes.push_back(shape_of(bindings[index]));
  layout.profile = signature.select_profile(shapes);
  for (size_t index = 0; index < layout.tensors.size(); ++index) {
    const TensorSpec& tensor = signature.tensors[index];
    describe_binding(layout.tensors[index], tensor, tensor.input ? shapes[index] : tensor.shape);
  }
  set_shapes(general_context(layout.profile), layout);
  for (const tensoracle_binding& tensor : layout.tensors) {
    const std::optional<uint64_t> bits = bit_count(shape_of(tensor), tensor.dtype);
    if (!bits)
      fail(TENSORACLE_EXECUTION_FAILED, "the shape of ", quote(tensor.name),
           " does not follow from the inputs' shapes");
    layout.sizes.push_back((*bits + 7) / 8);
    layout.offsets.push_back(layout.staging_size);
    // An empty tensor needs an address too.
    layout.staging_size +=
        (std::max<size_t>(layout.sizes.back(), 1) + kAlignment - 1) / kAlignment * kAlignment;
  }
  return layout;
}

tensoracle_runner::Layout& tensoracle_runner::layout_for(const tensoracle_binding* bindings) {
  key_.clear();
  for (size_t index = 0; index < signature.input_count; ++index) {
    const tensoracle_binding& input = sized(bindings + index, "binding");
    check_dtype(signature.tensors[index], input);
    if (input.rank < 0 || input.rank > TENSORACLE_MAX_RANK) shape_of(input);
    key_.push_back(input.rank);
    key_.insert(key_.end(), input.shape, input.shape + input.rank);
  }
  if (const auto known = layouts_.find(key_); known != layouts_.end()) return known->second;
  if (layouts_.size() >= kMaxLayouts) {
    for (auto item = layouts_.begin(); item != layouts_.end();)
      item = item->second.lane ? std::next(item) : layouts_.erase(item);
  }
  return layouts_.emplace(key_, make_layout(bindings)).first->second;
}

void tensoracle_runner::prepare(tensoracle_binding* bindings, CUstream requested) {
  refuse_capture(requested);
  const Layout& layout = layout_for(bindings);
  std::copy(layout.tensors.begin() + static_cast<ptrdiff_t>(signature.input_count), layout.tensors.end(),
            bindings + signature.input_count);
}

void tensoracle_runner::check_outputs(const Layout& layout, const tensoracle_binding* bindings) const {
  for (size_t index = 0; index < layout.tensors.size(); ++index) {
    const tensoracle_binding &given = sized(bindings + index, "binding"), &expected = layout.tensors[index];
    if (!given.data && layout.sizes[index])
      fail(TENSORACLE_INVALID_ARGUMENT, "tensor ", quote(expected.name), " has no data");
    if (index < signature.input_count) continue;
    check_dtype(signature.tensors[index], given);
    if (given.rank != expected.rank || !std::equal(given.shape, given.shape + given.rank, expected.shape)) {
      fail(TENSORACLE_INVALID_ARGUMENT, "output ", quote(expected.name), " has shape ",
           format_shape(shape_of(given)), "; these inputs give ", format_shape(shape_of(expected)));
    }
    for (size_t other = 0; other < index && layout.sizes[index]; ++other) {
      const CUdeviceptr start = cuda::address(given.data), other_start = cuda::address(bindings[other].data);
      if (layout.sizes[other] && start < other_start + layout.sizes[other] &&
          other_start < start + layout.sizes[index]) {
        fail(TENSORACLE_INVALID_ARGUMENT, "output ", quote(expected.name), " shares memory with ",
             quote(layout.tensors[other].name), "; give it memory of its own");
      }
    }
  }
}

void tensoracle_runner::promote_if_due(Layout& layout) {
  layout.streak = layout.last_use + 1 == calls_ ? layout.streak + 1 : 1;
  layout.last_use = calls_;
  ++layout.uses;
  if (layout.lane || !(cuda_graphs_ || specializes_) ||
      (layout.streak < kStreakForLane && layout.uses < kUsesForLane))
    return;
  size_t lanes = 0;
  Layout* idlest = nullptr;
  for (auto& [key, other] : layouts_) {
    if (other.lane && (++lanes == 1 || other.last_use < idlest->last_use)) idlest = &other;
  }
  if (lanes == kMaxLanes) {
    layout.uses = layout.streak = 0;
    if (calls_ - idlest->last_use < kLaneIdleCalls) return;
    order_.wait_on_host();
    idlest->lane.reset();
    idlest->uses = 0;
  }
  auto lane = std::make_unique<Lane>();
  std::unique_ptr<Context>& general = general_[layout.profile];
  // A lane would keep for good what the general context has gathered from its changes of shape.
  const bool reusable =
      general && !specializes_ && (!max_shape_changes_ || general->shape_changes <= kUsesForLane);
  lane->context = reusable ? std::move(general) : make_context(layout.profile, true);
  layout.lane = std::move(lane);
}

// Chooses each tensor's address, and says whether any tensor is on the host.
bool tensoracle_runner::place(const Layout& layout, const tensoracle_binding* bindings, bool all_staged) {
  bool on_host = false;
  for (size_t index = 0; index < addresses_.size(); ++index) {
    const tensoracle_binding& tensor = bindings[index];
    const bool staged = all_staged || tensor.on_host || layout.sizes[index] == 0 ||
                        cuda::address(tensor.data) % kAlignment != 0;
    addresses_[index] = staged ? staging_.reserve(layout.staging_size) + layout.offsets[index] : tensor.data;
    on_host = on_host || tensor.on_host;
  }
  return on_host;
}

// Two placements in the staging buffer, and the call's own. Between the first two, each tensor moves by a
// distance of its own, which tells the tensors apart and changes every alignment above the required one.
std::vector<Addresses> tensoracle_runner::trial_placements(const Layout& layout) {
  std::vector<Addresses> placements(3, addresses_);
  char* const base = staging_.reserve(layout.staging_size + 2 * addresses_.size() * kAlignment);
  for (size_t index = 0; index < addresses_.size(); ++index) {
    placements[0][index] = base + layout.offsets[index];
    placements[1][index] = base + layout.offsets[index] + (2 * index + 1) * kAlignment;
  }
  return placements;
}

// One graph serves a caller whose addresses never repeat: it is moved to the tensors, or failing that, the
// tensors are moved to the staging buffers.
CUgraphExec tensoracle_runner::choose_graph(Layout& layout, const tensoracle_binding* bindings) {
  if (!cuda_graphs_ || !layout.lane || !layout.lane->graphs.usable()) return nullptr;
  GraphCache& graphs = layout.lane->graphs;
  if (const CUgraphExec graph = graphs.find(addresses_, calls_)) return graph;
  const auto moved = [&] { return ++moved_replays_, graphs.movable()->move_to(addresses_); };
  if (graphs.movable()) return moved();
  const bool recurs = graphs.recurs(addresses_);
  if (!layout.lane->warm) return nullptr;
  const Enqueue enqueue = [&](const Addresses& addresses) {
    ++captures_;
    return callbacks_.enqueue(callbacks_.user, layout.lane->context->handle, addresses.data(), stream(), 1) ==
           0;
  };
  if (recurs && graphs.has_room(calls_)) return graphs.capture(addresses_, calls_, stream(), enqueue);
  if (layout.staging_size > kMaxStagedBytes) return nullptr;
  if (!graphs.tried_movable()) {
    graphs.try_movable(trial_placements(layout), layout.sizes, stream(), enqueue);
    if (graphs.movable()) return moved();
  }
  const size_t nodes = graphs.nodes();
  if (!graphs.usable() || nodes < kNodesWorthStaging || layout.staging_size > nodes * kStagedBytesPerNode)
    return nullptr;
  place(layout, bindings, true);
  if (const CUgraphExec graph = graphs.find(addresses_, calls_)) return ++staged_replays_, graph;
  return graphs.capture(addresses_, calls_, stream(), enqueue);
}

// Moves the inputs into, or the outputs out of, the staging buffers. Neighbouring host tensors travel in one
// copy.
void tensoracle_runner::copy(const Layout& layout, const tensoracle_binding* bindings, bool inputs,
                             CUstream on) {
  const size_t end = inputs ? signature.input_count : addresses_.size();
  for (size_t index = inputs ? 0 : signature.input_count; index < end; ++index) {
    if (addresses_[index] == bindings[index].data || layout.sizes[index] == 0) continue;
    const size_t first = index;
    void *staged = addresses_[index], *outside = bindings[index].data;
    if (bindings[index].on_host) {
      outside = pinned_.data() + layout.offsets[index];
      while (index + 1 < end && bindings[index + 1].on_host) ++index;
    }
    const size_t size = layout.offsets[index] - layout.offsets[first] + layout.sizes[index];
    TENSORACLE_CUDA(cuMemcpyAsync, cuda::address(inputs ? staged : outside),
                    cuda::address(inputs ? outside : staged), size, on);
  }
}

void tensoracle_runner::launch(const tensoracle_binding* bindings, CUstream requested) {
  refuse_capture(requested);
  Layout& layout = layout_for(bindings);
  check_outputs(layout, bindings);
  ++calls_;
  promote_if_due(layout);
  Context& context = layout.lane ? *layout.lane->context : general_context(layout.profile);
  set_shapes(context, layout);
  const bool on_host = place(layout, bindings, false);
  const CUgraphExec graph = choose_graph(layout, bindings);

  // On the default stream TensorRT would wait for the whole device.
  const bool detour = !graph && StreamOrder::is_default(requested);
  const CUstream on = detour ? stream() : requested;
  order_.enter(requested);
  if (detour) order_.enter(on);
  const auto exchange_host_tensors = [&](bool inputs) {
    for (size_t index = 0; index < addresses_.size(); ++index) {
      if (!bindings[index].on_host || signature.tensors[index].input != inputs || layout.sizes[index] == 0)
        continue;
      void *pinned = pinned_.data() + layout.offsets[index], *own = bindings[index].data;
      copy_on_host(inputs ? pinned : own, inputs ? own : pinned, layout.sizes[index]);
    }
  };
  try {
    if (on_host) {
      pinned_.reserve(layout.staging_size);
      exchange_host_tensors(true);
    }
    copy(layout, bindings, true, on);
    if (graph) {
      ++replays_;
      TENSORACLE_CUDA(cuGraphLaunch, graph, on);
    } else {
      ++enqueues_;
      check_callback(callbacks_.enqueue(callbacks_.user, context.handle, addresses_.data(), on, 0));
      if (layout.lane) layout.lane->warm = true;
    }
    copy(layout, bindings, false, on);
  } catch (...) {
    // The caller is about to free what the copies above may still be reading.
    TENSORACLE_CUDA_FUNCTION(cuStreamSynchronize)(on);
    order_.settle();
    throw;
  }
  if (on_host) {
    order_.settle();
    TENSORACLE_CUDA(cuStreamSynchronize, on);
    exchange_host_tensors(false);
  } else {
    detour ? order_.enter(requested) : order_.leave();
  }
}

Json tensoracle_runner::statistics() const {
  size_t graphs = 0, contexts = 0;
  for (const auto& [profile, context] : general_) contexts += context != nullptr;
  for (const auto& [key, layout] : layouts_) {
    if (layout.lane) ++contexts, graphs += layout.lane->graphs.size();
  }
  return {{"enqueues", enqueues_},
          {"replays", replays_},
          {"moved_replays", moved_replays_},
          {"staged_replays", staged_replays_},
          {"captures", captures_},
          {"graphs", graphs},
          {"contexts", contexts}};
}
