// fp32 matrix products at full precision on TensorRT-RTX, which rounds their operands to TF32's 11 bits.
//
//   a @ b   becomes   concat(low(a), high(a), top(a)) @ concat(finite(b), low(b), top(b))
//
// along the axis that is summed. high(x) is x rounded to bfloat16, which TF32 holds exactly, and low(x) is
// the rest, so about 20 bits of each operand count. top(x) is high(x) with the infinities and NaN of x, which
// thus meet no zero that they would not meet in a @ b. runtime/backend/split_products.py adds the same
// layers.
#pragma once

#include <NvInfer.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>

#include "tensoracle/base.hpp"

namespace tensoracle::detail {

class product_splitter {
 public:
  explicit product_splitter(nvinfer1::INetworkDefinition& network) : network_(network) {
    for (int32_t index = 0; index < network.getNbLayers(); ++index) {
      nvinfer1::ILayer* const layer = network.getLayer(index);
      for (int32_t output = 0; output < layer->getNbOutputs(); ++output)
        producers_[layer->getOutput(output)] = layer;
    }
    for (int32_t index = 0; index < network.getNbLayers(); ++index) consider(*network.getLayer(index));
  }

  bool has_products() const { return !products_.empty() || attention_; }

  // Throws TENSORACLE_BUILD_FAILED for an fp32 attention, whose inner products cannot be reached.
  void split() {
    if (attention_) {
      throw error(
          TENSORACLE_BUILD_FAILED,
          "layer '" + std::string(attention_->getName()) +
              "' is an attention in fp32, which TensorRT-RTX computes in TF32. Write it as two matrix "
              "products and a softmax, compute it in 16 bits, or set tf32 to accept that.");
    }
    for (const product& own : products_) {
      const parts left = parts_of(*own.layer->getInput(0)), right = parts_of(*own.layer->getInput(1));
      own.layer->setInput(0, joined({left.low, left.high, left.top}, own.left_axis));
      own.layer->setInput(1, joined({right.finite, right.low, right.top}, own.right_axis));
    }
  }

 private:
  using kind = nvinfer1::LayerType;
  using tensor = nvinfer1::ITensor;
  struct product {
    nvinfer1::ILayer* layer;
    int32_t left_axis, right_axis;
  };
  struct parts {
    tensor *finite, *high, *low, *top;
  };
  static constexpr float largest_bfloat16 = 3.38e38f;

  // The layer that computes the operand's values, behind any that only move them. Null for an input.
  nvinfer1::ILayer* origin_of(const tensor* operand) const {
    const auto found = producers_.find(operand);
    nvinfer1::ILayer* const layer = found == producers_.end() ? nullptr : found->second;
    const bool moves = layer && (layer->getType() == kind::kSHUFFLE || layer->getType() == kind::kIDENTITY ||
                                 layer->getType() == kind::kUNSQUEEZE || layer->getType() == kind::kSQUEEZE);
    return moves ? origin_of(layer->getInput(0)) : layer;
  }

  // Casts from 16 bits only ask for sums in fp32, and quantised operands are fused with their product.
  bool needs_splitting(const nvinfer1::ILayer& layer) const {
    if (layer.getInput(0)->getType() != nvinfer1::DataType::kFLOAT) return false;
    int widened = 0;
    for (const int32_t index : {0, 1}) {
      const nvinfer1::ILayer* const origin = origin_of(layer.getInput(index));
      if (origin && origin->getType() == kind::kDEQUANTIZE) return false;
      if (!origin || origin->getType() != kind::kCAST) continue;
      const nvinfer1::DataType from = origin->getInput(0)->getType();
      widened += from == nvinfer1::DataType::kHALF || from == nvinfer1::DataType::kBF16;
    }
    return widened < 2;
  }

  static product matrix_axes(nvinfer1::IMatrixMultiplyLayer& layer) {
    using operation = nvinfer1::MatrixOperation;
    const auto axis = [&](int32_t index, operation second_last) {
      return layer.getInput(index)->getDimensions().nbDims -
             (layer.getOperation(index) == second_last ? 2 : 1);
    };
    return {&layer, axis(0, operation::kTRANSPOSE), axis(1, operation::kNONE)};
  }

  // Nothing if the equation sums no axis of both operands.
  static std::optional<product> einsum_axes(nvinfer1::IEinsumLayer& layer) {
    std::string equation = layer.getEquation();
    equation.erase(std::remove(equation.begin(), equation.end(), ' '), equation.end());
    const size_t comma = equation.find(','), arrow = std::min(equation.find("->"), equation.size());
    const std::string right = equation.substr(comma + 1, arrow - comma - 1);
    for (size_t axis = 0; axis < comma; ++axis) {
      const size_t other = right.find(equation[axis]);
      if (other != right.npos && equation.find(equation[axis], arrow) == equation.npos)
        return product{&layer, static_cast<int32_t>(axis), static_cast<int32_t>(other)};
    }
    return {};
  }

  void consider(nvinfer1::ILayer& layer) {
    if (layer.getType() == kind::kATTENTION_INPUT && needs_splitting(layer)) attention_ = &layer;
    if (layer.getType() == kind::kMATRIX_MULTIPLY && needs_splitting(layer))
      products_.push_back(matrix_axes(static_cast<nvinfer1::IMatrixMultiplyLayer&>(layer)));
    if (layer.getType() != kind::kEINSUM || layer.getNbInputs() != 2 || !needs_splitting(layer)) return;
    if (const auto found = einsum_axes(static_cast<nvinfer1::IEinsumLayer&>(layer)))
      products_.push_back(*found);
  }

  parts parts_of(tensor& operand) {
    if (const auto known = parts_.find(&operand); known != parts_.end()) return known->second;
    const auto cast = [&](tensor* from, nvinfer1::DataType type) {
      return network_.addCast(*from, type)->getOutput(0);
    };
    const auto minus = [&](tensor* left, tensor* right) {
      return network_.addElementWise(*left, *right, nvinfer1::ElementWiseOperation::kSUB)->getOutput(0);
    };
    nvinfer1::IActivationLayer* const clip = network_.addActivation(operand, nvinfer1::ActivationType::kCLIP);
    clip->setAlpha(-largest_bfloat16);
    clip->setBeta(largest_bfloat16);
    tensor* const finite = clip->getOutput(0);
    tensor* const high = cast(cast(finite, nvinfer1::DataType::kBF16), nvinfer1::DataType::kFLOAT);
    tensor* const low = minus(finite, high);
    return parts_[&operand] = {finite, high, low, minus(&operand, low)};
  }

  tensor& joined(std::initializer_list<tensor*> pieces, int32_t axis) {
    nvinfer1::IConcatenationLayer* const layer =
        network_.addConcatenation(pieces.begin(), static_cast<int32_t>(pieces.size()));
    layer->setAxis(axis);
    return *layer->getOutput(0);
  }

  nvinfer1::INetworkDefinition& network_;
  std::map<const tensor*, nvinfer1::ILayer*> producers_;
  std::map<const tensor*, parts> parts_;
  std::vector<product> products_;
  const nvinfer1::ILayer* attention_ = nullptr;
};

}  // namespace tensoracle::detail
