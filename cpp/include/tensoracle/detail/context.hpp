// One of TensorRT's execution contexts, fixed to one profile.
#pragma once

#include "tensoracle/detail/loaded_engine.hpp"

namespace tensoracle::detail {

// Create, use and destroy it with its device current. Arrays hold every tensor, in the signature's order.
class context {
 public:
  context(loaded_engine& loaded, strategy when)
      : specialization(when), loaded_(loaded), addresses_(loaded.names.size()) {
    create();
    try {
      // Seconds of compilation: too much to lose if the process is killed.
      loaded_.kernels->save(/*only_if_new=*/true);
    } catch (...) {
      destroy();
      throw;
    }
  }
  ~context() { destroy(); }

  // Finishes the set-up. The caller waits for `stream` before it uses the context.
  void attach(int32_t number, void* workspace, void* stream) {
    const complaints errors;
    const auto held = loaded_.kernels->lock();
    if (number && !context_->setOptimizationProfileAsync(number, static_cast<cudaStream_t>(stream))) {
      throw errors.explain(TENSORACLE_EXECUTION_FAILED,
                           "TensorRT could not select profile " + std::to_string(number));
    }
    if (workspace) context_->setDeviceMemoryV2(workspace, loaded_.workspace_size);
  }

  // Sets the inputs' shapes, and fills in those of the outputs, with -1 for a size that depends on the data.
  void set_shapes(tensoracle_binding* bindings) {
    const complaints errors;
    const auto held = loaded_.kernels->lock();
    const size_t inputs = loaded_.inputs.size();
    bool accepted = true;
    for (size_t index = 0; accepted && index < inputs; ++index)
      accepted = context_->setInputShape(name(index), tensorrt_shape(shape_of(bindings[index])));
    if (!accepted || context_->inferShapes(0, nullptr) != 0) {
      std::string listed;
      for (size_t index = 0; index < inputs; ++index)
        listed += (index ? ", '" : "'") + loaded_.names[index] + "' " + shape_text(shape_of(bindings[index]));
      throw errors.explain(TENSORACLE_INVALID_ARGUMENT,
                           "the network does not accept the input shapes " + listed + " together");
    }
    for (size_t index = inputs; index < loaded_.names.size(); ++index) {
      const dims shape = shape_of(context_->getTensorShape(name(index)));
      bindings[index].rank = static_cast<int32_t>(shape.size());
      std::copy(shape.begin(), shape.end(), bindings[index].shape);
    }
  }

  void enqueue(void* const* addresses, void* stream) {
    const complaints errors;
    const auto held = loaded_.kernels->lock();
    bool accepted = true;
    for (size_t index = 0; accepted && index < addresses_.size(); ++index) {
      if (addresses_[index] == addresses[index]) continue;
      accepted = context_->setTensorAddress(name(index), addresses[index]);
      addresses_[index] = accepted ? addresses[index] : nullptr;
    }
    if (!accepted || !context_->enqueueV3(static_cast<cudaStream_t>(stream)))
      throw errors.explain(TENSORACLE_EXECUTION_FAILED, "TensorRT could not run the engine");
  }

  const strategy specialization;

 private:
  const char* name(size_t index) const { return loaded_.names[index].c_str(); }

  void create() {
    const complaints errors;
    const auto held = loaded_.kernels->lock();
    std::unique_ptr<nvinfer1::IRuntimeConfig> config(loaded_.engine->createRuntimeConfig());
    if (config) {
      config->setExecutionContextAllocationStrategy(
          nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED);
      loaded_.kernels->configure(*config, specialization);
      context_.reset(loaded_.engine->createExecutionContext(config.get()));
    }
    if (!context_)
      throw errors.explain(TENSORACLE_EXECUTION_FAILED, "TensorRT could not create an execution context");
    config_ = std::move(config);
  }

  void destroy() {
    const auto held = loaded_.kernels->lock();
    context_.reset();
    config_.reset();
  }

  loaded_engine& loaded_;
  std::unique_ptr<nvinfer1::IRuntimeConfig> config_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
  std::vector<void*> addresses_;
};

}  // namespace tensoracle::detail
