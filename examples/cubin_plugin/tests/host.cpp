// Makes the calls that TensorRT makes to a plugin, one C function each, for test_life_cycle.py.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <string>
#include <vector>

using namespace nvinfer1;

namespace {

struct Log final : ILogger, ILoggerFinder {
  void log(Severity, const char* message) noexcept override { text += message + std::string("\n"); }
  ILogger* findLogger() override { return this; }
  std::string text, taken;
} messages;

struct UnusedBuilder final : IExprBuilder {};

IPluginV3OneBuild& builder_side(IPluginV3* plugin) {
  return *static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}
IPluginV3OneRuntime& runtime_side(IPluginV3* plugin) {
  return *static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

// The layout of `Tensor` in the test.
struct Tensor {
  int64_t rows, columns;
  DataType type;
  TensorFormat format;
  void* data;
};

struct Tensors {
  Tensors(const Tensor* given, int count) {
    for (const Tensor* tensor = given; tensor != given + count; ++tensor) {
      const Dims shape{2, {tensor->rows, tensor->columns}};
      actual.push_back({shape, tensor->type, tensor->format, 1});
      dynamic.push_back({actual.back(), shape, shape, shape});
      data.push_back(tensor->data);
    }
  }
  std::vector<PluginTensorDesc> actual;
  std::vector<DynamicPluginTensorDesc> dynamic;
  std::vector<void*> data;
};

}  // namespace

extern "C" {

const char* take_log() {
  messages.taken = std::move(messages.text);
  messages.text.clear();
  return messages.taken.c_str();
}

IPluginCreatorInterface* open_creator(const char* path, int index) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) return messages.text += dlerror(), nullptr;
  reinterpret_cast<void (*)(ILoggerFinder*)>(dlsym(library, "setLoggerFinder"))(&messages);
  int32_t count = 0;
  auto* creators =
      reinterpret_cast<IPluginCreatorInterface* const* (*)(int32_t&)>(dlsym(library, "getCreators"))(count);
  return index < count ? creators[index] : nullptr;
}

IPluginV3* create(IPluginCreatorInterface* creator, const PluginField* fields, int count,
                  TensorRTPhase phase) {
  const PluginFieldCollection collection{count, fields};
  return static_cast<IPluginCreatorV3One*>(creator)->createPlugin("layer", &collection, phase);
}

const PluginField* serialised_field(IPluginV3* plugin, int index) {
  const PluginFieldCollection* fields = runtime_side(plugin).getFieldsToSerialize();
  return index < fields->nbFields ? fields->fields + index : nullptr;
}

IPluginV3* clone_plugin(IPluginV3* plugin) { return plugin->clone(); }
IPluginV3* attach(IPluginV3* plugin) { return runtime_side(plugin).attachToContext(nullptr); }
void destroy(IPluginV3* plugin) { delete plugin; }
const char* timing_id(IPluginV3* plugin) { return builder_side(plugin).getTimingCacheID(); }
int output_count(IPluginV3* plugin) { return builder_side(plugin).getNbOutputs(); }

int output_types(IPluginV3* plugin, const DataType* inputs, int input_count, DataType* outputs) {
  return builder_side(plugin).getOutputDataTypes(outputs, output_count(plugin), inputs, input_count);
}

// The rank of the last output, for inputs of rank 3; or -1.
int output_rank(IPluginV3* plugin, int input_count) {
  const DimsExprs inputs[4] = {{3, {}}, {3, {}}, {3, {}}, {3, {}}};
  DimsExprs outputs[4] = {};
  UnusedBuilder builder;
  const int count = output_count(plugin);
  const int status =
      builder_side(plugin).getOutputShapes(inputs, input_count, nullptr, 0, outputs, count, builder);
  return status ? -1 : outputs[count - 1].nbDims;
}

// In the rest, `tensors` holds the inputs and then the outputs.

int supports(IPluginV3* plugin, const Tensor* tensors, int count, int position) {
  const int outputs = output_count(plugin);
  return builder_side(plugin).supportsFormatCombination(position, Tensors(tensors, count).dynamic.data(),
                                                        count - outputs, outputs);
}

// The workspace's size, or -1.
int configure(IPluginV3* plugin, const Tensor* tensors, int count) {
  const Tensors all(tensors, count);
  const int outputs = output_count(plugin), inputs = count - outputs;
  const DynamicPluginTensorDesc* first = all.dynamic.data();
  if (builder_side(plugin).configurePlugin(first, inputs, first + inputs, outputs)) return -1;
  return static_cast<int>(builder_side(plugin).getWorkspaceSize(first, inputs, first + inputs, outputs));
}

int change_shape(IPluginV3* plugin, const Tensor* tensors, int count) {
  const Tensors all(tensors, count);
  const int outputs = output_count(plugin), inputs = count - outputs;
  return runtime_side(plugin).onShapeChange(all.actual.data(), inputs, all.actual.data() + inputs, outputs);
}

int enqueue(IPluginV3* plugin, const Tensor* tensors, int count, void* workspace, cudaStream_t stream) {
  const Tensors all(tensors, count);
  const int inputs = count - output_count(plugin);
  return runtime_side(plugin).enqueue(all.actual.data(), all.actual.data() + inputs, all.data.data(),
                                      all.data.data() + inputs, workspace, stream);
}

}  // extern "C"
