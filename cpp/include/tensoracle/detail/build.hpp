// Runs a graph function and TensorRT's builder for one request.
#pragma once

#include <functional>

#include "tensoracle/constants.hpp"
#include "tensoracle/detail/backend.hpp"
#include "tensoracle/detail/layer_record.hpp"
#include "tensoracle/entry.hpp"

namespace tensoracle::detail {

using graph_function =
    std::function<void(nvinfer1::INetworkDefinition&, const weights_view&, constant_pool&)>;

inline json record_tensor(const nvinfer1::ITensor& tensor, bool input) {
  const complaints errors;
  const nvinfer1::Dims shape = tensor.getDimensions();
  if (shape.nbDims < 0) {
    throw errors.explain(TENSORACLE_BUILD_FAILED,
                         "TensorRT cannot work out the shape of '" + std::string(tensor.getName()) + "'");
  }
  return json::object{{"name", tensor.getName()},
                      {"input", input},
                      {"dtype", dtype_text(element_type(tensor.getType()))},
                      {"shape", shape_of(shape)},
                      {"shape_tensor", tensor.isShapeTensor() && (input || !tensor.isExecutionTensor())}};
}

// The document that tensoracle_request_set_network takes.
inline json record_network(nvinfer1::INetworkDefinition& network) {
  std::vector<json> tensors, layers;
  for (int32_t index = 0; index < network.getNbInputs(); ++index)
    tensors.push_back(record_tensor(*network.getInput(index), true));
  for (int32_t index = 0; index < network.getNbOutputs(); ++index)
    tensors.push_back(record_tensor(*network.getOutput(index), false));
  const complaints ignored(complaints::silent);
  bool fp32_products = false;
  for (int32_t index = 0; index < network.getNbLayers(); ++index) {
    nvinfer1::ILayer& layer = *network.getLayer(index);
    layers.emplace_back(layer_record(layer).fields);
    using kind = nvinfer1::LayerType;
    for (const kind product : {kind::kMATRIX_MULTIPLY, kind::kCONVOLUTION, kind::kDECONVOLUTION,
                               kind::kEINSUM, kind::kATTENTION_INPUT})
      fp32_products |=
          layer.getType() == product && layer.getInput(0)->getType() == nvinfer1::DataType::kFLOAT;
  }
  return json::object{{"tensors", tensors}, {"layers", layers}, {"fp32_products", fp32_products}};
}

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
      if (!varies(shape)) continue;
      if (!made) made = builder.createOptimizationProfile();
      using which = nvinfer1::OptProfileSelector;
      for (const auto& [selector, bound] :
           {std::pair{which::kMIN, "/min/"}, {which::kOPT, "/opt/"}, {which::kMAX, "/max/"}}) {
        for (size_t axis = 0; axis < shape.size(); ++axis)
          shape[axis] = request.integer(ranges + pointer_to(input.getName()) + bound + std::to_string(axis));
        made->setDimensions(input.getName(), selector, tensorrt_shape(shape));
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
  using level = nvinfer1::HardwareCompatibilityLevel;
  if (const std::string wanted = request.string(settings + "hardware_compatibility"); !wanted.empty())
    config.setHardwareCompatibilityLevel(wanted == "ampere_plus" ? level::kAMPERE_PLUS
                                                                 : level::kSAME_COMPUTE_CAPABILITY);
#endif
}

using host_memory = std::unique_ptr<nvinfer1::IHostMemory>;

// TensorRT builds with the timings of earlier builds, and adds this one's to them.
inline host_memory build_plan(nvinfer1::IBuilder& builder, nvinfer1::INetworkDefinition& network,
                              nvinfer1::IBuilderConfig& config,
                              [[maybe_unused]] tensoracle_request* request) {
#ifdef TRT_MAJOR_RTX
  return host_memory(builder.buildSerializedNetwork(network, config));
#else
  const auto saved_timings = [&] {
    const blob saved(result_of<tensoracle_blob*>(tensoracle_request_read_timings, request));
    return std::unique_ptr<nvinfer1::ITimingCache>(
        saved ? config.createTimingCache(tensoracle_blob_data(saved.get()), tensoracle_blob_size(saved.get()))
              : nullptr);
  };
  std::unique_ptr<nvinfer1::ITimingCache> timings;
  {
    const complaints ignored;
    timings = saved_timings();
    if (!timings || !config.setTimingCache(*timings, false)) {
      timings.reset(config.createTimingCache(nullptr, 0));
      if (timings && !config.setTimingCache(*timings, false)) timings.reset();
    }
  }
  host_memory plan(builder.buildSerializedNetwork(network, config));
  if (!plan || !timings) return plan;
  const complaints ignored;
  // Other processes may have added to the file meanwhile.
  if (const auto latest = saved_timings()) timings->combine(*latest, false);
  if (const host_memory content(timings->serialize()); content && content->size())
    call(tensoracle_request_write_timings, request, content->data(), content->size());
  return plan;
#endif
}

// The request's build callback: delivers the network and, unless `define_only`, the plan.
inline void build(const graph_function& graph, tensoracle_request* request, const weights_view& declared,
                  bool define_only) {
  const document described = document::from(tensoracle_request_describe, request);
  complaints errors;
  const std::unique_ptr<nvinfer1::IBuilder> builder(nvinfer1::createInferBuilder(listener::instance()));
  if (!builder) throw errors.explain(TENSORACLE_BUILD_FAILED, "TensorRT could not create a builder");
  builder->setErrorRecorder(&listener::instance());
  // Every network is strongly typed in these versions, so it takes no flag.
  const std::unique_ptr<nvinfer1::INetworkDefinition> network(builder->createNetworkV2(0));
  const std::unique_ptr<nvinfer1::IBuilderConfig> config(builder->createBuilderConfig());
  if (!network || !config)
    throw errors.explain(TENSORACLE_BUILD_FAILED, "TensorRT could not create a network");
  constant_pool constants(*network, declared);
  {
    // A refused layer is a null pointer, on which the graph function may crash: the reason is logged first.
    const complaints refusals(complaints::logged);
    graph(*network, declared, constants);
    if (!refusals.text.empty())
      throw refusals.explain(TENSORACLE_BUILD_FAILED, "TensorRT refused part of the network");
  }
  call(tensoracle_request_set_network, request, record_network(*network).c_str());
  if (define_only) return;
  errors.text.clear();
  apply_settings(*config, described);
  add_profiles(*builder, *network, *config, described);
  const host_memory plan = build_plan(*builder, *network, *config, request);
  if (!plan) {
    throw errors.explain(TENSORACLE_BUILD_FAILED,
                         "TensorRT could not build '" + described.string("/identity/name") + "'");
  }
  call(tensoracle_request_set_plan, request, plan->data(), plan->size());
}

}  // namespace tensoracle::detail
