// A plan loaded onto a GPU: the callbacks of c/backend.h. The core calls them in turn, with the device
// current.
#pragma once

#include "tensoracle/c/engine.h"
#include "tensoracle/callback.hpp"
#include "tensoracle/detail/context.hpp"
#include "tensoracle/detail/standard_plugins.hpp"
#include "tensoracle/entry.hpp"
#include "tensoracle/gpu.hpp"
#include "tensoracle/options.hpp"
#include "tensoracle/plugins.hpp"

namespace tensoracle::detail {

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

inline std::string advice_for_this_gpu() {
  const auto capability = static_cast<int32_t>(describe_gpu(-1).integer("/kind/compute_capability"));
  const std::string advice =
      document::from(tensoracle_backend_advise, describe_backend().c_str(), capability).string("/advice");
  return advice.empty() ? "" : "\n  " + advice;
}

class loaded_engine {
 public:
  // The table owns the new object: its `release` destroys it.
  static tensoracle_backend lend(entry_handle opened) {
    tensoracle_backend table{};
    table.struct_size = sizeof table;
    table.user = new loaded_engine(std::move(opened));
    table.release = [](void* user) { delete &self(user); };
    table.load = [](void* user, tensoracle_deliver deliver, void* sink) {
      return thread_barrier::run([&] {
        size_t size = 0;
        const void* plan = tensoracle_entry_plan(self(user).stored.get(), &size);
        self(user).load(self(user), plan, size, deliver, sink);
      });
    };
    table.load_plan = [](void* user, const void* plan, size_t size, void** plan_user,
                         tensoracle_deliver deliver, void* sink) {
      return thread_barrier::run([&] { *plan_user = &self(user).add_plan(plan, size, deliver, sink); });
    };
    table.create_context = [](void* user, tensoracle_strategy strategy, void** made) {
      return thread_barrier::run([&] { *made = self(user).create_context(strategy).release(); });
    };
    table.attach = [](void*, void* lent, int32_t number, void* activations, void* stream) {
      return thread_barrier::run([&] { static_cast<context*>(lent)->attach(number, activations, stream); });
    };
    table.destroy_context = [](void*, void* lent) { delete static_cast<context*>(lent); };
    table.set_shapes = [](void*, void* lent, tensoracle_binding* const* tensors) {
      return thread_barrier::run([&] { static_cast<context*>(lent)->set_shapes(tensors); });
    };
    table.enqueue = [](void*, void* lent, void* const* addresses, void* stream, int32_t capturing) -> int {
      bool refused = false;
      const int failed = thread_barrier::run(
          [&] { refused = !static_cast<context*>(lent)->enqueue(addresses, stream, capturing != 0); });
      return refused ? TENSORACLE_NOT_CAPTURABLE : failed;
    };
    lend_kernels(table);
    return table;
  }

 private:
  explicit loaded_engine(entry_handle opened) : stored(std::move(opened)), facts(stored.get()) {}
  explicit loaded_engine(tensoracle_entry* borrowed) : facts(borrowed) {}
  static loaded_engine& self(void* user) { return *static_cast<loaded_engine*>(user); }

  // A program's first plan is this object's own. The others use its runtime and its cache of kernels.
  loaded_engine& add_plan(const void* plan, size_t size, tensoracle_deliver deliver, void* sink) {
    loaded_engine& added = engine ? *more_plans.emplace_back(new loaded_engine(stored.get())) : *this;
    added.load(*this, plan, size, deliver, sink);
    return added;
  }

  void load(loaded_engine& owner, const void* plan, size_t size, tensoracle_deliver deliver, void* sink) {
    first = &owner;
    if (!first->runtime) first->start_runtime();
    deserialize(plan, size);
    const std::string description = describe().c_str();
    deliver(sink, description.data(), description.size());
  }

