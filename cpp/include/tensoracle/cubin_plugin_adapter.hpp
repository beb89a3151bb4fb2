// IPluginV3's life cycle around a cubin_plugin. Include tensoracle/cubin_plugin.hpp.
//
// Nothing here is static: several plugin libraries in one process would share it.
#pragma once

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>

#include "tensoracle/c/digest.h"
#include "tensoracle/cubin_plugin_base.hpp"

namespace tensoracle::detail {

// The logger and the embedded bundle of one shared library.
class plugin_library {
 public:
  using file_finder = const void* (*)(const char* name, size_t* size);

  explicit plugin_library(file_finder find) noexcept : find_(find) {}
  void set_finder(nvinfer1::ILoggerFinder* finder) noexcept { finder_ = finder; }

  bundle verified_bundle() {
    const auto read = [this](const char* name, uint64_t) -> std::optional<std::string_view> {
      size_t size = 0;
      const void* data = find_(name, &size);
      if (!data) return std::nullopt;
      return std::string_view(static_cast<const char*>(data), size);
    };
    const std::lock_guard lock(mutex_);
    if (!bundle_) bundle_.emplace(read, "the embedded bundle");
    return *bundle_;
  }

  // The barrier between exceptions and TensorRT: gives `body()`, or logs the cause and gives `on_failure`.
  template <class Failure, class Body>
  auto attempt(const char* who, const char* step, Failure on_failure, Body&& body) const noexcept
      -> decltype(body()) {
    try {
      return body();
    } catch (const std::exception& failure) {
      log(who, step, failure.what());
    } catch (...) {
      log(who, step, "an exception of unknown type");
    }
    return on_failure;
  }

 private:
  void log(const char* who, const char* step, const char* cause) const noexcept try {
    const std::string message = std::string(who) + ": " + step + " failed: " + cause;
    nvinfer1::ILoggerFinder* finder = finder_;
    // There is no logger until the process has a builder or a runtime.
    if (nvinfer1::ILogger* logger = finder ? finder->findLogger() : nullptr) {
      logger->log(nvinfer1::ILogger::Severity::kERROR, message.c_str());
    } else {
      std::fprintf(stderr, "%s\n", message.c_str());
    }
  } catch (...) {
    std::fprintf(stderr, "%s: %s failed: %s\n", who, step, cause);
  }

  file_finder find_;
  std::atomic<nvinfer1::ILoggerFinder*> finder_{nullptr};
  std::mutex mutex_;
  std::optional<bundle> bundle_;
};

using plugin_factory = std::unique_ptr<const cubin_plugin> (*)(const plugin_fields&);

// What a plugin and its clones share.
struct plugin_state {
  plugin_state(plugin_library& home, const plugin_declaration& declaration, plugin_factory make,
               const nvinfer1::PluginFieldCollection* given)
      : library(home),
        declared(declaration),
        kernels(home.verified_bundle()),
        fields(declared.fields, given),
        author(make(fields)) {
    for (const std::string& name : declared.kernels) kernels[name];
    const std::string identity = kernels.digest() + fields.canonical_bytes();
    tensoracle_sha256(identity.data(), identity.size(), timing_cache_id);
  }

