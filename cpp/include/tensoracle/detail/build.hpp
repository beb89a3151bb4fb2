// Runs a graph function and TensorRT's builder for one request.
#pragma once

#include <functional>

#include "tensoracle/constants.hpp"
#include "tensoracle/detail/backend.hpp"
#include "tensoracle/detail/network_record.hpp"
#include "tensoracle/detail/standard_plugins.hpp"
#include "tensoracle/detail/timed_build.hpp"
#include "tensoracle/entry.hpp"

namespace tensoracle::detail {

using graph_function =
    std::function<void(nvinfer1::INetworkDefinition&, const weights_view&, constant_pool&)>;

#if !defined(TRT_MAJOR_RTX) && NV_TENSORRT_MAJOR < 11
inline constexpr uint32_t network_flags =
    1U << static_cast<uint32_t>(nvinfer1::NetworkDefinitionCreationFlag::kSTRONGLY_TYPED);
#else
// Every network is strongly typed, and the flag is deprecated.
inline constexpr uint32_t network_flags = 0;
#endif

// The configuration is read from the identity alone, so no setting can shape the plan without being in its
// key.
inline void add_profiles(nvinfer1::IBuilder& builder, const nvinfer1::INetworkDefinition& network,
                         nvinfer1::IBuilderConfig& config, const document& request) {
  for (size_t number = 0; number <= request.size("/identity/more_profiles"); ++number) {
    const std::string ranges =
        number ? "/identity/more_profiles/" + std::to_string(number - 1) : "/identity/inputs";
    nvinfer1::IOptimizationProfile* made = nullptr;
    for (int32_t index = 0; index < network.getNbInputs(); ++index) {
      const nvinfer1::ITensor& input = *network.getInput(index);
      dims shape = shape_of(input.getDimensions());
      if (!varies(shape) && !input.isShapeTensor()) continue;
      if (!made) made = builder.createOptimizationProfile();
      using which = nvinfer1::OptProfileSelector;
      for (const auto& [selector, bound] :
           {std::pair{which::kMIN, "/min"}, {which::kOPT, "/opt"}, {which::kMAX, "/max"}}) {
        const std::string place = ranges + pointer_to(input.getName()) + bound;
        shape.resize(request.size(place));
        for (size_t axis = 0; axis < shape.size(); ++axis)
          shape[axis] = request.integer(place + '/' + std::to_string(axis));
        if (input.isShapeTensor()) {
          made->setShapeValuesV2(input.getName(), selector, shape.data(), static_cast<int32_t>(shape.size()));
        } else {
          made->setDimensions(input.getName(), selector, tensorrt_shape(shape));
        }
      }
    }
    if (made) config.addOptimizationProfile(made);
  }
}

inline void apply_settings(nvinfer1::IBuilderConfig& config, const document& request) {
  using flag = nvinfer1::BuilderFlag;
  const std::string settings = "/identity/settings/";
  config.setBuilderOptimizationLevel(static_cast<int32_t>(request.integer(settings + "optimization_level")));
  request.integer(settings + "tf32") ? config.setFlag(flag::kTF32) : config.clearFlag(flag::kTF32);
  if (const int64_t limit = request.integer(settings + "workspace_limit", -1); limit >= 0)
    config.setMemoryPoolLimit(nvinfer1::MemoryPoolType::kWORKSPACE, static_cast<size_t>(limit));
#ifdef TRT_MAJOR_RTX
  const std::string capabilities = "/identity/target/compute_capabilities";
  const auto count = static_cast<int32_t>(request.size(capabilities));
  if (count) config.setNbComputeCapabilities(count);
  for (int32_t index = 0; index < count; ++index) {
    const complaints errors;
    const int64_t capability = request.integer(capabilities + '/' + std::to_string(index));
    if (config.setComputeCapability(static_cast<nvinfer1::ComputeCapability>(capability), index)) continue;
    throw errors.explain(TENSORACLE_INVALID_ARGUMENT,
                         "TensorRT-RTX cannot build for compute capability " + std::to_string(capability));
  }
#else
  if (request.integer(settings + "version_compatible")) config.setFlag(flag::kVERSION_COMPATIBLE);
  if (request.integer(settings + "exclude_lean_runtime")) config.setFlag(flag::kEXCLUDE_LEAN_RUNTIME);
  using level = nvinfer1::HardwareCompatibilityLevel;
  if (const std::string wanted = request.string(settings + "hardware_compatibility"); !wanted.empty())
    config.setHardwareCompatibilityLevel(wanted == "ampere_plus" ? level::kAMPERE_PLUS
                                                                 : level::kSAME_COMPUTE_CAPABILITY);
#endif
}

// So that a profile can tell each fused layer's types and shapes, and what it was made of. Call it once the
// network is recorded.
inline void keep_layer_details(nvinfer1::INetworkDefinition& network, nvinfer1::IBuilderConfig& config) {
  config.setProfilingVerbosity(nvinfer1::ProfilingVerbosity::kDETAILED);
  for (int32_t index = 0; index < network.getNbLayers(); ++index) {
    nvinfer1::ILayer& layer = *network.getLayer(index);
    const char* own = layer.getMetadata();
    const std::string name = layer.getName();
    if ((!own || !*own) && name.size() < 2048 && name.rfind("ONNXTRT_", 0) != 0)
      layer.setMetadata(("[Layer: " + name + ']').c_str());
  }
}

// A network, with all that it points to. A request's build callback defines one, and keeps it for the build.
class defined_network {
 public:
  // Runs the graph function, and delivers the network.
  defined_network(const graph_function& graph, tensoracle_request* request, const weights_view& declared)
      : request_(request) {
    const complaints errors;
    builder_.reset(nvinfer1::createInferBuilder(listener::instance()));
    if (!builder_) throw errors.explain(TENSORACLE_BUILD_FAILED, "TensorRT could not create a builder");
    builder_->setErrorRecorder(&listener::instance());
    register_standard_plugins();
    network_.reset(builder_->createNetworkV2(network_flags));
    if (!network_) throw errors.explain(TENSORACLE_BUILD_FAILED, "TensorRT could not create a network");
    constants_.emplace(*network_, declared);
    {
      // A refused layer is a null pointer, on which the graph function may crash: the reason is logged first.
      const complaints refusals(complaints::logged);
      graph(*network_, declared, *constants_);
      if (!refusals.text.empty())
        throw refusals.explain(TENSORACLE_BUILD_FAILED, "TensorRT refused part of the network");
    }
    call(tensoracle_request_set_network, request, record_network(*network_).c_str());
  }

