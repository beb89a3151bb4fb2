// A layer's fingerprint, for check_graph. The core compares the fields that two records share, so a field has
// Python's name only where it has Python's text too. An enum without its names here has its number, under a
// name that Python does not use.
#pragma once

#include <NvInfer.h>

#include <sstream>

#include "tensoracle/c/digest.h"
#include "tensoracle/detail/data_type.hpp"
#include "tensoracle/detail/json.hpp"

namespace tensoracle::detail {

class layer_record {
 public:
  explicit layer_record(nvinfer1::ILayer& layer) {
    fields["name"] = layer.getName();
    name(
        "layer_type", layer.getType(), "",
        "CONVOLUTION CAST ACTIVATION POOLING LRN SCALE SOFTMAX DECONVOLUTION CONCATENATION ELEMENTWISE "
        "PLUGIN "
        "UNARY PADDING SHUFFLE REDUCE TOPK GATHER MATRIX_MULTIPLY RAGGED_SOFTMAX CONSTANT IDENTITY PLUGIN_V2 "
        "SLICE SHAPE PARAMETRIC_RELU RESIZE TRIP_LIMIT RECURRENCE ITERATOR LOOP_OUTPUT SELECT FILL QUANTIZE "
        "DEQUANTIZE CONDITION CONDITIONAL_INPUT CONDITIONAL_OUTPUT SCATTER EINSUM ASSERTION ONE_HOT NON_ZERO "
        "GRID_SAMPLE NMS REVERSE_SEQUENCE NORMALIZATION PLUGIN_V3 SQUEEZE UNSQUEEZE CUMULATIVE "
        "DYNAMIC_QUANTIZE ATTENTION_INPUT ATTENTION_OUTPUT");
    std::string inputs, outputs;
    for (int32_t index = 0; index < layer.getNbInputs(); ++index)
      inputs.append(index ? ", " : "").append(layer.getInput(index) ? layer.getInput(index)->getName() : "");
    for (int32_t index = 0; index < layer.getNbOutputs(); ++index) {
      if (const nvinfer1::ITensor* output = layer.getOutput(index))
        outputs.append(outputs.empty() ? "" : ", ").append(output->getName());
    }
    fields["inputs"] = inputs;
    fields["outputs"] = outputs;
    add_settings(layer);
  }

  std::map<std::string, std::string> fields;

 private:
  template <class T>
  void put(const std::string& field, T value) {
    if constexpr (std::is_enum_v<T>) {
      fields[field + "_number"] = std::to_string(static_cast<int>(value));
    } else if constexpr (std::is_same_v<T, bool>) {
      fields[field] = value ? "True" : "False";
    } else if constexpr (std::is_integral_v<T>) {
      fields[field] = std::to_string(value);
    } else {
      fields[field] = number_text(static_cast<double>(value));
    }
  }
  void put(const std::string& field, const char* text) { fields[field] = text ? text : ""; }
  void put(const std::string& field, const nvinfer1::Dims& shape) {
    if (shape.nbDims >= 0) fields[field] = shape_text(shape_of(shape));
  }
  void put(const std::string& field, const nvinfer1::Permutation& axes) {
    fields[field + "_order"] = shape_text(dims(std::begin(axes.order), std::end(axes.order)));
  }
  void put(const std::string& field, const nvinfer1::Weights& values) {
    const tensoracle_dtype dtype = element_type(values.type);
    char digest[TENSORACLE_DIGEST_SIZE];
    call(tensoracle_digest_bytes, values.values ? values.values : "",
         values.values ? byte_count(dtype, values.count) : 0, digest);
    // Python reads back only the types that NumPy has.
    const bool shared = dtype == TENSORACLE_FLOAT32 || dtype == TENSORACLE_FLOAT16 ||
                        dtype == TENSORACLE_INT32 || dtype == TENSORACLE_INT64;
    if (shared && values.count) fields[field] = digest;
    fields[field + "_bytes"] = dtype_text(dtype) + ' ' + std::string(digest, 16);
  }

