#include "execution/context_pool.hpp"

#include <algorithm>
#include <cstring>

#include "execution/graphs/capture_lock.hpp"
#include "signature/varying_axes.hpp"

namespace tensoracle::core {
namespace {

void store_values(const Shape& values, tensoracle_dtype dtype, std::vector<int64_t>& memory) {
  // An empty tensor needs an address too.
  memory.resize(values.size() + 1);
  const std::vector<int32_t> narrow(values.begin(), values.end());
  if (dtype == TENSORACLE_INT64) {
    std::copy(values.begin(), values.end(), memory.begin());
  } else if (!narrow.empty()) {
    std::memcpy(memory.data(), narrow.data(), narrow.size() * sizeof(int32_t));
  }
}

}  // namespace

Context::Context(LoadedEngine& engine, const tensoracle_signature& signature, tensoracle_strategy when)
    : strategy(when),
      engine_(engine),
      signature_(signature),
      kernels_(engine.kernels && signature.ranged() ? &*engine.kernels : nullptr),
      values_(signature.input_count) {
  engine_.backend->call(engine_.backend->table.create_context, strategy, &handle_);
}

Context::~Context() {
  BackendCalls& backend = *engine_.backend;
  const auto turn = backend.turn();
  const CaptureLock no_capture;
  backend.table.destroy_context(backend.table.user, handle_);
  // It may have compiled some in the background.
  if (kernels_ && attached_ && strategy == TENSORACLE_STRATEGY_LAZY) kernels_->note_change();
}

void Context::attach(int profile, void* activations, CUstream stream) {
  engine_.backend->call(engine_.backend->table.attach, handle_, profile, activations, stream);
  attached_ = true;
}

std::vector<tensoracle_binding> Context::set_shapes(const std::vector<Shape>& extents) {
  layout = 0;
  ++shape_changes;
  std::vector<tensoracle_binding> tensors(signature_.tensors.size());
  std::vector<tensoracle_binding*> pointers;
  std::string spelling = text(strategy);
  for (size_t index = 0; index < tensors.size(); ++index) {
    const TensorSpec& tensor = signature_.tensors[index];
    describe_binding(tensors[index], tensor,
                     tensor.input && !tensor.shape_tensor ? extents[index] : tensor.shape);
    pointers.push_back(&tensors[index]);
    if (tensor.input) spelling += format_shape(extents[index]);
    if (!tensor.shape_tensor) continue;
    store_values(extents[index], tensor.dtype, values_[index]);
    tensors[index].data = values_[index].data();
    tensors[index].on_host = 1;
  }
  engine_.backend->call(engine_.backend->table.set_shapes, handle_, pointers.data());
  unrun_shapes_ = std::hash<std::string>()(spelling);
  return tensors;
}

int Context::call_enqueue(const Addresses& addresses, CUstream stream, bool capturing) {
  addresses_ = addresses;
  for (size_t index = 0; index < values_.size(); ++index) {
    if (!values_[index].empty()) addresses_[index] = values_[index].data();
  }
  BackendCalls& backend = *engine_.backend;
  const auto turn = backend.turn();
  return backend.table.enqueue(backend.table.user, handle_, addresses_.data(), stream, capturing);
}

void Context::enqueue(const Addresses& addresses, CUstream stream) {
  BackendCalls::check(call_enqueue(addresses, stream, false));
  if (kernels_ && unrun_shapes_) kernels_->note_shapes(*unrun_shapes_);
  unrun_shapes_.reset();
}

std::optional<Capture> Context::capture(const Addresses& addresses, CUstream stream) {
  const auto turn = engine_.backend->turn();
  const CaptureLock alone;
  return Capture::record(addresses, stream, [&] { return enqueue_captured(addresses, stream); });
}

ContextPool::ContextPool(std::shared_ptr<LoadedEngine> loaded,
                         std::shared_ptr<const tensoracle_signature> tensors, Activations memory,
                         ContextPolicy chosen)
    : engine(std::move(loaded)),
      signature(std::move(tensors)),
      activations(std::move(memory)),
      policy(chosen) {}

std::unique_ptr<Context> ContextPool::make(tensoracle_strategy strategy) {
  auto context = std::make_unique<Context>(*engine, *signature, strategy);
  if (engine->kernels) engine->kernels->note_context();
  return context;
}

bool ContextPool::first_may_go_unused() const {
  if (!engine->kernels || !engine->kernels->began_with_own() || policy.general == policy.recurring)
    return false;
  for (size_t profile = 0; profile < signature->profiles.size(); ++profile) {
    if (is_bucket(signature->profiles, profile)) return true;
  }
  return false;
}

void ContextPool::make_first() {
  if (first_may_go_unused()) return;
  spare_ = make(policy.general);
  std::vector<Shape> usual;
  for (size_t index = 0; index < signature->input_count; ++index)
    usual.push_back(signature->profiles.front().at(signature->tensors[index].name).opt);
  for (const tensoracle_binding& tensor : spare_->set_shapes(usual)) {
    const bool unknown = !bit_count(shape_of(tensor), tensor.dtype);
    check_runnable({{"tensors", {{{"name", tensor.name}, {"input", false}, {"data_dependent", unknown}}}}});
  }
}

void ContextPool::attach(Context& context, int profile) {
  context.attach(profile, activations.memory->data(), order().own());
  TENSORACLE_CUDA(cuStreamSynchronize, order().own());
}

void ContextPool::attach_first() {
  if (!spare_ || signature->profiles.size() != 1) return;
  if (policy.general == policy.recurring || !is_bucket(signature->profiles, 0)) attach(*spare_, 0);
}

std::unique_ptr<Context> ContextPool::take(tensoracle_strategy strategy, int profile) {
  // A new context may prepare the activation memory, which earlier calls may still be using.
  order().wait_on_host();
  std::unique_ptr<Context> context =
      spare_ && spare_->strategy == strategy ? std::move(spare_) : make(strategy);
  if (!context->is_attached()) attach(*context, profile);
  return context;
}

}  // namespace tensoracle::core
