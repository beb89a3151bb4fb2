// Safetensors weights, mapped into memory.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tensoracle/base.hpp"
#include "tensoracle/c/weights.h"

namespace tensoracle {

// A read-only tensor. `data` lives as long as the weights that it came from.
struct weight {
  const void* data;
  uint64_t size;  // in bytes
  tensoracle_dtype dtype;
  std::vector<int64_t> shape;

  int64_t count() const { return static_cast<int64_t>(size * 8 / tensoracle_dtype_bits(dtype)); }
};

// Tensors by name. It owns nothing.
class weights_view {
 public:
  explicit weights_view(const tensoracle_weights* borrowed) : handle_(borrowed) {}

  // Throws TENSORACLE_MISSING_TENSOR, suggesting the nearest names.
  weight at(const std::string& name) const {
    tensoracle_weight found{};
    found.struct_size = sizeof found;
    detail::call(tensoracle_weights_get, handle_, name.c_str(), &found);
    return {found.data, found.size, found.dtype, {found.shape, found.shape + found.rank}};
  }
  weight operator[](const std::string& name) const { return at(name); }
  bool contains(const std::string& name) const {
    return tensoracle_weights_contains(handle_, name.c_str()) != 0;
  }
  size_t size() const { return tensoracle_weights_count(handle_); }

  std::vector<std::string> names() const {
    std::vector<std::string> all;
    for (size_t index = 0; index < size(); ++index) all.emplace_back(tensoracle_weights_name(handle_, index));
    return all;
  }

  // See tensoracle_weights_describe for the fields.
  document describe() const { return document::from(tensoracle_weights_describe, handle_); }

 protected:
  const tensoracle_weights* handle_;
};

// Files, folders of them, or sharded indexes. Copies share the mappings.
// `variant`, such as "fp16", chooses among a folder's files.
class weights : public weights_view {
 public:
  explicit weights(const std::vector<std::filesystem::path>& paths, const std::string& variant = {})
      : weights_view(nullptr) {
    std::vector<const char*> names;
    for (const std::filesystem::path& path : paths) names.push_back(path.c_str());
    owner_.reset(detail::result_of<tensoracle_weights*>(tensoracle_weights_open_variant, names.data(),
                                                        names.size(), variant.c_str()),
                 tensoracle_weights_destroy);
    handle_ = owner_.get();
  }

 private:
  std::shared_ptr<tensoracle_weights> owner_;
};

}  // namespace tensoracle
