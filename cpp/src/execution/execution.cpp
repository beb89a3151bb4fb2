#include "execution/execution.hpp"

#include <chrono>

#include "abi/structs.hpp"
#include "execution/graphs/capture_lock.hpp"

namespace tensoracle::core {

Execution::Execution(ContextPool contexts, bool cuda_graphs, bool move_graphs)
    : signature(contexts.signature),
      engine_(contexts.engine),
      cuda_context_(contexts.engine->cuda_context),
      queue_(contexts.activations.queue),
      parts_(std::make_unique<Parts>(std::move(contexts), cuda_graphs, move_graphs)) {}

void Execution::check_open() const {
  if (closed_) throw Error(TENSORACLE_BAD_STATE, "this execution is closed", "closed");
  // It throws in a forked child.
  cuda::initialize();
}

Execution::Turn::Turn(Execution& execution, bool waits)
    : execution_(execution), device_(execution.cuda_context_) {
  CallQueue& queue = *execution.queue_;
  execution.check_open();
  CaptureLock::refuse_if_held();
  if (queue.holder == std::this_thread::get_id()) {
    throw Error(
        TENSORACLE_BAD_STATE,
        "this thread is in the middle of a call to this execution, or to one that shares its activation "
        "memory. A signal handler or a finaliser may only close it.",
        "busy");
  }
  lock_ = waits ? std::unique_lock(queue.mutex) : std::unique_lock(queue.mutex, std::try_to_lock);
  if (!lock_) return;
  execution.check_open();
  if (execution.parts_->contexts.engine->spoiled) {
    throw Error(TENSORACLE_BAD_STATE,
                "a refit of this engine failed halfway; refit it again, or open another", "spoiled");
  }
  queue.holder.store(std::this_thread::get_id(), std::memory_order_relaxed);
}

Execution::Turn::~Turn() {
  if (!lock_) return;
  std::optional<KernelStore>& kernels = execution_.parts_->contexts.engine->kernels;
  if (kernels && kernels->take_reminder()) execution_.save_reminder_ = true;
  execution_.queue_->holder.store({}, std::memory_order_relaxed);
}

const tensoracle_binding* Execution::read_bindings(const tensoracle_binding* bindings, size_t count) {
  if (const size_t expected = signature->tensors.size(); count != expected)
    fail(TENSORACLE_INVALID_ARGUMENT, count, " bindings were given; this engine has ", expected, " tensors");
  read_structs(bindings, count, "bindings", bindings_);
  return bindings_.data();
}

// The outputs are only written, so their struct_size need not be set.
const tensoracle_binding* Execution::read_inputs(const tensoracle_binding* bindings, size_t count) {
  if (count != signature->tensors.size()) read_bindings(bindings, count);
  read_structs(bindings, signature->input_count, "bindings", bindings_);
  return bindings_.data();
}

void Execution::write_outputs(tensoracle_binding* bindings, const Layout& layout) const {
  for (size_t index = signature->input_count; index < layout.tensors.size(); ++index) {
    tensoracle_binding* output = element(bindings, index, "bindings");
    std::memcpy(output, bindings, sizeof(size_t));
    write_struct(output, "bindings", layout.tensors[index]);
  }
}

void Execution::prepare(tensoracle_binding* bindings, size_t count, void* stream) {
  const Turn turn(*this);
  write_outputs(bindings, turn->runner.prepare(read_inputs(bindings, count), static_cast<CUstream>(stream)));
}

void Execution::launch(const tensoracle_binding* bindings, size_t count, void* stream) {
  const Turn turn(*this);
  turn->runner.launch(read_bindings(bindings, count), static_cast<CUstream>(stream));
}

bool Execution::start(tensoracle_binding* bindings, size_t count) {
  const Turn turn(*this, false);
  const Layout* const layout = turn ? turn->runner.start(read_inputs(bindings, count)) : nullptr;
  if (layout) write_outputs(bindings, *layout);
  return layout != nullptr;
}

// It takes no turn, so that it holds up no other call.
bool Execution::wait(double seconds) const {
  check_open();
  const cuda::ContextScope device(cuda_context_);
  const auto began = std::chrono::steady_clock::now();
  CUresult result;
  do {
    result = TENSORACLE_CUDA_FUNCTION(cuStreamQuery)(stream());
  } while (result == CUDA_ERROR_NOT_READY &&
           std::chrono::steady_clock::now() - began < std::chrono::duration<double>(seconds));
  if (result != CUDA_ERROR_NOT_READY) cuda::check(result, "cuStreamQuery");
  return result == CUDA_SUCCESS;
}

void Execution::collect(const tensoracle_binding* bindings, size_t count) {
  const Turn turn(*this);
  turn->runner.collect(read_bindings(bindings, count));
}

size_t Execution::warm_up() {
  const Turn turn(*this);
  const size_t left = turn->runner.warm_up_next();
  std::optional<KernelStore>& kernels = turn->contexts.engine->kernels;
  if (!left && kernels) kernels->save();
  return left;
}

bool Execution::take_save_reminder() {
  return save_reminder_.load(std::memory_order_relaxed) && save_reminder_.exchange(false);
}

// It takes no turn, so that the execution goes on replaying meanwhile.
void Execution::save_kernels() {
  const CallScope call;
  const cuda::ContextScope device(cuda_context_);
  const std::shared_ptr<LoadedEngine> engine = engine_.lock();
  if (engine && engine->kernels) engine->kernels->save_changes();
}

void Execution::close() noexcept {
  closed_ = true;
  guard(nullptr, [&] {
    tear_down(cuda_context_, [self = shared_from_this()] {
      const std::shared_ptr<LoadedEngine> engine = self->engine_.lock();
      {
        CallQueue& queue = *self->queue_;
        const std::lock_guard lock(queue.mutex);
        if (!self->parts_) return;
        queue.holder = std::this_thread::get_id();
        self->parts_.reset();
        queue.holder = std::thread::id();
      }
      if (engine->kernels) engine->kernels->save_changes();
    });
  });
}

}  // namespace tensoracle::core