  // `members` are the enum's, in order.
  template <class Enum>
  void name(const std::string& field, Enum value, const std::string& prefix, const char* members) {
    put(field, value);
    std::istringstream words(members);
    std::string word;
    for (int index = 0; index <= static_cast<int>(value); ++index) {
      if (!(words >> word)) return void(fields.erase(field));
    }
    fields[field] = prefix + word;
  }

  template <class Layer>
  void add_padding(const Layer& layer) {
    put("stride_nd", layer.getStrideNd());
    put("padding_nd", layer.getPaddingNd());
    put("pre_padding", layer.getPrePadding());
    put("post_padding", layer.getPostPadding());
    put("padding_mode", layer.getPaddingMode());
  }
  template <class Layer>
  void add_convolution(const Layer& layer) {
    add_padding(layer);
    put("kernel", layer.getKernelWeights());
    put("bias", layer.getBiasWeights());
    put("kernel_size_nd", layer.getKernelSizeNd());
    put("dilation_nd", layer.getDilationNd());
    put("num_output_maps", layer.getNbOutputMaps());
    put("num_groups", layer.getNbGroups());
  }
  template <class Layer>
  void add_quantization(const Layer& layer) {
    put("axis", layer.getAxis());
    put("to_type", layer.getToType());
  }

  void add_settings(nvinfer1::ILayer& base) {
    using namespace nvinfer1;
    const auto is = [&](LayerType type) { return base.getType() == type ? &base : nullptr; };
    if (auto* layer = static_cast<IConstantLayer*>(is(LayerType::kCONSTANT))) {
      put("weights", layer->getWeights());
      put("shape", layer->getDimensions());
    }
    if (auto* layer = static_cast<IConvolutionLayer*>(is(LayerType::kCONVOLUTION))) add_convolution(*layer);
    if (auto* layer = static_cast<IDeconvolutionLayer*>(is(LayerType::kDECONVOLUTION)))
      add_convolution(*layer);
    if (auto* layer = static_cast<IQuantizeLayer*>(is(LayerType::kQUANTIZE))) add_quantization(*layer);
    if (auto* layer = static_cast<IDequantizeLayer*>(is(LayerType::kDEQUANTIZE))) add_quantization(*layer);
    if (auto* layer = static_cast<ICastLayer*>(is(LayerType::kCAST))) put("to_type", layer->getToType());
    if (auto* layer = static_cast<ISoftMaxLayer*>(is(LayerType::kSOFTMAX))) put("axes", layer->getAxes());
    if (auto* layer = static_cast<IOneHotLayer*>(is(LayerType::kONE_HOT))) put("axis", layer->getAxis());
    if (auto* layer = static_cast<IEinsumLayer*>(is(LayerType::kEINSUM)))
      put("equation", layer->getEquation());
    if (auto* layer = static_cast<IConcatenationLayer*>(is(LayerType::kCONCATENATION)))
      put("axis", layer->getAxis());
    // In Python, an activation's and a pooling's `type` is its function.
    if (auto* layer = static_cast<IActivationLayer*>(is(LayerType::kACTIVATION))) {
      name("layer_type", layer->getActivationType(), "",
           "RELU SIGMOID TANH LEAKY_RELU ELU SELU SOFTSIGN SOFTPLUS CLIP HARD_SIGMOID SCALED_TANH "
           "THRESHOLDED_RELU GELU_ERF GELU_TANH");
      put("alpha", layer->getAlpha());
      put("beta", layer->getBeta());
    }
    if (auto* layer = static_cast<IPoolingLayer*>(is(LayerType::kPOOLING))) {
      name("layer_type", layer->getPoolingType(), "", "MAX AVERAGE MAX_AVERAGE_BLEND");
      add_padding(*layer);
      put("window_size_nd", layer->getWindowSizeNd());
      put("blend_factor", layer->getBlendFactor());
      put("average_count_excludes_padding", layer->getAverageCountExcludesPadding());
    }
    if (auto* layer = static_cast<IElementWiseLayer*>(is(LayerType::kELEMENTWISE))) {
      name("op", layer->getOperation(), "ElementWiseOperation.",
           "SUM PROD MAX MIN SUB DIV POW FLOOR_DIV AND OR XOR EQUAL GREATER LESS");
    }
    if (auto* layer = static_cast<IUnaryLayer*>(is(LayerType::kUNARY))) {
      name("op", layer->getOperation(), "UnaryOperation.",
           "EXP LOG SQRT RECIP ABS NEG SIN COS TAN SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH CEIL FLOOR ERF "
           "NOT "
           "SIGN ROUND ISINF ISNAN");
    }
    if (auto* layer = static_cast<IMatrixMultiplyLayer*>(is(LayerType::kMATRIX_MULTIPLY))) {
      for (const int side : {0, 1})
        name(side ? "op1" : "op0", layer->getOperation(side), "MatrixOperation.", "NONE TRANSPOSE VECTOR");
    }
    if (auto* layer = static_cast<IReduceLayer*>(is(LayerType::kREDUCE))) {
      name("op", layer->getOperation(), "ReduceOperation.", "SUM PROD MAX MIN AVG");
      put("axes", layer->getReduceAxes());
      put("keep_dims", layer->getKeepDimensions());
    }
    if (auto* layer = static_cast<ITopKLayer*>(is(LayerType::kTOPK))) {
      name("op", layer->getOperation(), "TopKOperation.", "MAX MIN");
      put("axes", layer->getReduceAxes());
      put("k", layer->getK());
    }
    if (auto* layer = static_cast<IShuffleLayer*>(is(LayerType::kSHUFFLE))) {
      put("first_transpose", layer->getFirstTranspose());
      put("reshape_dims", layer->getReshapeDimensions());
      put("second_transpose", layer->getSecondTranspose());
      put("zero_is_placeholder", layer->getZeroIsPlaceholder());
    }
    if (auto* layer = static_cast<ISliceLayer*>(is(LayerType::kSLICE))) {
      put("start", layer->getStart());
      put("shape", layer->getSize());
      put("stride", layer->getStride());
      put("slice_axes", layer->getAxes());
      put("mode", layer->getMode());
    }
    if (auto* layer = static_cast<IGatherLayer*>(is(LayerType::kGATHER))) {
      put("axis", layer->getGatherAxis());
      put("num_elementwise_dims", layer->getNbElementWiseDims());
      put("mode", layer->getMode());
    }
    if (auto* layer = static_cast<IScatterLayer*>(is(LayerType::kSCATTER))) {
      put("axis", layer->getAxis());
      put("mode", layer->getMode());
    }
    if (auto* layer = static_cast<INormalizationLayer*>(is(LayerType::kNORMALIZATION))) {
      put("epsilon", layer->getEpsilon());
      put("axes", layer->getAxes());
      put("num_groups", layer->getNbGroups());
    }
    if (auto* layer = static_cast<IScaleLayer*>(is(LayerType::kSCALE))) {
      put("shift", layer->getShift());
      put("scale", layer->getScale());
      put("power", layer->getPower());
      put("channel_axis", layer->getChannelAxis());
      put("mode", layer->getMode());
    }
    if (auto* layer = static_cast<IPaddingLayer*>(is(LayerType::kPADDING))) {
      put("pre_padding_nd", layer->getPrePaddingNd());
      put("post_padding_nd", layer->getPostPaddingNd());
    }
    if (auto* layer = static_cast<IResizeLayer*>(is(LayerType::kRESIZE))) {
      put("output_shape", layer->getOutputDimensions());
      put("resize_mode", layer->getResizeMode());
      put("coordinate_transformation", layer->getCoordinateTransformation());
      put("nearest_rounding", layer->getNearestRounding());
    }
    if (auto* layer = static_cast<ICumulativeLayer*>(is(LayerType::kCUMULATIVE))) {
      put("exclusive", layer->getExclusive());
      put("reverse", layer->getReverse());
    }
  }
};

}  // namespace tensoracle::detail
