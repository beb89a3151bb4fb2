// TensorRT's element types and shapes, to and from tensoracle's.
#pragma once

#include <NvInferRuntime.h>

#include <utility>

#include "tensoracle/tensor.hpp"

namespace tensoracle::detail {

inline constexpr std::pair<nvinfer1::DataType, tensoracle_dtype> data_types[] = {
    {nvinfer1::DataType::kFLOAT, TENSORACLE_FLOAT32},
    {nvinfer1::DataType::kHALF, TENSORACLE_FLOAT16},
    {nvinfer1::DataType::kBF16, TENSORACLE_BFLOAT16},
    {nvinfer1::DataType::kFP8, TENSORACLE_FLOAT8_E4M3FN},
    {nvinfer1::DataType::kE8M0, TENSORACLE_FLOAT8_E8M0FNU},
    {nvinfer1::DataType::kFP4, TENSORACLE_FLOAT4_E2M1FN},
    {nvinfer1::DataType::kINT4, TENSORACLE_INT4},
    {nvinfer1::DataType::kINT8, TENSORACLE_INT8},
    {nvinfer1::DataType::kUINT8, TENSORACLE_UINT8},
    {nvinfer1::DataType::kINT32, TENSORACLE_INT32},
    {nvinfer1::DataType::kINT64, TENSORACLE_INT64},
    {nvinfer1::DataType::kBOOL, TENSORACLE_BOOL}};

inline tensoracle_dtype element_type(nvinfer1::DataType type) {
  for (const auto& [from, to] : data_types) {
    if (from == type) return to;
  }
  return TENSORACLE_DTYPE_UNKNOWN;
}

inline nvinfer1::DataType tensorrt_type(tensoracle_dtype dtype) {
  for (const auto& [to, from] : data_types) {
    if (from == dtype) return to;
  }
  throw error(TENSORACLE_INVALID_ARGUMENT,
              "TensorRT has no " + dtype_text(dtype) + "; convert the values first");
}

inline dims shape_of(const nvinfer1::Dims& shape) { return {shape.d, shape.d + std::max(shape.nbDims, 0)}; }

inline nvinfer1::Dims tensorrt_shape(const dims& shape) {
  if (shape.size() > nvinfer1::Dims::MAX_DIMS)
    throw error(TENSORACLE_INVALID_ARGUMENT, "the shape " + shape_text(shape) + " has more than 8 axes");
  nvinfer1::Dims converted{static_cast<int32_t>(shape.size()), {}};
  std::copy(shape.begin(), shape.end(), converted.d);
  return converted;
}

}  // namespace tensoracle::detail
