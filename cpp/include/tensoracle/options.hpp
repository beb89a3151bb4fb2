// What a caller declares about an engine, and its translation for the core, which validates it.
#pragma once

#include <chrono>

#include "tensoracle/detail/json.hpp"
#include "tensoracle/tensor.hpp"

namespace tensoracle {

// A string, a boolean, an integer, a finite number or nullptr: each enters the key as it does from Python.
class param {
 public:
  param() = default;
  template <class T,
            std::enable_if_t<std::is_arithmetic_v<T> || std::is_convertible_v<T, std::string>, int> = 0>
  param(const T& value) : value_(value) {}
  param(std::nullptr_t) {}

  const detail::json& encoded() const { return value_; }

 private:
  detail::json value_;
};

// Inputs, and the outputs that they must give: abs(found - expected) <= atol + rtol * abs(expected).
struct sample {
  std::map<std::string, tensor> inputs, outputs;
  double atol = 0, rtol = 0;
};

using profile = std::map<std::string, range>;

// What open_engine and load_engine have in common. An empty field means the default.
struct engine_options {
  std::string name;
  // If not empty, it must list every output.
  std::map<std::string, tensor_spec> io;
  std::vector<std::filesystem::path> plugins;
  int device = -1;  // the calling thread's current device
  std::filesystem::path cache_dir;
  // Read-only caches that are searched too. Unset, they are the environment's.
  std::optional<std::vector<std::filesystem::path>> cache_layers;
};

// Without a path, `name` or the start of `key` must single out one entry of the cache.
struct load_options : engine_options {
  std::string key;
  bool latest = false;  // of several entries with `name`, take the last to be built
};

// For load_plan. `name` is not used.
struct plan_options : engine_options {
  // For each profile, the ranges of the shape tensors' values, where TensorRT does not report them.
  std::vector<profile> value_ranges;
  bool allow_host_code = false;  // which a version-compatible plan carries
};

// docs/python-api.md describes each field.
struct builder_options : engine_options {
  // Stands for the graph, so change it whenever that changes. If it is empty, the graph function runs on
  // every open, and the network that it defines enters the key.
  std::string graph_version;
  std::map<std::string, param> params;
  std::vector<std::filesystem::path> weights, graph_files;
  profile inputs;
  std::vector<profile> more_profiles;
  std::vector<sample> samples;

  std::optional<int64_t> workspace_limit;
  std::optional<int> optimization_level;
  bool tf32 = false;
  std::vector<int> compute_capabilities;  // TensorRT-RTX only
  bool version_compatible = false;        // TensorRT only
  std::string hardware_compatibility;     // TensorRT only: "ampere_plus" or "same_compute_capability"

  bool force_rebuild = false;
  // Unset, these three follow the environment.
  std::optional<bool> no_build, check_graph;
  std::optional<std::chrono::duration<double>> lock_timeout;

  bool exclude_lean_runtime = false;  // with version_compatible
};

namespace detail {

inline json encode_io(const std::map<std::string, tensor_spec>& io) {
  std::map<std::string, json::object> encoded;
  for (const auto& [name, spec] : io) {
    json::object& fields = encoded[name];
    if (spec.dtype != TENSORACLE_DTYPE_UNKNOWN) fields["dtype"] = dtype_text(spec.dtype);
    if (spec.shape) fields["shape"] = *spec.shape;
  }
  return unless_empty(encoded);
}

inline json encode_profile(const profile& ranges) {
  json::object encoded;
  for (const auto& [name, bounds] : ranges)
    encoded[name] = json::object{{"min", bounds.min}, {"opt", bounds.opt}, {"max", bounds.max}};
  return encoded;
}

inline json::object encode_shared(const engine_options& options, const json& backend, int device) {
  return {{"name", unless_empty(options.name)},
          {"backend", backend},
          {"device", device},
          {"cache_dir", unless_empty(options.cache_dir)},
          {"cache_layers", options.cache_layers}};
}

inline json encode_declaration(const builder_options& options, const json& backend, int device,
                               bool will_load) {
  std::vector<json> profiles{encode_profile(options.inputs)};
  for (const profile& ranges : options.more_profiles) profiles.push_back(encode_profile(ranges));
  json::object params;
  for (const auto& [name, value] : options.params) params[name] = value.encoded();
  json::object fields{{"graph_version", unless_empty(options.graph_version)},
                      {"params", params},
                      {"weights", options.weights},
                      {"graph_files", options.graph_files},
                      {"plugins", options.plugins},
                      {"profiles", profiles},
                      {"io", encode_io(options.io)},
                      {"workspace_limit", options.workspace_limit},
                      {"optimization_level", options.optimization_level},
                      {"tf32", options.tf32},
                      {"compute_capabilities", options.compute_capabilities},
                      {"version_compatible", options.version_compatible},
                      {"exclude_lean_runtime", options.exclude_lean_runtime},
                      {"hardware_compatibility", unless_empty(options.hardware_compatibility)},
                      {"force_rebuild", options.force_rebuild},
                      {"no_build", options.no_build},
                      {"check_graph", options.check_graph},
                      {"will_load", will_load}};
  if (options.lock_timeout && options.lock_timeout->count() != HUGE_VAL)
    fields["lock_timeout"] = options.lock_timeout->count();
  fields.merge(encode_shared(options, backend, device));
  return fields;
}

}  // namespace detail
}  // namespace tensoracle
