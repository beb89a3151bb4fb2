// Constants for a network. TensorRT reads a constant's memory only when it builds, after the graph function
// has returned, so an nvinfer1::Weights that points to a local variable dangles. These cannot.
#pragma once

#include <NvInfer.h>

#include <deque>

#include "tensoracle/detail/data_type.hpp"
#include "tensoracle/weights.hpp"

namespace tensoracle {

// The optional third parameter of a graph function. What it hands out is valid until the build has ended.
class constant_pool {
 public:
  constant_pool(nvinfer1::INetworkDefinition& network, weights_view declared)
      : network_(network), declared_(declared) {}
  constant_pool(const constant_pool&) = delete;
  constant_pool& operator=(const constant_pool&) = delete;

  // For layers such as a convolution: a tensor of the declared weights, which is not copied, or any values.
  nvinfer1::Weights as_weights(const std::string& name) const {
    const weight found = declared_.at(name);
    return describe(found.dtype, found.data, found.count());
  }
  nvinfer1::Weights as_weights(tensor values) {
    const tensor& kept = kept_.emplace_back(std::move(values));
    return describe(kept.dtype(), kept.data(), kept.count());
  }

  // These add a constant layer, and return its tensor. `shape` gives a weight's elements another shape.
  nvinfer1::ITensor& add(const std::string& name) { return add(name, declared_.at(name).shape); }
  nvinfer1::ITensor& add(const std::string& name, const dims& shape) {
    const nvinfer1::Weights values = as_weights(name);
    if (values.count != detail::element_count(shape)) {
      throw error(TENSORACLE_INVALID_ARGUMENT, "'" + name + "' has " + std::to_string(values.count) +
                                                   " elements, which do not fill " +
                                                   detail::shape_text(shape));
    }
    return add_layer(shape, values);
  }
  nvinfer1::ITensor& add(tensor values) {
    const dims shape = values.shape();
    return add_layer(shape, as_weights(std::move(values)));
  }

 private:
  static nvinfer1::Weights describe(tensoracle_dtype dtype, const void* data, int64_t count) {
    return {detail::tensorrt_type(dtype), count ? data : nullptr, count};
  }
  nvinfer1::ITensor& add_layer(const dims& shape, nvinfer1::Weights values) {
    if (nvinfer1::ILayer* layer = network_.addConstant(detail::tensorrt_shape(shape), values))
      return *layer->getOutput(0);
    throw error(TENSORACLE_BUILD_FAILED,
                "TensorRT refused a constant of the shape " + detail::shape_text(shape));
  }

  nvinfer1::INetworkDefinition& network_;
  weights_view declared_;
  std::deque<tensor> kept_;
};

}  // namespace tensoracle
