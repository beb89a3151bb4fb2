#include "execution/execution.hpp"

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

Execution::Turn::Turn(Execution& execution) : execution_(execution), device_(execution.cuda_context_) {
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
  lock_ = std::unique_lock(queue.mutex);
  execution.check_open();
  if (execution.parts_->contexts.engine->spoiled) {
    throw Error(TENSORACLE_BAD_STATE,
                "a refit of this engine failed halfway; refit it again, or open another", "spoiled");
  }
  queue.holder.store(std::this_thread::get_id(), std::memory_order_relaxed);
}

Execution::Turn::~Turn() {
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

void Execution::prepare(tensoracle_binding* bindings, size_t count, void* stream) {
  const Turn turn(*this);
  const size_t inputs = signature->input_count;
  if (count != signature->tensors.size()) read_bindings(bindings, count);
  // The outputs are only written, so their struct_size need not be set.
  read_structs(bindings, inputs, "bindings", bindings_);
  const Layout& layout = turn->runner.prepare(bindings_.data(), static_cast<CUstream>(stream));
  for (size_t index = inputs; index < count; ++index) {
    tensoracle_binding* output = element(bindings, index, "bindings");
    std::memcpy(output, bindings, sizeof(size_t));
    write_struct(output, "bindings", layout.tensors[index]);
  }
}

void Execution::launch(const tensoracle_binding* bindings, size_t count, void* stream) {
  const Turn turn(*this);
  turn->runner.launch(read_bindings(bindings, count), static_cast<CUstream>(stream));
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