  void start_runtime() {
    complaints errors;
    runtime.reset(nvinfer1::createInferRuntime(listener::instance()));
    if (!runtime || !errors.text.empty()) {
      // A runtime that could not start CUDA is half made. Any call crashes, and so does its destructor.
      static_cast<void>(runtime.release());
      errors.text += "\n`tensoracle doctor` checks that the driver is new enough for this build.";
      throw errors.explain(TENSORACLE_LOAD_FAILED,
                           std::string(backend_name) + ' ' + backend_version() + " could not start");
    }
    register_standard_plugins();
    runtime->setErrorRecorder(&listener::instance());
    // Such a plan may carry plugins, and the lean runtime of the version that built it.
    if (facts.facts.integer("/identity/settings/version_compatible")) runtime->setEngineHostCodeAllowed(true);
  }

  void deserialize(const void* plan, size_t size) {
    complaints errors;
    engine.reset(first->runtime->deserializeCudaEngine(plan, size));
    if (engine) return;
    diagnose_plugins(errors.text);
    errors.text += diagnose_plan(*first->runtime, plan, size) + advice_for_this_gpu();
    throw errors.explain(TENSORACLE_LOAD_FAILED, std::string(backend_name) + ' ' + backend_version() +
                                                     " could not load '" + facts.name + "'");
  }

  bool is_linear(const char* name) const {
    for (int32_t number = 0; number < engine->getNbOptimizationProfiles(); ++number) {
      if (engine->getTensorFormat(name, number) != nvinfer1::TensorFormat::kLINEAR) return false;
    }
    return true;
  }

  // An entry knows these from its declaration. Of a bare plan only TensorRT can tell them, and it may not.
  void add_value_ranges(const char* name, const dims& shape, std::vector<profile>& profiles) const {
    if (!facts.facts.integer("/identity/bare_plan") || varies(shape)) return;
    const complaints ignored;
    int64_t count = 1;
    for (const int64_t size : shape) count *= size;
    for (size_t number = 0; number < profiles.size(); ++number) {
      using which = nvinfer1::OptProfileSelector;
      const auto bound = [&](which selector) {
        const int64_t* values =
            engine->getProfileTensorValuesV2(name, static_cast<int32_t>(number), selector);
        return values ? dims(values, values + count) : dims();
      };
      if (!bound(which::kMIN).empty())
        profiles[number][name] = {bound(which::kMIN), bound(which::kOPT), bound(which::kMAX)};
    }
  }

  json describe() {
    std::vector<json::object> tensors;
    std::vector<profile> profiles(static_cast<size_t>(std::max(engine->getNbOptimizationProfiles(), 1)));
    for (int32_t index = 0; index < engine->getNbIOTensors(); ++index) {
      const char* name = engine->getIOTensorName(index);
      const bool input = engine->getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT;
      const dims shape = shape_of(engine->getTensorShape(name));
      const char* aliases = input ? nullptr : engine->getAliasedInputTensor(name);
      names.insert(input ? names.begin() + static_cast<ptrdiff_t>(input_count++) : names.end(), name);
      tensors.push_back({{"name", name},
                         {"input", input},
                         {"dtype", dtype_text(element_type(engine->getTensorDataType(name)))},
                         {"shape", shape},
                         {"host", engine->getTensorLocation(name) == nvinfer1::TensorLocation::kHOST},
                         {"shape_tensor", engine->isShapeInferenceIO(name)},
                         {"linear", is_linear(name)},
                         {"aliases", aliases ? aliases : ""}});
      if (input && engine->isShapeInferenceIO(name)) add_value_ranges(name, shape, profiles);
      for (size_t number = 0; input && varies(shape) && number < profiles.size(); ++number) {
        using which = nvinfer1::OptProfileSelector;
        const auto bound = [&](which selector) {
          return shape_of(engine->getProfileShape(name, static_cast<int32_t>(number), selector));
        };
        profiles[number][name] = {bound(which::kMIN), bound(which::kOPT), bound(which::kMAX)};
      }
    }
    std::vector<json> ranges;
    for (const profile& each : profiles) ranges.push_back(encode_profile(each));
    return json::object{
        {"tensors", tensors}, {"profiles", ranges}, {"activation_bytes", engine->getDeviceMemorySizeV2()}};
  }