  const plugin_library& library;
  const plugin_declaration declared;
  const bundle kernels;
  const plugin_fields fields;
  const std::unique_ptr<const cubin_plugin> author;
  char timing_cache_id[TENSORACLE_DIGEST_SIZE];
};

class plugin_adapter final : public nvinfer1::IPluginV3,
                             public nvinfer1::IPluginV3OneCore,
                             public nvinfer1::IPluginV3OneBuild,
                             public nvinfer1::IPluginV3OneRuntime {
  using description = nvinfer1::PluginTensorDesc;
  using dynamic_description = nvinfer1::DynamicPluginTensorDesc;

  template <class Failure, class Body>
  auto attempt(const char* step, Failure on_failure, Body&& body) const noexcept {
    return state_->library.attempt(getPluginName(), step, on_failure, body);
  }
  template <class Body>
  int32_t status_of(const char* step, Body&& body) const noexcept {
    return attempt(step, 1, [&] { return body(), 0; });
  }

 public:
  explicit plugin_adapter(std::shared_ptr<const plugin_state> state) : state_(std::move(state)) {}

  nvinfer1::IPluginCapability* getCapabilityInterface(nvinfer1::PluginCapabilityType type) noexcept override {
    if (type == nvinfer1::PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == nvinfer1::PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override {
    return attempt("clone", nullptr, [&] { return new plugin_adapter(state_); });
  }

  const char* getPluginName() const noexcept override { return state_->declared.name.c_str(); }
  const char* getPluginVersion() const noexcept override { return state_->declared.version.c_str(); }
  const char* getPluginNamespace() const noexcept override { return state_->declared.name_space.c_str(); }
  const char* getTimingCacheID() noexcept override { return state_->timing_cache_id; }
  int32_t getNbOutputs() const noexcept override {
    return static_cast<int32_t>(signatures()[0].outputs.size());
  }

  int32_t getOutputDataTypes(nvinfer1::DataType* outputs, int32_t output_count,
                             const nvinfer1::DataType* inputs, int32_t input_count) const noexcept override {
    return status_of("getOutputDataTypes", [&] {
      check_counts(input_count, output_count);
      for (const plugin_signature& signature : signatures()) {
        const auto same = [](const tensor_format& declared, nvinfer1::DataType type) {
          return declared.type == type;
        };
        if (!std::equal(signature.inputs.begin(), signature.inputs.end(), inputs, same)) continue;
        for (const tensor_format& output : signature.outputs) *outputs++ = output.type;
        return;
      }
      throw error(TENSORACLE_INVALID_ARGUMENT,
                  "the inputs' types match no declared signature; cast them first");
    });
  }

  int32_t getOutputShapes(const nvinfer1::DimsExprs* inputs, int32_t input_count, const nvinfer1::DimsExprs*,
                          int32_t shape_input_count, nvinfer1::DimsExprs* outputs, int32_t output_count,
                          nvinfer1::IExprBuilder& builder) noexcept override {
    return status_of("getOutputShapes", [&] {
      check_counts(input_count, output_count);
      if (shape_input_count != 0) throw error(TENSORACLE_INVALID_ARGUMENT, "it takes no shape inputs");
      state_->author->output_shapes(inputs, outputs, builder);
    });
  }

  // Only the tensors up to `position` have been decided.
  bool supportsFormatCombination(int32_t position, const dynamic_description* tensors, int32_t input_count,
                                 int32_t output_count) noexcept override {
    return attempt("supportsFormatCombination", false, [&] {
      check_counts(input_count, output_count);
      return std::any_of(signatures().begin(), signatures().end(), [&](const plugin_signature& signature) {
        for (int32_t index = 0; index <= position; ++index) {
          const tensor_format& declared =
              index < input_count ? signature.inputs[static_cast<size_t>(index)]
                                  : signature.outputs.at(static_cast<size_t>(index - input_count));
          if (declared.type != tensors[index].desc.type || declared.format != tensors[index].desc.format)
            return false;
        }
        return true;
      });
    });
  }

  int32_t configurePlugin(const dynamic_description* inputs, int32_t input_count, const dynamic_description*,
                          int32_t output_count) noexcept override {
    return status_of("configurePlugin", [&] {
      check_counts(input_count, output_count);
      // getWorkspaceSize has no way to fail, so its failure is provoked here.
      state_->author->workspace_size(inputs);
    });
  }

  size_t getWorkspaceSize(const dynamic_description* inputs, int32_t input_count, const dynamic_description*,
                          int32_t output_count) const noexcept override {
    return attempt("getWorkspaceSize", size_t{0}, [&] {
      check_counts(input_count, output_count);
      return state_->author->workspace_size(inputs);
    });
  }

  const nvinfer1::PluginFieldCollection* getFieldsToSerialize() noexcept override {
    return &state_->fields.collection();
  }

  // The GPU is prepared here so that the first enqueue allocates nothing, and can be captured in a CUDA
  // graph.
  IPluginV3* attachToContext(nvinfer1::IPluginResourceContext*) noexcept override {
    return attempt("attachToContext", nullptr, [&] {
      auto attached = std::make_unique<plugin_adapter>(state_);
      attached->prepare_gpu();
      return attached.release();
    });
  }

  int32_t onShapeChange(const description* inputs, int32_t input_count, const description*,
                        int32_t output_count) noexcept override {
    return status_of("onShapeChange", [&] {
      check_counts(input_count, output_count);
      state_->author->check_shapes(inputs);
    });
  }

  int32_t enqueue(const description* inputs, const description* outputs, const void* const* input_data,
                  void* const* output_data, void* workspace, cudaStream_t stream) noexcept override {
    return status_of("enqueue", [&] {
      // The builder may time a plugin that it has not attached.
      if (!constants_) prepare_gpu();
      state_->author->launch(
          {inputs, outputs, input_data, output_data, workspace, stream, state_->kernels, *constants_});
    });
  }

 private:
  const std::vector<plugin_signature>& signatures() const { return state_->declared.signatures; }

  void check_counts(int32_t inputs, int32_t outputs) const {
    const auto declared = static_cast<int32_t>(signatures()[0].inputs.size());
    if (inputs == declared && outputs == getNbOutputs()) return;
    throw error(TENSORACLE_INVALID_ARGUMENT, "the layer has " + std::to_string(inputs) + " inputs and " +
                                                 std::to_string(outputs) + " outputs; expected " +
                                                 std::to_string(declared) + " and " +
                                                 std::to_string(getNbOutputs()));
  }

  void prepare_gpu() {
    for (const std::string& name : state_->declared.kernels) state_->kernels[name].load();
    device_constants copies;
    for (const auto& [name, bytes] : state_->author->constants()) {
      auto& copy = copies[name];
      copy.reset(result_of<tensoracle_device_constant*>(tensoracle_device_constant_create, bytes.data(),
                                                        bytes.size()));
    }
    constants_ = std::move(copies);
  }

  std::shared_ptr<const plugin_state> state_;
  std::optional<device_constants> constants_;
};

class plugin_creator final : public nvinfer1::IPluginCreatorV3One {
 public:
  plugin_creator(plugin_library& library, plugin_declaration declared, plugin_factory make)
      : library_(library), declared_(std::move(declared)), make_(make) {
    const std::vector<plugin_signature>& all = declared_.signatures;
    const auto odd = [&](const plugin_signature& one) {
      return one.outputs.empty() || one.outputs.size() != all[0].outputs.size() ||
             one.inputs.size() != all[0].inputs.size();
    };
    if (declared_.name.empty() || all.empty() || std::any_of(all.begin(), all.end(), odd)) {
      throw error(
          TENSORACLE_INVALID_ARGUMENT,
          "the plugin '" + declared_.name +
              "' needs a name, and signatures with equal numbers of inputs and of outputs (at least one)");
    }
    for (const field_declaration& field : declared_.fields)
      names_.emplace_back(field.name, nullptr, field.type, 0);
    collection_ = {static_cast<int32_t>(names_.size()), names_.data()};
  }

  nvinfer1::IPluginV3* createPlugin(const char*, const nvinfer1::PluginFieldCollection* fields,
                                    nvinfer1::TensorRTPhase) noexcept override {
    return library_.attempt(getPluginName(), "createPlugin", nullptr, [&] {
      return new plugin_adapter(std::make_shared<const plugin_state>(library_, declared_, make_, fields));
    });
  }

  const nvinfer1::PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return declared_.name.c_str(); }
  const char* getPluginVersion() const noexcept override { return declared_.version.c_str(); }
  const char* getPluginNamespace() const noexcept override { return declared_.name_space.c_str(); }

 private:
  plugin_library& library_;
  const plugin_declaration declared_;
  const plugin_factory make_;
  std::vector<nvinfer1::PluginField> names_;
  nvinfer1::PluginFieldCollection collection_;
};

template <class... Plugins>
class creator_list {
 public:
  explicit creator_list(plugin_library& library)
      : creators_{plugin_creator(library, Plugins::declare(), make<Plugins>)...} {
    for (size_t index = 0; index < pointers_.size(); ++index) pointers_[index] = &creators_[index];
  }

  nvinfer1::IPluginCreatorInterface* const* get(int32_t& count) const {
    count = sizeof...(Plugins);
    return pointers_.data();
  }

 private:
  template <class Plugin>
  static std::unique_ptr<const cubin_plugin> make(const plugin_fields& fields) {
    return std::make_unique<const Plugin>(fields);
  }

  std::array<plugin_creator, sizeof...(Plugins)> creators_;
  std::array<nvinfer1::IPluginCreatorInterface*, sizeof...(Plugins)> pointers_;
};

}  // namespace tensoracle::detail