  // Delivers the plan.
  void build() {
    const document described = document::from(tensoracle_request_describe, request_);
    const complaints errors;
    const std::unique_ptr<nvinfer1::IBuilderConfig> config(builder_->createBuilderConfig());
    if (!config) throw errors.explain(TENSORACLE_BUILD_FAILED, "TensorRT could not configure a build");
    // This mark has no getter, so the fingerprint could not tell an engine with it from one without.
    if (!described.string("/identity/graph/network").empty()) network_->unmarkUnfusedTensorsAsDebugTensors();
    if (described.integer("/split_products")) product_splitter(*network_).split();
    apply_settings(*config, described);
    keep_layer_details(*network_, *config);
    add_profiles(*builder_, *network_, *config, described);
    const host_memory plan = build_plan(*builder_, *network_, *config, request_);
    if (!plan) {
      throw errors.explain(TENSORACLE_BUILD_FAILED,
                           "TensorRT could not build '" + described.string("/identity/name") + "'");
    }
    call(tensoracle_request_add_notes, request_, json(json::object{{"log", errors.remarks}}).c_str());
    call(tensoracle_request_set_plan, request_, plan->data(), plan->size());
  }

 private:
  tensoracle_request* request_;
  std::unique_ptr<nvinfer1::IBuilder> builder_;
  std::unique_ptr<nvinfer1::INetworkDefinition> network_;
  std::optional<constant_pool> constants_;
};

}  // namespace tensoracle::detail
