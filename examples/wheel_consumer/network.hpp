// Linear layers with tanh between them. Layer i has "i.weight" (outputs, inputs) and "i.bias", as in PyTorch.
#pragma once

#include <tensoracle/builder.hpp>

namespace cpp_mlp {

inline tensoracle::builder_options declare(const std::filesystem::path& weights, int64_t width) {
  tensoracle::builder_options options;
  options.name = "cpp-mlp";
  options.graph_version = "1";
  options.weights = {weights};
  options.inputs["x"] = tensoracle::range({1, width}, {8, width}, {256, width});
  options.io["y"] = {TENSORACLE_FLOAT32};
  return options;
}

// TensorRT returns null for a layer that it refuses, and has logged why.
inline nvinfer1::ITensor& output(nvinfer1::ILayer* layer) {
  if (!layer) throw tensoracle::error(TENSORACLE_BUILD_FAILED, "TensorRT refused a layer");
  return *layer->getOutput(0);
}

inline void define(nvinfer1::INetworkDefinition& network, const tensoracle::weights_view& weights,
                   tensoracle::constant_pool& constants) {
  using namespace nvinfer1;
  ITensor* hidden = network.addInput("x", DataType::kFLOAT, Dims2{-1, weights["0.weight"].shape.at(1)});
  for (int index = 0; weights.contains(std::to_string(index) + ".weight"); ++index) {
    const std::string matrix = std::to_string(index) + ".weight", bias = std::to_string(index) + ".bias";
    if (index > 0) hidden = &output(network.addActivation(*hidden, ActivationType::kTANH));
    ITensor& product = output(network.addMatrixMultiply(*hidden, MatrixOperation::kNONE,
                                                        constants.add(matrix), MatrixOperation::kTRANSPOSE));
    ITensor& row = constants.add(bias, {1, weights[bias].count()});
    hidden = &output(network.addElementWise(product, row, ElementWiseOperation::kSUM));
  }
  hidden->setName("y");
  network.markOutput(*hidden);
}

}  // namespace cpp_mlp
