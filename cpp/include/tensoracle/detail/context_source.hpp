// The contexts of one execution: which kind each use gets, and the core's runner that borrows them.
#pragma once

#include "tensoracle/callback.hpp"
#include "tensoracle/detail/context.hpp"

namespace tensoracle {

// When TensorRT-RTX compiles kernels for a particular shape. TensorRT ignores it.
enum class specialization {
  automatic,  // run: for shapes that recur. enqueue: in the background.
  eager,      // at each new shape, before it runs. Choose it if you capture enqueue in a graph.
  never
};

struct execution_options {
  tensoracle::specialization specialization = tensoracle::specialization::automatic;
  bool cuda_graphs = true;  // whether run replays recurring calls as CUDA graphs
};

namespace detail {

// Create, use and destroy it with its device current.
class context_source {
 public:
  context_source(std::shared_ptr<loaded_engine> engine, const execution_options& options)
      : loaded(std::move(engine)), device(loaded->device) {
    if (is_rtx && loaded->ranged()) {
      const bool automatic = options.specialization == specialization::automatic;
      general_ = options.specialization == specialization::eager ? strategy::eager : strategy::none;
      recurring_ = automatic ? strategy::eager : general_;
      raw_ = automatic ? strategy::lazy : general_;
    }
    call(tensoracle_entry_check_runnable, loaded->stored.get());
    signature = make_signature(loaded->describe());
    for (size_t index = 0; index < loaded->names.size(); ++index) {
      tensors.push_back(make_binding(loaded->names[index]));
      call(tensoracle_signature_get, signature.get(), index, &tensors.back());
    }
    // The first context is made now, so that compiling kernels, and any failure, happen here and not in a
    // call.
    spare_ = std::make_unique<context>(*loaded, general_);
    refuse_data_dependent_outputs();
    create_runner(options.cuda_graphs);
  }

  ~context_source() {
    raw_contexts_.clear();
    runner.reset();
    spare_.reset();
    try {
      if (compiled_for_shapes_) loaded->kernels->save();
    } catch (const std::exception& failure) {
      tensoracle_log(TENSORACLE_LOG_WARNING, failure.what());
    }
  }

  size_t index_of(const std::string& name) const {
    return result_of<size_t>(tensoracle_signature_find, signature.get(), name.c_str());
  }

  context& for_raw_level(int32_t number) {
    std::unique_ptr<context>& slot = raw_contexts_[number];
    if (slot) return *slot;
    void* stream = tensoracle_runner_stream(runner.get());
    std::unique_ptr<context> made = take(raw_, number, tensoracle_runner_workspace(runner.get()), stream);
    if (number) call(tensoracle_gpu_synchronize, stream);
    return *(slot = std::move(made));
  }

  const std::shared_ptr<loaded_engine> loaded;
  const int device;
  owned<tensoracle_signature, tensoracle_signature_destroy> signature;
  std::vector<tensoracle_binding> tensors;  // as the engine declares them
  callback_barrier barrier;
  owned<tensoracle_runner, tensoracle_runner_destroy> runner;

 private:
  static decltype(signature) make_signature(const json& description) {
    return decltype(signature)(
        result_of<tensoracle_signature*>(tensoracle_signature_create, description.c_str()));
  }

  void refuse_data_dependent_outputs() {
    std::vector<tensoracle_binding> shapes = tensors;
    for (const auto& [name, bounds] : loaded->profiles.front())
      shapes[index_of(name)] = make_binding(name, bounds.opt);
    spare_->set_shapes(shapes.data());
    const auto unknown = [](const tensoracle_binding& each) { return varies(each); };
    if (std::any_of(shapes.begin(), shapes.end(), unknown)) make_signature(loaded->describe(shapes));
  }

  std::unique_ptr<context> take(strategy when, int32_t number, void* workspace, void* stream) {
    std::unique_ptr<context> made = spare_ && spare_->specialization == when
                                        ? std::move(spare_)
                                        : std::make_unique<context>(*loaded, when);
    made->attach(number, workspace, stream);
    compiled_for_shapes_ = loaded->ranged();
    return made;
  }

  void create_runner(bool cuda_graphs) {
    tensoracle_context_callbacks callbacks{};
    callbacks.struct_size = sizeof callbacks;
    callbacks.user = this;
    callbacks.create = [](void* user, int32_t number, int32_t specialized, void* workspace, void* stream,
                          void** made) {
      auto& self = *static_cast<context_source*>(user);
      return self.barrier.run([&] {
        *made = self.take(specialized ? self.recurring_ : self.general_, number, workspace, stream).release();
      });
    };
    callbacks.destroy = [](void*, void* lent) { delete static_cast<context*>(lent); };
    callbacks.set_shapes = [](void* user, void* lent, tensoracle_binding* bindings) {
      return static_cast<context_source*>(user)->barrier.run(
          [&] { static_cast<context*>(lent)->set_shapes(bindings); });
    };
    callbacks.enqueue = [](void* user, void* lent, void* const* addresses, void* stream, int32_t capturing) {
      callback_barrier discarded;
      return (capturing ? discarded : static_cast<context_source*>(user)->barrier).run([&] {
        static_cast<context*>(lent)->enqueue(addresses, stream);
      });
    };
    tensoracle_runner_options options{};
    options.struct_size = sizeof options;
    options.workspace_size = static_cast<uint64_t>(loaded->workspace_size);
    options.device = device;
    options.cuda_graphs = cuda_graphs;
    options.specializes = general_ != recurring_;
    // TensorRT-RTX keeps about 20 KB for each change of shape, so this bounds a context at about 20 MB.
    options.max_shape_changes = is_rtx ? 1024 : 0;
    runner.reset(
        result_of<tensoracle_runner*>(tensoracle_runner_create, signature.get(), &options, &callbacks));
  }

  // For shapes that are new to run, shapes that recur in run, and the raw level.
  strategy general_ = strategy::lazy, recurring_ = strategy::lazy, raw_ = strategy::lazy;
  std::unique_ptr<context> spare_;
  std::map<int32_t, std::unique_ptr<context>> raw_contexts_;
  bool compiled_for_shapes_ = false;
};

}  // namespace detail
}  // namespace tensoracle
