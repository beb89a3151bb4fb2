// The tensors of several safetensors files, by name.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "tensoracle/c/weights.h"
#include "weights/safetensors.hpp"
#include "weights/weight_files.hpp"

struct tensoracle_weights {
  // Maps the files, and keeps none open.
  explicit tensoracle_weights(const std::vector<tensoracle::core::WeightFile>& files);

  const tensoracle::core::StoredTensor* find(std::string_view name) const;
  const void* aligned_data(const tensoracle::core::StoredTensor& tensor) const;

  // The tensor that `bytes` are a part of, if there is one that has been handed out.
  struct Place {
    const tensoracle::core::StoredTensor* tensor;
    size_t offset;
  };
  std::optional<Place> locate(std::string_view bytes) const;
  bool any_handed_out() const;

  std::vector<std::string> paths;
  std::map<std::string, std::string> metadata;
  std::vector<tensoracle::core::StoredTensor> tensors;  // sorted by name

 private:
  std::vector<tensoracle::core::Mapping> mappings_;
  mutable std::mutex mutex_;
  mutable std::map<const void*, std::unique_ptr<std::byte[]>> aligned_copies_;
  mutable std::map<uintptr_t, const tensoracle::core::StoredTensor*> handed_out_;  // by address
};
