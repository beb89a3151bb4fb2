// One safetensors file:
//
//   file   = size:u64 header:size data
//   header = JSON {name: {"dtype", "shape", "data_offsets": [begin, end]}..., "__metadata__"?: {text: text}},
//            with white space before or after it
//   data   = the tensors, with no gap or overlap, and nothing after them
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tensor/shape.hpp"

namespace tensoracle::core {

inline constexpr uint64_t kMaxSafetensorsHeader = 100'000'000;
inline constexpr size_t kMaxWeightRank = 32;

struct StoredTensor {
  std::string name;
  tensoracle_dtype dtype;
  Shape shape;
  std::string_view bytes;
};

struct Safetensors {
  std::vector<StoredTensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Validates all of it, and returns views into `content`. `path` is for messages.
Safetensors parse_safetensors(std::string_view content, const std::string& path);

}  // namespace tensoracle::core
