// NVIDIA's own plugins, which stand in for operators such as RoiAlign and DeformConv.
#pragma once

#include <dlfcn.h>

#include "tensoracle/detail/backend.hpp"
#include "tensoracle/plugins.hpp"

namespace tensoracle::detail {

// Empty on success. The library is opened, not linked: a program that needs no plugin may ship without it.
inline std::string load_standard_plugins() {
  const std::string version = ".so." + std::to_string(getInferLibMajorVersion());
#ifdef TENSORACLE_TENSORRT_LEAN
  std::string problem;
  const bool failed = load_plugin_library(&problem, ("libnvinfer_vc_plugin" + version).c_str()) != nullptr;
  return failed && problem.empty() ? "no reason was given" : problem;
#else
  const std::string name = "libnvinfer_plugin" + version;
  void* const library = dlopen(name.c_str(), RTLD_NOW);
  void* const initialize = library ? dlsym(library, "initLibNvInferPlugins") : nullptr;
  if (!initialize) return name + " could not be loaded";
  const complaints taken_names;
  nvinfer1::ILogger* const logger = &listener::instance();
  return reinterpret_cast<bool (*)(void*, const char*)>(initialize)(logger, "") ? "" : name + " failed";
#endif
}

// Once. Call it after the user's libraries are registered: the first creator of a name stays.
inline void register_standard_plugins() {
  if (is_rtx) return;
  [[maybe_unused]] static const bool registered = [] {
    const std::string problem = load_standard_plugins();
    // Most engines need none, and one that does names the plugin that it lacks.
    if (!problem.empty())
      tensoracle_log(TENSORACLE_LOG_INFO,
                     ("NVIDIA's standard plugins were not registered: " + problem).c_str());
    return problem.empty();
  }();
}

}  // namespace tensoracle::detail
