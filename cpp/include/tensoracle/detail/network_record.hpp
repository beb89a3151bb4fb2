// A network as the core takes it, which makes the fingerprint. c/store.h describes the document.
#pragma once

#include "tensoracle/detail/layer_record.hpp"
#include "tensoracle/detail/split_products.hpp"

namespace tensoracle::detail {

inline json record_tensor(const nvinfer1::ITensor& tensor, bool input) {
  const complaints errors;
  const nvinfer1::Dims shape = tensor.getDimensions();
  if (shape.nbDims < 0) {
    throw errors.explain(TENSORACLE_BUILD_FAILED,
                         "TensorRT cannot work out the shape of '" + std::string(tensor.getName()) + "'");
  }
  return json::object{{"name", tensor.getName()},
                      {"input", input},
                      {"dtype", dtype_text(element_type(tensor.getType()))},
                      {"shape", shape_of(shape)},
                      {"shape_tensor", tensor.isShapeTensor() && (input || !tensor.isExecutionTensor())}};
}

// Empty if no dimension has a name.
inline std::string dimension_names(const nvinfer1::ITensor& input) {
  std::string joined;
  bool any = false;
  for (int32_t axis = 0; axis < input.getDimensions().nbDims; ++axis) {
    if (axis) joined += ", ";
    for (const char* letter = input.getDimensionName(axis); letter && *letter; ++letter) {
      if (*letter == ',' || *letter == '\\') joined += '\\';
      joined += *letter;
      any = true;
    }
  }
  return any ? joined : "";
}

// A tensor's name, and what has been set on it.
inline json record_settings(const nvinfer1::INetworkDefinition& network, const nvinfer1::ITensor& tensor) {
  constexpr nvinfer1::TensorFormats every_format = (1u << nvinfer1::EnumMax<nvinfer1::TensorFormat>()) - 1;
  json::object fields{{"name", tensor.getName()}};
  // A shape tensor is linear without anyone having said so.
  if (tensor.getAllowedFormats() != every_format && !tensor.isShapeTensor())
    fields["allowed_formats"] = std::to_string(tensor.getAllowedFormats());
  if (network.isDebugTensor(tensor)) fields["debug"] = "True";
  if (!tensor.isNetworkInput()) return fields;
  if (const std::string names = dimension_names(tensor); !names.empty()) fields["dimension_names"] = names;
#ifndef TRT_MAJOR_RTX
  if (tensor.getLocation() == nvinfer1::TensorLocation::kHOST) fields["location"] = "TensorLocation.HOST";
#endif
  return fields;
}

inline bool is_fp32_product(const nvinfer1::ILayer& layer) {
  using kind = nvinfer1::LayerType;
  for (const kind product : {kind::kMATRIX_MULTIPLY, kind::kCONVOLUTION, kind::kDECONVOLUTION, kind::kEINSUM,
                             kind::kATTENTION_INPUT}) {
    if (layer.getType() == product) return layer.getInput(0)->getType() == nvinfer1::DataType::kFLOAT;
  }
  return false;
}

// The document that tensoracle_request_set_network takes. It points to the network's constants.
inline json record_network(nvinfer1::INetworkDefinition& network) {
  network_numbering numbers;
  std::vector<json> tensors, layers, all_tensors;
  for (int32_t index = 0; index < network.getNbInputs(); ++index) {
    tensors.push_back(record_tensor(*network.getInput(index), true));
    numbers.tensors(network.getInput(index));
  }
  for (int32_t index = 0; index < network.getNbOutputs(); ++index)
    tensors.push_back(record_tensor(*network.getOutput(index), false));
  const complaints ignored(complaints::silent);
  bool fp32_products = false;
  for (int32_t index = 0; index < network.getNbLayers(); ++index) {
    layers.push_back(record_layer(*network.getLayer(index), numbers));
    fp32_products = fp32_products || is_fp32_product(*network.getLayer(index));
  }
  json::object whole{{"name", network.getName()}, {"flags", std::to_string(network.getFlags())}};
  std::vector<std::optional<size_t>> outputs;
  for (int32_t index = 0; index < network.getNbOutputs(); ++index) {
    nvinfer1::ITensor* output = network.getOutput(index);
    outputs.push_back(numbers.tensors(output));
    if (output->isShapeTensor() && output->isExecutionTensor())
      whole["unreadable"] = "whether '" + std::string(output->getName()) + "' is an output for shapes";
  }
  whole["outputs"] = outputs;
  for (const nvinfer1::ITensor* tensor : numbers.tensors.seen)
    all_tensors.push_back(record_settings(network, *tensor));
  return json::object{{"format", 2},
                      {"tensors", tensors},
                      {"fp32_products", fp32_products},
                      {"splittable_products", product_splitter(network).has_products()},
                      {"all_tensors", all_tensors},
                      {"layers", layers},
                      {"network", whole}};
}

}  // namespace tensoracle::detail
