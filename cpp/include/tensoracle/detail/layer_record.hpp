// Every attribute of every kind of layer. A kind that is not listed here is marked as unreadable, so that a
// graph which has one needs a version.
#pragma once

#include "tensoracle/detail/backend.hpp"
#include "tensoracle/detail/plugin_record.hpp"

// Deprecated attributes still shape an engine.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace tensoracle::detail {

template <class Layer>
void record_padding(layer_fields& record, const Layer& layer) {
  record.put("stride_nd", layer.getStrideNd());
  record.put("padding_nd", layer.getPaddingNd());
  record.put("pre_padding", layer.getPrePadding());
  record.put("post_padding", layer.getPostPadding());
  record.put("padding_mode", layer.getPaddingMode());
}

template <class Layer>
void record_convolution(layer_fields& record, const Layer& layer) {
  record_padding(record, layer);
  record.put("kernel", layer.getKernelWeights());
  record.put("bias", layer.getBiasWeights());
  record.put("kernel_size_nd", layer.getKernelSizeNd());
  record.put("dilation_nd", layer.getDilationNd());
  record.put("num_output_maps", layer.getNbOutputMaps());
  record.put("num_groups", layer.getNbGroups());
}

template <class Layer>
void record_quantization(layer_fields& record, const Layer& layer) {
  record.put("axis", layer.getAxis());
  record.put("to_type", layer.getToType());
  if (layer.getBlockShape().nbDims >= 0) record.put("block_shape", layer.getBlockShape());
}

inline void record_resize(layer_fields& record, const nvinfer1::IResizeLayer& layer) {
  record.put("shape", layer.getOutputDimensions());
  record.earlier["output_shape"] = record.fields["shape"];
  record.put("resize_mode", layer.getResizeMode());
  record.put("coordinate_transformation", layer.getCoordinateTransformation());
  record.put("selector_for_single_pixel", layer.getSelectorForSinglePixel());
  record.put("nearest_rounding", layer.getNearestRounding());
  record.put("exclude_outside", layer.getExcludeOutside());
  record.put("cubic_coeff", layer.getCubicCoeff());
  std::vector<float> scales(static_cast<size_t>(std::max(layer.getScales(0, nullptr), 0)));
  if (!scales.empty()) layer.getScales(static_cast<int32_t>(scales.size()), scales.data());
  std::string listed;
  for (const float scale : scales)
    listed += (listed.empty() ? "" : ", ") + number_text(static_cast<double>(scale));
  record.put("scales", '[' + listed + ']');
}

// Alpha and beta are each an integer or a real number. Asking for the wrong one is an error.
inline void record_fill(layer_fields& record, const nvinfer1::IFillLayer& layer) {
  record.put("shape", layer.getDimensions());
  record.put("operation", layer.getOperation());
  record.put("to_type", layer.getToType());
  const bool whole = layer.isAlphaBetaInt64();
  whole ? record.put("alpha", layer.getAlphaInt64()) : record.put("alpha", layer.getAlpha());
  const complaints errors(complaints::silent);
  whole ? record.put("beta", layer.getBetaInt64()) : record.put("beta", layer.getBeta());
  if (errors.text.empty()) return;
  whole ? record.put("other_beta", layer.getBeta()) : record.put("other_beta", layer.getBetaInt64());
}

inline void record_loop(layer_fields& record, const nvinfer1::ILoopBoundaryLayer& layer) {
  record.put("loop", *record.numbers.loops(layer.getLoop()));
  record.put("loop.name", layer.getLoop()->getName());
}

inline void record_conditional(layer_fields& record, const nvinfer1::IIfConditionalBoundaryLayer& layer) {
  record.put("conditional", *record.numbers.conditionals(layer.getConditional()));
  record.put("conditional.name", layer.getConditional()->getName());
}

