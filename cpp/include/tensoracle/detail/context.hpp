// One of TensorRT's execution contexts. The core calls it in turn, with its device current.
#pragma once

#include "tensoracle/detail/backend.hpp"
#include "tensoracle/detail/data_type.hpp"

namespace tensoracle::detail {

// Arrays hold every tensor, in the signature's order.
class context {
 public:
  context(std::unique_ptr<nvinfer1::IRuntimeConfig> config, std::unique_ptr<nvinfer1::IExecutionContext> made,
          const std::vector<std::string>& names, size_t input_count)
      : config_(std::move(config)),
        context_(std::move(made)),
        names_(names),
        input_count_(input_count),
        addresses_(names.size()) {
    // A plan's details would otherwise slow each enqueue.
    if (context_->getNvtxVerbosity() == nvinfer1::ProfilingVerbosity::kDETAILED)
      context_->setNvtxVerbosity(nvinfer1::ProfilingVerbosity::kLAYER_NAMES_ONLY);
  }

  void attach(int32_t number, void* activations, void* stream) {
    const complaints errors;
    if (number && !context_->setOptimizationProfileAsync(number, static_cast<cudaStream_t>(stream))) {
      throw errors.explain(TENSORACLE_EXECUTION_FAILED,
                           "TensorRT could not select profile " + std::to_string(number));
    }
    if (activations) context_->setDeviceMemoryV2(activations, context_->getEngine().getDeviceMemorySizeV2());
  }

  void set_shapes(tensoracle_binding* const* tensors) {
    const complaints errors;
    bool accepted = true;
    for (size_t index = 0; accepted && index < input_count_; ++index) {
      const tensoracle_binding& input = *tensors[index];
      accepted = context_->setInputShape(input.name, tensorrt_shape(shape_of(input))) &&
                 (!input.data || context_->setTensorAddress(input.name, input.data));
    }
    if (!accepted || context_->inferShapes(0, nullptr) != 0) {
      std::string listed;
      for (size_t index = 0; index < input_count_; ++index)
        listed += (index ? ", '" : "'") + names_[index] + "' " + shape_text(shape_of(*tensors[index]));
      throw errors.explain(TENSORACLE_INVALID_ARGUMENT,
                           "the network does not accept the input shapes " + listed + " together");
    }
    for (size_t index = input_count_; index < names_.size(); ++index) {
      const dims shape = shape_of(context_->getTensorShape(names_[index].c_str()));
      tensors[index]->rank = static_cast<int32_t>(shape.size());
      std::copy(shape.begin(), shape.end(), tensors[index]->shape);
    }
  }

  // False if TensorRT refuses a stream that is being captured.
  bool enqueue(void* const* addresses, void* stream, bool capturing) {
    const complaints errors;
#ifdef TRT_MAJOR_RTX
    // It allocates while it runs an engine whose tensors are very large, which no graph can hold.
    if (capturing && !context_->isStreamCapturable(static_cast<cudaStream_t>(stream))) return false;
#endif
    bool accepted = true;
    for (size_t index = 0; accepted && index < addresses_.size(); ++index) {
      if (addresses_[index] == addresses[index]) continue;
      accepted = context_->setTensorAddress(names_[index].c_str(), addresses[index]);
      addresses_[index] = accepted ? addresses[index] : nullptr;
    }
    accepted = accepted && context_->enqueueV3(static_cast<cudaStream_t>(stream));
    if (!accepted && !capturing)
      throw errors.explain(TENSORACLE_EXECUTION_FAILED, "TensorRT could not run the engine");
    return accepted;
  }

 private:
  std::unique_ptr<nvinfer1::IRuntimeConfig> config_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
  const std::vector<std::string>& names_;
  const size_t input_count_;
  std::vector<void*> addresses_;
};

}  // namespace tensoracle::detail
