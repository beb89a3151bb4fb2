// Listing and pruning a cache. tensoracle/c/cache.h describes the documents.
#pragma once

#include <chrono>

#include "tensoracle/base.hpp"
#include "tensoracle/c/cache.h"
#include "tensoracle/detail/json.hpp"

namespace tensoracle {

class cache {
 public:
  // An empty `folder` means the one that the environment names.
  explicit cache(std::string folder = {}) : folder_(std::move(folder)) {}

  document list() const { return document::from(tensoracle_cache_list, options("").c_str()); }

  // These change nothing: pass the plan to prune().
  document plan_unused_for(std::chrono::seconds time) const {
    return plan("\"unused_for\":" + std::to_string(time.count()));
  }
  document plan_max_size(uint64_t bytes) const { return plan("\"max_size\":" + std::to_string(bytes)); }
  document plan_keep(size_t count) const { return plan("\"keep\":" + std::to_string(count)); }
  document plan_removal(const std::string& key) const { return plan("\"keys\":[" + literal(key) + "]"); }

  static document prune(const document& plan) { return document::from(tensoracle_cache_prune, plan.json()); }

  static document inspect(const std::string& path) {
    return document::from(tensoracle_cache_inspect, path.c_str(), 0);
  }
  // Reads the whole file, and throws if it is damaged.
  static document verify(const std::string& path) {
    return document::from(tensoracle_cache_inspect, path.c_str(), 1);
  }

 private:
  static std::string literal(const std::string& text) { return detail::json(text).c_str(); }
  std::string options(const std::string& field) const {
    if (folder_.empty()) return "{" + field + "}";
    return "{\"cache_dir\":" + literal(folder_) + (field.empty() ? "" : ",") + field + "}";
  }
  document plan(const std::string& rule) const {
    return document::from(tensoracle_cache_plan_prune, options(rule).c_str());
  }

  std::string folder_;
};

}  // namespace tensoracle