inline void record_attention(layer_fields& record, nvinfer1::IAttention& attention) {
  record.put_common("attention.", attention);
  record.put("attention.causal", attention.getCausal());
  record.put("attention.decomposable", attention.getDecomposable());
  record.put("attention.mask", attention.getMask());
  record.put("attention.norm_op", attention.getNormalizationOperation());
  record.put("attention.normalization_quantize_scale", attention.getNormalizationQuantizeScale());
  record.put("attention.normalization_quantize_to_type", attention.getNormalizationQuantizeToType());
#if defined(TRT_MAJOR_RTX) || NV_TENSORRT_MAJOR >= 11
  record.put("attention.causal_kind", attention.getCausalKind());
  record.put("attention.key_value_form", attention.getKeyValueForm());
  record.put("attention.key_value_lengths", attention.getKeyValueLengths());
  record.put("attention.query_form", attention.getQueryForm());
  record.put("attention.query_lengths", attention.getQueryLengths());
#endif
}

inline void record_attributes(layer_fields& record, nvinfer1::ILayer& base) {
  using namespace nvinfer1;
  switch (base.getType()) {
    case LayerType::kCONVOLUTION:
      return record_convolution(record, static_cast<IConvolutionLayer&>(base));
    case LayerType::kDECONVOLUTION:
      return record_convolution(record, static_cast<IDeconvolutionLayer&>(base));
    case LayerType::kCAST:
      return record.put("to_type", static_cast<ICastLayer&>(base).getToType());
    case LayerType::kACTIVATION: {
      auto& layer = static_cast<IActivationLayer&>(base);
      record.put_type(layer.getActivationType());
      record.put("alpha", layer.getAlpha());
      record.put("beta", layer.getBeta());
      return;
    }
    case LayerType::kPOOLING: {
      auto& layer = static_cast<IPoolingLayer&>(base);
      record.put_type(layer.getPoolingType());
      record_padding(record, layer);
      record.put("window_size_nd", layer.getWindowSizeNd());
      record.put("blend_factor", layer.getBlendFactor());
      record.put("average_count_excludes_padding", layer.getAverageCountExcludesPadding());
      return;
    }
    case LayerType::kLRN: {
      auto& layer = static_cast<ILRNLayer&>(base);
      record.put("window_size", layer.getWindowSize());
      record.put("alpha", layer.getAlpha());
      record.put("beta", layer.getBeta());
      record.put("k", layer.getK());
      return;
    }
    case LayerType::kSCALE: {
      auto& layer = static_cast<IScaleLayer&>(base);
      record.put("mode", layer.getMode());
      record.put("shift", layer.getShift());
      record.put("scale", layer.getScale());
      record.put("power", layer.getPower());
      record.put("channel_axis", layer.getChannelAxis());
      return;
    }
    case LayerType::kSOFTMAX:
      return record.put("axes", static_cast<ISoftMaxLayer&>(base).getAxes());
    case LayerType::kCONCATENATION:
      return record.put("axis", static_cast<IConcatenationLayer&>(base).getAxis());
    case LayerType::kELEMENTWISE:
      return record.put("op", static_cast<IElementWiseLayer&>(base).getOperation());
    case LayerType::kUNARY:
      return record.put("op", static_cast<IUnaryLayer&>(base).getOperation());
    case LayerType::kPADDING: {
      auto& layer = static_cast<IPaddingLayer&>(base);
      record.put("pre_padding_nd", layer.getPrePaddingNd());
      record.put("post_padding_nd", layer.getPostPaddingNd());
      return;
    }
    case LayerType::kSHUFFLE: {
      auto& layer = static_cast<IShuffleLayer&>(base);
      record.put("first_transpose", layer.getFirstTranspose());
      record.put("reshape_dims", layer.getReshapeDimensions());
      record.put("second_transpose", layer.getSecondTranspose());
      record.put("zero_is_placeholder", layer.getZeroIsPlaceholder());
      return;
    }
    case LayerType::kREDUCE: {
      auto& layer = static_cast<IReduceLayer&>(base);
      record.put("op", layer.getOperation());
      record.put("axes", layer.getReduceAxes());
      record.put("keep_dims", layer.getKeepDimensions());
      return;
    }
    case LayerType::kTOPK: {
      auto& layer = static_cast<ITopKLayer&>(base);
      record.put("op", layer.getOperation());
      record.put("k", layer.getK());
      record.put("axes", layer.getReduceAxes());
      record.put("indices_type", layer.getIndicesType());
      return;
    }
    case LayerType::kGATHER: {
      auto& layer = static_cast<IGatherLayer&>(base);
      record.put("axis", layer.getGatherAxis());
      record.put("num_elementwise_dims", layer.getNbElementWiseDims());
      record.put("mode", layer.getMode());
      return;
    }
    case LayerType::kMATRIX_MULTIPLY: {
      auto& layer = static_cast<IMatrixMultiplyLayer&>(base);
      record.put("op0", layer.getOperation(0));
      record.put("op1", layer.getOperation(1));
      return;
    }
    case LayerType::kCONSTANT: {
      auto& layer = static_cast<IConstantLayer&>(base);
      record.put("weights", layer.getWeights());
      record.put("shape", layer.getDimensions());
      return;
    }
    case LayerType::kSLICE: {
      auto& layer = static_cast<ISliceLayer&>(base);
      record.put("start", layer.getStart());
      record.put("shape", layer.getSize());
      record.put("stride", layer.getStride());
      record.put("mode", layer.getMode());
      record.put("axes", layer.getAxes());
      record.earlier["slice_axes"] = record.fields["axes"];
      return;
    }
    case LayerType::kRESIZE:
      return record_resize(record, static_cast<IResizeLayer&>(base));
    case LayerType::kFILL:
      return record_fill(record, static_cast<IFillLayer&>(base));
    case LayerType::kQUANTIZE:
      return record_quantization(record, static_cast<IQuantizeLayer&>(base));
    case LayerType::kDEQUANTIZE:
      return record_quantization(record, static_cast<IDequantizeLayer&>(base));
    case LayerType::kDYNAMIC_QUANTIZE: {
      auto& layer = static_cast<IDynamicQuantizeLayer&>(base);
      record.put("axis", layer.getAxis());
      record.put("block_size", layer.getBlockSize());
      record.put("block_shape", layer.getBlockShape());
      record.put("to_type", layer.getToType());
      record.put("scale_type", layer.getScaleType());
      return;
    }
    case LayerType::kSCATTER: {
      auto& layer = static_cast<IScatterLayer&>(base);
      record.put("axis", layer.getAxis());
      record.put("mode", layer.getMode());
      return;
    }
    case LayerType::kEINSUM:
      return record.put("equation", static_cast<IEinsumLayer&>(base).getEquation());
    case LayerType::kASSERTION:
      return record.put("message", static_cast<IAssertionLayer&>(base).getMessage());
    case LayerType::kONE_HOT:
      return record.put("axis", static_cast<IOneHotLayer&>(base).getAxis());
    case LayerType::kNON_ZERO:
      return record.put("indices_type", static_cast<INonZeroLayer&>(base).getIndicesType());
    case LayerType::kGRID_SAMPLE: {
      auto& layer = static_cast<IGridSampleLayer&>(base);
      record.put("interpolation_mode", layer.getInterpolationMode());
      record.put("align_corners", layer.getAlignCorners());
      record.put("sample_mode", layer.getSampleMode());
      return;
    }
    case LayerType::kNMS: {
      auto& layer = static_cast<INMSLayer&>(base);
      record.put("bounding_box_format", layer.getBoundingBoxFormat());
      record.put("topk_box_limit", layer.getTopKBoxLimit());
      record.put("indices_type", layer.getIndicesType());
      return;
    }
    case LayerType::kREVERSE_SEQUENCE: {
      auto& layer = static_cast<IReverseSequenceLayer&>(base);
      record.put("batch_axis", layer.getBatchAxis());
      record.put("sequence_axis", layer.getSequenceAxis());
      return;
    }
    case LayerType::kNORMALIZATION: {
      auto& layer = static_cast<INormalizationLayer&>(base);
      record.put("epsilon", layer.getEpsilon());
      record.put("axes", layer.getAxes());
      record.put("num_groups", layer.getNbGroups());
      record.put("is_v2", layer.isV2());
      return;
    }
    case LayerType::kCUMULATIVE: {
      auto& layer = static_cast<ICumulativeLayer&>(base);
      record.put("op", layer.getOperation());
      record.put("exclusive", layer.getExclusive());
      record.put("reverse", layer.getReverse());
      return;
    }
    case LayerType::kTRIP_LIMIT: {
      auto& layer = static_cast<ITripLimitLayer&>(base);
      record_loop(record, layer);
      record.put("kind", layer.getTripLimit());
      return;
    }
    case LayerType::kITERATOR: {
      auto& layer = static_cast<IIteratorLayer&>(base);
      record_loop(record, layer);
      record.put("axis", layer.getAxis());
      record.put("reverse", layer.getReverse());
      return;
    }
    case LayerType::kLOOP_OUTPUT: {
      auto& layer = static_cast<ILoopOutputLayer&>(base);
      record_loop(record, layer);
      record.put("kind", layer.getLoopOutput());
      record.put("axis", layer.getAxis());
      return;
    }
    case LayerType::kROTARY_EMBEDDING: {
      auto& layer = static_cast<IRotaryEmbeddingLayer&>(base);
      record.put("interleaved", layer.getInterleaved());
      record.put("rotary_embedding_dim", layer.getRotaryEmbeddingDim());
      return;
    }
    case LayerType::kKVCACHE_UPDATE: {
      auto& layer = static_cast<IKVCacheUpdateLayer&>(base);
      record.put("layer_type", "KV_CACHE_UPDATE");  // as Python spells it
      record.put("cache_mode", layer.getCacheMode());
#if defined(TRT_MAJOR_RTX) || NV_TENSORRT_MAJOR >= 11
      record.put("update_form", layer.getUpdateForm());
      record.put("update_lengths", layer.getUpdateLengths());
#endif
      return;
    }
    case LayerType::kMOE: {
      auto& layer = static_cast<IMoELayer&>(base);
      record.put("activation_type", layer.getActivationType());
      record.put("quantization_to_type", layer.getQuantizationToType());
      record.put("quantization_block_shape", layer.getQuantizationBlockShape());
      record.put("dyn_q_output_scale_type", layer.getDynQOutputScaleType());
      record.put("swiglu_param_limit", layer.getSwigluParamLimit());
      record.put("swiglu_param_alpha", layer.getSwigluParamAlpha());
      record.put("swiglu_param_beta", layer.getSwigluParamBeta());
      return;
    }
    case LayerType::kRECURRENCE:
      return record_loop(record, static_cast<ILoopBoundaryLayer&>(base));
    case LayerType::kCONDITION:
    case LayerType::kCONDITIONAL_INPUT:
    case LayerType::kCONDITIONAL_OUTPUT:
      return record_conditional(record, static_cast<IIfConditionalBoundaryLayer&>(base));
    case LayerType::kATTENTION_INPUT:
    case LayerType::kATTENTION_OUTPUT:
      return record_attention(record, *static_cast<IAttentionBoundaryLayer&>(base).getAttention());
    case LayerType::kPLUGIN_V2:
      return record_plugin(record, static_cast<IPluginV2Layer&>(base).getPlugin());
    case LayerType::kPLUGIN_V3:
      return record_plugin(record, static_cast<IPluginV3Layer&>(base).getPlugin());
    case LayerType::kIDENTITY:
    case LayerType::kPARAMETRIC_RELU:
    case LayerType::kRAGGED_SOFTMAX:
    case LayerType::kSELECT:
    case LayerType::kSHAPE:
    case LayerType::kSQUEEZE:
    case LayerType::kUNSQUEEZE:
      return;
    default:
      return record.put("unreadable", "the attributes");
  }
}

inline json record_layer(nvinfer1::ILayer& layer, network_numbering& numbers) {
  layer_fields record(numbers);
  std::vector<std::optional<size_t>> inputs, outputs;
  for (int32_t index = 0; index < layer.getNbInputs(); ++index)
    inputs.push_back(numbers.tensors(layer.getInput(index)));
  for (int32_t index = 0; index < layer.getNbOutputs(); ++index) {
    if (layer.getOutput(index)) outputs.push_back(numbers.tensors(layer.getOutput(index)));
  }
  record.fields = {{"inputs", inputs}, {"outputs", outputs}};
  record.put_common("", layer);
  record.put_type<96>(layer.getType());
  record_attributes(record, layer);
  return record.finish();
}

}  // namespace tensoracle::detail

#pragma GCC diagnostic pop
