// A plan loaded onto a GPU.
#pragma once

#include "tensoracle/detail/data_type.hpp"
#include "tensoracle/detail/kernel_cache.hpp"
#include "tensoracle/gpu.hpp"
#include "tensoracle/options.hpp"
#include "tensoracle/plugins.hpp"

namespace tensoracle::detail {

// Destroys with the object's device current. In a forked child that fails, and the object is left alone: its
// destructor would call CUDA, and wait for threads that the child lacks.
struct destroy_on_device {
  template <class Owner>
  void operator()(Owner* owner) const noexcept {
    if (tensoracle_gpu_push(owner->device, nullptr) != TENSORACLE_OK) return;
    delete owner;
    tensoracle_gpu_pop();
  }
};

// TensorRT-RTX's verdict on a plan. It also faults plans that work, so it only explains a failure.
inline std::string diagnose_plan([[maybe_unused]] nvinfer1::IRuntime& runtime,
                                 [[maybe_unused]] const void* plan, [[maybe_unused]] size_t size) {
  std::string text;
#ifdef TRT_MAJOR_RTX
  uint64_t flags = 0;
  runtime.getEngineValidity(plan, static_cast<int64_t>(size), &flags);
  for (const char* reason : {"VERSION_MISMATCH", "UNSUPPORTED_CC", "OLD_CUDA_DRIVER", "OLD_CUDA_RUNTIME",
                             "INSUFFICIENT_GPU_MEMORY", "MALFORMED_ENGINE", "CUDA_ERROR"}) {
    if (flags & 1) text.append("\n  TensorRT-RTX's diagnosis: ").append(reason);
    flags >>= 1;
  }
#endif
  return text;
}

// Create it with its device current.
struct loaded_engine {
  loaded_engine(entry_handle opened, int ordinal, const json& io)
      : stored(std::move(opened)), facts(stored.get()), device(ordinal) {
    deserialize();
    read_tensors();
    call(tensoracle_entry_loaded, stored.get(), describe().c_str(), io.c_str());
    kernels.emplace(*engine, stored.get(), device);
  }

  // The document that tensoracle_signature_create takes. `shapes` are those of a context, if one is at hand.
  json describe(const std::vector<tensoracle_binding>& shapes = {}) const {
    std::vector<json::object> tensors;
    for (const std::string& name : names) {
      const char* id = name.c_str();
      tensors.push_back({{"name", name},
                         {"input", inputs.count(name) != 0},
                         {"dtype", dtype_text(element_type(engine->getTensorDataType(id)))},
                         {"shape", shape_of(engine->getTensorShape(id))},
                         {"host", engine->getTensorLocation(id) == nvinfer1::TensorLocation::kHOST},
                         {"shape_tensor", engine->isShapeInferenceIO(id)},
                         {"linear", engine->getTensorFormat(id) == nvinfer1::TensorFormat::kLINEAR},
                         {"data_dependent", !shapes.empty() && varies(shapes[tensors.size()])}});
    }
    std::vector<json> ranges;
    for (const profile& each : profiles) ranges.push_back(encode_profile(each));
    return json::object{{"tensors", tensors}, {"profiles", ranges}};
  }

  bool ranged() const { return !profiles.front().empty(); }

  // Destroyed last to first.
  entry_handle stored;
  entry facts;
  int device;
  std::unique_ptr<nvinfer1::IRuntime> runtime;
  std::unique_ptr<nvinfer1::ICudaEngine> engine;
  std::optional<kernel_cache> kernels;
  std::vector<std::string> names;  // in the signature's order: inputs first
  std::map<std::string, tensor_spec> inputs, outputs;
  std::vector<profile> profiles;
  int64_t workspace_size = 0;

 private:
  void deserialize() {
    complaints errors;
    runtime.reset(nvinfer1::createInferRuntime(listener::instance()));
    if (!runtime) throw errors.explain(TENSORACLE_LOAD_FAILED, "TensorRT could not create a runtime");
    runtime->setErrorRecorder(&listener::instance());
    // Such a plan carries the lean runtime of the version that built it.
    if (facts.facts.integer("/identity/settings/version_compatible")) runtime->setEngineHostCodeAllowed(true);
    size_t size = 0;
    const void* plan = tensoracle_entry_plan(stored.get(), &size);
    engine.reset(runtime->deserializeCudaEngine(plan, size));
    if (engine) return;
    diagnose_plugins(errors.text);
    errors.text += diagnose_plan(*runtime, plan, size);
    throw errors.explain(TENSORACLE_LOAD_FAILED, std::string(backend_name) + ' ' + backend_version() +
                                                     " could not load '" + facts.name + "'");
  }

  void read_tensors() {
    workspace_size = engine->getDeviceMemorySizeV2();
    profiles.resize(static_cast<size_t>(std::max(engine->getNbOptimizationProfiles(), 1)));
    for (int32_t index = 0; index < engine->getNbIOTensors(); ++index) {
      const char* name = engine->getIOTensorName(index);
      const bool input = engine->getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT;
      const dims shape = shape_of(engine->getTensorShape(name));
      names.insert(input ? names.begin() + static_cast<ptrdiff_t>(inputs.size()) : names.end(), name);
      (input ? inputs : outputs)[name] = {element_type(engine->getTensorDataType(name)), shape};
      for (size_t number = 0; input && varies(shape) && number < profiles.size(); ++number) {
        using which = nvinfer1::OptProfileSelector;
        const auto bound = [&](which selector) {
          return shape_of(engine->getProfileShape(name, static_cast<int32_t>(number), selector));
        };
        profiles[number][name] = {bound(which::kMIN), bound(which::kOPT), bound(which::kMAX)};
      }
    }
  }
};

}  // namespace tensoracle::detail