  std::unique_ptr<context> create_context([[maybe_unused]] tensoracle_strategy strategy) {
    const complaints errors;
    std::unique_ptr<nvinfer1::IRuntimeConfig> config(engine->createRuntimeConfig());
    std::unique_ptr<nvinfer1::IExecutionContext> made;
    if (config) {
      config->setExecutionContextAllocationStrategy(
          nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED);
#ifdef TRT_MAJOR_RTX
      using kind = nvinfer1::DynamicShapesKernelSpecializationStrategy;
      config->setDynamicShapesKernelSpecializationStrategy(strategy == TENSORACLE_STRATEGY_LAZY ? kind::kLAZY
                                                           : strategy == TENSORACLE_STRATEGY_EAGER
                                                               ? kind::kEAGER
                                                               : kind::kNONE);
      config->setRuntimeCache(first->kernels());
#endif
      made.reset(engine->createExecutionContext(config.get()));
    }
    if (!made)
      throw errors.explain(TENSORACLE_EXECUTION_FAILED, "TensorRT could not create an execution context");
    return std::make_unique<context>(std::move(config), std::move(made), names, input_count);
  }

#ifdef TRT_MAJOR_RTX
  std::unique_ptr<nvinfer1::IRuntimeCache> make_cache() {
    if (!cache_config) cache_config.reset(engine->createRuntimeConfig());
    std::unique_ptr<nvinfer1::IRuntimeCache> made(cache_config ? cache_config->createRuntimeCache()
                                                               : nullptr);
    if (!made) throw error(TENSORACLE_LOAD_FAILED, "TensorRT-RTX could not create a kernel cache");
    return made;
  }

  nvinfer1::IRuntimeCache& kernels() {
    if (!cache) cache = make_cache();
    return *cache;
  }

  static void deliver_cache(const nvinfer1::IRuntimeCache& from, tensoracle_deliver deliver, void* sink) {
    const std::unique_ptr<nvinfer1::IHostMemory> content(from.serialize());
    if (content) deliver(sink, content->data(), content->size());
  }

  static void lend_kernels(tensoracle_backend& table) {
    table.import_kernels = [](void* user, const void* data, size_t size, int32_t* accepted) {
      const complaints ignored;
      return thread_barrier::run([&] { *accepted = self(user).kernels().deserialize(data, size); });
    };
    table.export_kernels = [](void* user, tensoracle_deliver deliver, void* sink) {
      const complaints ignored;
      return thread_barrier::run([&] { deliver_cache(self(user).kernels(), deliver, sink); });
    };
    table.merge_kernels = [](void* user, const void* one, size_t one_size, const void* other,
                             size_t other_size, tensoracle_deliver deliver, void* sink) {
      const complaints ignored;
      return thread_barrier::run([&] {
        const auto merged = self(user).make_cache();
        if (merged->deserialize(one, one_size) && merged->deserialize(other, other_size))
          deliver_cache(*merged, deliver, sink);
      });
    };
  }
#else
  // TensorRT's plans hold their kernels.
  static void lend_kernels(tensoracle_backend&) {}
#endif

  // Destroyed last to first.
  entry_handle stored;
  entry facts;
  std::unique_ptr<nvinfer1::IRuntime> runtime;
  std::unique_ptr<nvinfer1::ICudaEngine> engine;
#ifdef TRT_MAJOR_RTX
  std::unique_ptr<nvinfer1::IRuntimeConfig> cache_config;
  std::unique_ptr<nvinfer1::IRuntimeCache> cache;
#endif
  std::vector<std::unique_ptr<loaded_engine>> more_plans;
  loaded_engine* first = this;
  std::vector<std::string> names;  // in the signature's order: inputs first
  size_t input_count = 0;
};

}  // namespace tensoracle::detail
