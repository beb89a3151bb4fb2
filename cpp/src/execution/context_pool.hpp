// The backend's execution contexts. Create, use and destroy them with their device current.
#pragma once

#include "execution/activations.hpp"
#include "execution/graphs/capture.hpp"
#include "execution/launch_plan.hpp"
#include "execution/loaded_engine.hpp"

namespace tensoracle::core {

class Context {
 public:
  Context(LoadedEngine& engine, const tensoracle_signature& signature, tensoracle_strategy when);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  void attach(int profile, void* activations, CUstream stream);
  bool is_attached() const { return attached_; }

  // Takes the extent of each input. Gives every tensor's shape, with -1 for a size that depends on the data.
  std::vector<tensoracle_binding> set_shapes(const std::vector<Shape>& extents);

  // The addresses of shape tensors are not used.
  void enqueue(const Addresses& addresses, CUstream stream);
  // Records an enqueue, as Capture::record does.
  std::optional<Capture> capture(const Addresses& addresses, CUstream stream);

  // As `enqueue`, on a stream that someone else is capturing. False if the backend refuses that.
  bool enqueue_captured(const Addresses& addresses, CUstream stream) {
    const int result = call_enqueue(addresses, stream, true);
    if (result != TENSORACLE_NOT_CAPTURABLE) BackendCalls::check(result);
    return result == 0;
  }
  // Whether it has run since its shapes were set. The first enqueue after that cannot be captured.
  bool has_run() const { return !unrun_shapes_; }

  const tensoracle_strategy strategy;
  uint64_t layout = 0;  // the runner's number for the shapes that are set; 0 if there is none
  uint64_t shape_changes = 0;

 private:
  int call_enqueue(const Addresses& addresses, CUstream stream, bool capturing);

  LoadedEngine& engine_;
  const tensoracle_signature& signature_;
  KernelStore* const kernels_;  // null unless new shapes can mean new kernels
  void* handle_ = nullptr;
  bool attached_ = false;
  // TensorRT reads a shape tensor's values again in each enqueue.
  std::vector<std::vector<int64_t>> values_;
  Addresses addresses_;
  std::optional<size_t> unrun_shapes_;
};

// Makes the contexts of one execution. They all use its activation memory.
class ContextPool {
 public:
  ContextPool(std::shared_ptr<LoadedEngine> loaded, std::shared_ptr<const tensoracle_signature> tensors,
              Activations memory, ContextPolicy chosen);

  // Makes the first context now, so that compiling kernels, and any failure, happen here and not in a call.
  // Throws for an output whose shape depends on the data.
  void make_first();

  // Readies that context for its first call too, if only one profile can ask for it. TensorRT-RTX loads its
  // kernels then. Call it before the activation memory is in use.
  void attach_first();

  std::unique_ptr<Context> take(tensoracle_strategy strategy, int profile);

  StreamOrder& order() const { return activations.queue->order; }

  const std::shared_ptr<LoadedEngine> engine;
  const std::shared_ptr<const tensoracle_signature> signature;
  const Activations activations;
  const ContextPolicy policy;

 private:
  // Whether it would compile nothing, while a call in a bucket would need another context.
  bool first_may_go_unused() const;
  std::unique_ptr<Context> make(tensoracle_strategy strategy);
  void attach(Context& context, int profile);

  std::unique_ptr<Context> spare_;
};

}  // namespace tensoracle::core
