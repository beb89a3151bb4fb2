#include "identity/declaration.hpp"

#include <algorithm>
#include <charconv>

#include "platform/process.hpp"
#include "signature/declared_io.hpp"

namespace tensoracle::core {
namespace {

template <class... Parts>
[[noreturn]] void refuse_declaration(const Parts&... parts) {
  fail(TENSORACLE_INVALID_ARGUMENT, parts...);
}

int64_t integer_in(const Json& value, const char* name, int64_t low, int64_t high) {
  if (!value.is_number_integer() || value.get<int64_t>() < low || value.get<int64_t>() > high) {
    refuse_declaration(name, " is ", dump_json(value), "; it must be an integer ",
                       high == INT64_MAX ? text("of at least ", low) : text("from ", low, " to ", high));
  }
  return value;
}

Json parse_settings(const Json& root, const Backend& backend) {
  Json settings = {{"optimization_level",
                    integer_in(root.value("optimization_level", Json(3)), "optimization_level", 0, 5)},
                   {"tf32", root.value("tf32", false)}};
  if (root.contains("workspace_limit")) {
    settings["workspace_limit"] = integer_in(root.at("workspace_limit"), "workspace_limit", 0, INT64_MAX);
  }
  if (root.value("refittable", false)) settings["refittable"] = true;
  if (root.value("version_compatible", false)) settings["version_compatible"] = true;
  if (root.value("exclude_lean_runtime", false)) {
    if (!settings.contains("version_compatible"))
      refuse_declaration("exclude_lean_runtime needs version_compatible: no other plan holds a runtime");
    settings["exclude_lean_runtime"] = true;
  }
  if (root.contains("hardware_compatibility")) {
    const std::string level = root.at("hardware_compatibility");
    if (level != "ampere_plus" && level != "same_compute_capability") {
      refuse_declaration("hardware_compatibility is ", quote(level),
                         "; use 'ampere_plus' or 'same_compute_capability'");
    }
    settings["hardware_compatibility"] = level;
  }
  if (backend.is_rtx()) {
    for (const char* unsupported : {"version_compatible", "hardware_compatibility"}) {
      if (!settings.contains(unsupported)) continue;
      fail(TENSORACLE_BACKEND_ERROR, "TensorRT-RTX has no ", unsupported,
           " setting: its plans are portable among GPUs and tied to one version. Leave it out, or use the "
           "'tensorrt' backend.");
    }
  } else if (settings.at("tf32") && environment("NVIDIA_TF32_OVERRIDE") == "0") {
    // TensorRT's builder obeys the variable, so the plan is the one without TF32.
    settings["tf32"] = false;
  }
  return settings;
}

void check_declared_fields(const Json& root) {
  check_fields(root,
               {"name",
                "backend",
                "graph_version",
                "params",
                "model",
                "weights",
                "plugins",
                "graph_files",
                "profiles",
                "optimization_level",
                "workspace_limit",
                "tf32",
                "compute_capabilities",
                "refittable",
                "version_compatible",
                "exclude_lean_runtime",
                "hardware_compatibility",
                "io",
                "device",
                "cache_dir",
                "cache_layers",
                "force_rebuild",
                "no_build",
                "check_graph",
                "lock_timeout",
                "miss_reason",
                "will_load"},
               "the declaration");
  check_fields(root.at("backend"), {"name", "version"}, "the backend");
  for (const Json& profile : root.value("profiles", Json::array())) {
    for (const auto& input : profile.items())
      check_fields(input.value(), {"min", "opt", "max"}, "the range of " + quote(input.key()));
  }
  const Json io = root.value("io", Json::object());
  for (const auto& tensor : io.items())
    check_fields(tensor.value(), {"dtype", "shape"}, "what io says of " + quote(tensor.key()));
}

EngineDeclaration read_declaration(const Json& root) {
  check_declared_fields(root);
  EngineDeclaration result;
  result.name = root.value("name", "");
  if (result.name.empty() || result.name.size() > 255 || result.name.find('\0') != std::string::npos) {
    refuse_declaration("name must have 1 to 255 bytes and no NUL");
  }
  result.graph = Json::object();
  if (root.contains("graph_version")) result.graph["version"] = root.at("graph_version").get<std::string>();
  if (result.graph.value("version", "given").empty())
    refuse_declaration(
        "graph_version is empty; give the graph a version, or leave it out to go by the graph's network");
  if (!root.value("params", Json()).empty()) result.graph["params"] = root.at("params");
  result.model = root.value("model", Json());
  for (const auto& [field, paths] : {std::pair{"weights", &result.weights},
                                     {"plugins", &result.plugins},
                                     {"graph_files", &result.graph_files}}) {
    if (root.contains(field)) root.at(field).get_to(*paths);
    for (const std::string& path : *paths) {
      if (path.find('\0') != path.npos) refuse_declaration("the path ", quote(path), " has a NUL in it");
    }
  }
  result.profiles = parse_profiles(root.value("profiles", Json::array()));
  result.io = root.value("io", Json());
  validate_declared_io(result.io);
  result.backend = parse_backend(root.at("backend"));
  result.settings = parse_settings(root, result.backend);

  std::vector<int>& capabilities = result.compute_capabilities;
  for (const Json& item : root.value("compute_capabilities", Json::array())) {
    capabilities.push_back(static_cast<int>(integer_in(item, "a compute capability (such as 89)", 50, 999)));
  }
  std::sort(capabilities.begin(), capabilities.end());
  capabilities.erase(std::unique(capabilities.begin(), capabilities.end()), capabilities.end());
  if (!capabilities.empty() && !result.backend.is_rtx()) {
    fail(TENSORACLE_BACKEND_ERROR,
         "compute_capabilities is for TensorRT-RTX. TensorRT builds for the GPU at hand; see "
         "hardware_compatibility.");
  }

  result.device = static_cast<int>(integer_in(root.value("device", Json(-1)), "device", -1, 1 << 16));
  result.cache = locate_cache(root);
  result.force_rebuild = root.value("force_rebuild", false);
  result.miss_reason = root.value("miss_reason", "");
  result.will_load = root.value("will_load", false);
  result.no_build = root.value("no_build", environment_flag("TENSORACLE_NO_BUILD"));
  result.check_graph = root.value("check_graph", environment_flag("TENSORACLE_CHECK_GRAPH"));
  result.lock_timeout = root.contains("lock_timeout") ? root.at("lock_timeout").get<double>()
                                                      : environment_seconds("TENSORACLE_LOCK_TIMEOUT");
  if (result.lock_timeout.value_or(0) < 0) refuse_declaration("lock_timeout is negative");
  if (result.force_rebuild && result.no_build)
    refuse_declaration("force_rebuild was asked for, but no_build or TENSORACLE_NO_BUILD forbids building");
  return result;
}

}  // namespace

Backend parse_backend(const Json& backend) {
  Backend result{backend.at("name"), backend.at("version")};
  if (result.name != "tensorrt" && result.name != "tensorrt_rtx" && result.name != "tensorrt_lean") {
    refuse_declaration("there is no backend ", quote(result.name),
                       "; use 'tensorrt', 'tensorrt_rtx' or 'tensorrt_lean'");
  }
  return result;
}

Json parse_options(const char* source, const char* what) {
  Json root = parse_json(required(source, what), TENSORACLE_INVALID_ARGUMENT, what);
  if (!root.is_object()) refuse_declaration(what, " is not a JSON object");
  for (auto field = root.begin(); field != root.end();)
    field = field->is_null() ? root.erase(field) : ++field;
  return root;
}

void check_fields(const Json& object, const std::vector<std::string>& known, const std::string& what) {
  if (!object.is_object()) return;
  for (const auto& field : object.items()) {
    if (field.value().is_null() || std::count(known.begin(), known.end(), field.key())) continue;
    std::string fields;
    for (const std::string& name : known) fields += text(fields.empty() ? "" : ", ", name);
    refuse_declaration(what, " has the unknown field ", quote(field.key()), "; its fields are ", fields);
  }
}

EngineDeclaration parse_declaration(const char* source) {
  const Json root = parse_options(source, "the declaration");
  return read_json(TENSORACLE_INVALID_ARGUMENT, "the declaration", [&] { return read_declaration(root); });
}

std::optional<double> environment_seconds(const char* name) {
  const std::string value = environment(name);
  if (value.empty()) return {};
  double seconds = -1;
  const char* end = value.data() + value.size();
  if (std::from_chars(value.data(), end, seconds).ptr != end || !(seconds >= 0)) {
    refuse_declaration(name, " is ", quote(value), "; set it to a number of seconds");
  }
  return seconds;
}

}  // namespace tensoracle::core
