// The tensors of several safetensors files, by name.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "tensoracle/c/weights.h"
#include "weights/safetensors.hpp"
#include "weights/weight_files.hpp"

struct tensoracle_weights {
  // Maps the files, which may be closed afterwards.
  explicit tensoracle_weights(const std::vector<tensoracle::core::WeightFile>& files);

  const tensoracle::core::StoredTensor* find(std::string_view name) const;
  const void* aligned_data(const tensoracle::core::StoredTensor& tensor) const;

  std::vector<std::string> paths;
  std::map<std::string, std::string> metadata;
  std::vector<tensoracle::core::StoredTensor> tensors;  // sorted by name

 private:
  std::vector<tensoracle::core::Mapping> mappings_;
  mutable std::mutex mutex_;
  mutable std::map<const void*, std::unique_ptr<std::byte[]>> aligned_copies_;
};
