// Registering TensorRT plugin libraries. The rules are the core's: see c/plugin.h.
#pragma once

#include <NvInfer.h>

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "tensoracle/base.hpp"
#include "tensoracle/c/plugin.h"

namespace tensoracle {
namespace detail {

template <class Network, class = void>
inline constexpr bool holds_plugins = false;
template <class Network>
inline constexpr bool holds_plugins<Network, std::void_t<decltype(&Network::addPluginV3)>> = true;

// A registry gives its reasons only to a logger, which may not exist yet, or to an error recorder.
class first_complaint final : public nvinfer1::IErrorRecorder {
 public:
  explicit first_complaint(nvinfer1::IPluginRegistry& registry)
      : registry_(registry), previous_(registry.getErrorRecorder()) {
    if (previous_) previous_->incRefCount();
    registry.setErrorRecorder(this);
  }
  ~first_complaint() override {
    registry_.setErrorRecorder(previous_);
    if (previous_) previous_->decRefCount();
  }

  bool reportError(nvinfer1::ErrorCode, ErrorDesc description) noexcept override {
    if (!text_[0] && description) std::string_view(description).copy(text_, sizeof text_ - 1);
    return false;
  }
  ErrorDesc getErrorDesc(int32_t) const noexcept override { return text_; }
  int32_t getNbErrors() const noexcept override { return text_[0] != 0; }
  nvinfer1::ErrorCode getErrorCode(int32_t) const noexcept override {
    return nvinfer1::ErrorCode::kUNSPECIFIED_ERROR;
  }
  bool hasOverflowed() const noexcept override { return false; }
  void clear() noexcept override {}
  RefCount incRefCount() noexcept override { return 1; }
  RefCount decRefCount() noexcept override { return 1; }

 private:
  nvinfer1::IPluginRegistry& registry_;
  nvinfer1::IErrorRecorder* previous_;
  char text_[2048] = {};
};

template <class Creator>
std::string creator_line(const nvinfer1::IPluginCreatorInterface& base) {
  const auto& creator = static_cast<const Creator&>(base);
  const auto field = [](const char* text) { return std::string(text ? text : ""); };
  return field(creator.getPluginNamespace()) + '\t' + field(creator.getPluginName()) + '\t' +
         field(creator.getPluginVersion()) + '\n';
}

inline const char* list_creators(void* answer) noexcept try {
  std::string lines;
  int32_t count = 0;
  nvinfer1::IPluginCreatorInterface* const* creators = getPluginRegistry()->getAllCreators(&count);
  for (int32_t index = 0; index < count; ++index) {
    const std::string_view kind = creators[index]->getInterfaceInfo().kind;
    if (kind == "PLUGIN CREATOR_V3ONE")
      lines += creator_line<nvinfer1::IPluginCreatorV3One>(*creators[index]);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    if (kind == "PLUGIN CREATOR_V1") lines += creator_line<nvinfer1::IPluginCreator>(*creators[index]);
#pragma GCC diagnostic pop
  }
  return (*static_cast<std::string*>(answer) = lines).c_str();
} catch (...) {
  return nullptr;
}

inline const char* load_plugin_library(void* answer, const char* path) noexcept try {
  const first_complaint complaint(*getPluginRegistry());
  if (getPluginRegistry()->loadLibrary(path)) return nullptr;
  return (*static_cast<std::string*>(answer) = complaint.getErrorDesc(0)).c_str();
} catch (...) {
  return "out of memory";
}

// Call with TensorRT's messages after it has refused a plan. Throws if a plugin's creator was missing.
inline void diagnose_plugins(const std::string& messages) {
  call(tensoracle_plugins_diagnose, messages.c_str());
}

}  // namespace detail

// Checks that a file is a plugin library, without loading it.
inline void check_plugin(const std::string& path) { detail::call(tensoracle_plugin_check, path.c_str()); }

// Registers each library with TensorRT's global registry, once for the life of the process, and describes
// them. Throws for a missing file, a file that is no plugin library or has changed since it was loaded, a
// creator that another library has, and a TensorRT whose engines cannot hold plugins.
inline document register_plugins(const std::vector<std::string>& paths) {
#ifdef TRT_MAJOR_RTX
  const char* backend = "tensorrt_rtx";
#else
  const char* backend = "tensorrt";
#endif
  std::string answer;
  const tensoracle_plugin_registry registry{sizeof registry,
                                            &answer,
                                            backend,
                                            detail::holds_plugins<nvinfer1::INetworkDefinition>,
                                            detail::list_creators,
                                            detail::load_plugin_library};
  std::vector<const char*> names;
  for (const std::string& path : paths) names.push_back(path.c_str());
  return document::from(tensoracle_plugins_register, names.data(), names.size(), &registry);
}

}  // namespace tensoracle
