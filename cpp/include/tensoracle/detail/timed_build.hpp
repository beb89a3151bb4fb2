// TensorRT's side of a build with a timing cache. The core decides what is read, merged and saved.
#pragma once

#include <NvInfer.h>

#include "tensoracle/c/store.h"
#include "tensoracle/detail/backend.hpp"

namespace tensoracle::detail {

using host_memory = std::unique_ptr<nvinfer1::IHostMemory>;

// Null if the build fails. TensorRT-RTX times nothing.
inline host_memory build_plan(nvinfer1::IBuilder& builder, nvinfer1::INetworkDefinition& network,
                              nvinfer1::IBuilderConfig& config,
                              [[maybe_unused]] tensoracle_request* request) {
#ifdef TRT_MAJOR_RTX
  return host_memory(builder.buildSerializedNetwork(network, config));
#else
  using timing_cache = std::unique_ptr<nvinfer1::ITimingCache>;
  struct job {
    nvinfer1::IBuilder& builder;
    nvinfer1::INetworkDefinition& network;
    nvinfer1::IBuilderConfig& config;
    timing_cache timings;
    host_memory plan, merged;
  } work{builder, network, config, {}, {}, {}};
  tensoracle_timing_callbacks callbacks{};
  callbacks.struct_size = sizeof callbacks;
  callbacks.user = &work;
  callbacks.attach = [](void* user, const void* data, size_t size, int32_t* accepted) noexcept {
    job& self = *static_cast<job*>(user);
    const complaints ignored;
    self.timings.reset(self.config.createTimingCache(data, size));
    *accepted = self.timings && self.config.setTimingCache(*self.timings, false);
    return 0;
  };
  callbacks.build = [](void* user, int32_t* built) noexcept {
    job& self = *static_cast<job*>(user);
    self.plan.reset(self.builder.buildSerializedNetwork(self.network, self.config));
    *built = self.plan != nullptr;
    return 0;
  };
  callbacks.merge = [](void* user, const void* data, size_t size, const void** merged,
                       size_t* merged_size) noexcept {
    job& self = *static_cast<job*>(user);
    const complaints ignored;
    if (const timing_cache other{self.config.createTimingCache(data, size)})
      self.timings->combine(*other, false);
    self.merged.reset(self.timings->serialize());
    *merged = self.merged ? self.merged->data() : nullptr;
    *merged_size = self.merged ? self.merged->size() : 0;
    return 0;
  };
  call(tensoracle_request_build_with_timings, request, &callbacks);
  return std::move(work.plan);
#endif
}

}  // namespace tensoracle::detail
