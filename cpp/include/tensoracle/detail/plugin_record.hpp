// What a plugin layer holds: which plugin it is, and the fields that the engine will store for it.
#pragma once

#include "tensoracle/c/digest.h"
#include "tensoracle/detail/layer_fields.hpp"
#include "tensoracle/plugin_fields.hpp"

// Plugins of the second version are deprecated, and still in use.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace tensoracle::detail {

inline std::string digest_of(const void* data, size_t size) {
  char digest[TENSORACLE_DIGEST_SIZE];
  call(tensoracle_digest_bytes, size ? data : "", size, digest);
  return digest;
}

inline std::string plugin_label(const char* space, const char* name, const char* version) {
  return std::string(space ? space : "") + "::" + (name ? name : "") + ' ' + (version ? version : "");
}

inline void record_plugin(layer_fields& record, nvinfer1::IPluginV2& plugin) {
  record.put("plugin",
             plugin_label(plugin.getPluginNamespace(), plugin.getPluginType(), plugin.getPluginVersion()));
  std::vector<char> state(plugin.getSerializationSize());
  plugin.serialize(state.data());
  record.put("plugin.state", digest_of(state.data(), state.size()));
}

inline void record_plugin(layer_fields& record, nvinfer1::IPluginV3& plugin) {
  using capability = nvinfer1::PluginCapabilityType;
  const auto find = [&](capability type, std::string_view kind) {
    nvinfer1::IPluginCapability* found = plugin.getCapabilityInterface(type);
    return found && found->getInterfaceInfo().kind == kind ? found : nullptr;
  };
  auto* core = static_cast<nvinfer1::IPluginV3OneCore*>(find(capability::kCORE, "PLUGIN_V3ONE_CORE"));
  auto* runtime =
      static_cast<nvinfer1::IPluginV3OneRuntime*>(find(capability::kRUNTIME, "PLUGIN_V3ONE_RUNTIME"));
  const nvinfer1::PluginFieldCollection* stored = core && runtime ? runtime->getFieldsToSerialize() : nullptr;
  if (!stored) return record.put("unreadable", "the plugin's fields");
  record.put("plugin",
             plugin_label(core->getPluginNamespace(), core->getPluginName(), core->getPluginVersion()));
  for (int32_t index = 0; index < stored->nbFields; ++index) {
    const nvinfer1::PluginField& field = stored->fields[index];
    const size_t size = field.data ? plugin_fields::size_of(field) : 0;
    const std::string type = enum_name(field.type);
    record.put("plugin." + std::to_string(index) + '.' + (field.name ? field.name : ""),
               std::to_string(field.length) + " of " + type.substr(type.find('.') + 1) + ", " +
                   digest_of(field.data, size));
  }
}

}  // namespace tensoracle::detail

#pragma GCC diagnostic pop
