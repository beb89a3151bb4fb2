// One sequence of calls to an engine: its parts, the turns that threads take, and its end.
#pragma once

#include "execution/raw_level.hpp"
#include "execution/runner.hpp"

namespace tensoracle::core {

class Execution : public std::enable_shared_from_this<Execution> {
 public:
  // What closing frees.
  struct Parts {
    Parts(ContextPool pool, bool cuda_graphs, bool move_graphs)
        : contexts(std::move(pool)), raw(contexts), runner(contexts, cuda_graphs, move_graphs) {}

    ContextPool contexts;
    RawLevel raw;
    Runner runner;  // last, so that it waits for the GPU before anything is freed
  };

  // One call. It has the execution to itself, with the device current. Throws if the execution is closed.
  class Turn {
   public:
    // Unless it `waits` for other threads' calls, it may be false, and must then not be used.
    explicit Turn(Execution& execution, bool waits = true);
    ~Turn();
    explicit operator bool() const { return lock_.owns_lock(); }
    Parts* operator->() const { return execution_.parts_.get(); }

   private:
    Execution& execution_;
    const CallScope call_;
    const cuda::ContextScope device_;
    std::unique_lock<std::mutex> lock_;
  };

  // Create it with its device current, and close it before letting go of it.
  Execution(ContextPool contexts, bool cuda_graphs, bool move_graphs);
  // Parts that could not be torn down, as in a forked child, are left alone.
  ~Execution() { static_cast<void>(parts_.release()); }

  // As tensoracle_execution_prepare and tensoracle_execution_launch.
  void prepare(tensoracle_binding* bindings, size_t count, void* stream);
  void launch(const tensoracle_binding* bindings, size_t count, void* stream);
  // As tensoracle_execution_start, tensoracle_execution_wait and tensoracle_execution_collect.
  bool start(tensoracle_binding* bindings, size_t count);
  bool wait(double seconds) const;
  void collect(const tensoracle_binding* bindings, size_t count);

  size_t warm_up();

  void check_open() const;
  bool take_save_reminder();
  void save_kernels();
  void close() noexcept;

  CUstream stream() const { return queue_->order.own(); }
  const std::shared_ptr<const tensoracle_signature> signature;

 private:
  const tensoracle_binding* read_bindings(const tensoracle_binding* bindings, size_t count);
  const tensoracle_binding* read_inputs(const tensoracle_binding* bindings, size_t count);
  void write_outputs(tensoracle_binding* bindings, const Layout& layout) const;

  const std::weak_ptr<LoadedEngine> engine_;
  const CUcontext cuda_context_;
  const std::shared_ptr<CallQueue> queue_;
  std::unique_ptr<Parts> parts_;
  std::vector<tensoracle_binding> bindings_;  // kept between calls so that a call allocates nothing
  std::atomic<bool> closed_{false}, save_reminder_{false};
};

// Runs the entry's samples in each way that the execution may launch them. Throws for a wrong answer.
void check_samples(const tensoracle_entry& entry, Execution& execution);

}  // namespace tensoracle::core
