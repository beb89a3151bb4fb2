// What the author of a cubin plugin writes against. Include tensoracle/cubin_plugin.hpp.
#pragma once

#include <map>

#include "tensoracle/bundle.hpp"
#include "tensoracle/c/plugin.h"
#include "tensoracle/detail/data_type.hpp"
#include "tensoracle/plugin_fields.hpp"

namespace tensoracle {

struct tensor_format {
  tensor_format(nvinfer1::DataType elements, nvinfer1::TensorFormat layout = nvinfer1::TensorFormat::kLINEAR)
      : type(elements), format(layout) {}

  nvinfer1::DataType type;
  nvinfer1::TensorFormat format;
};

// One way to use the plugin. All of a plugin's have the same numbers of inputs and of outputs.
struct plugin_signature {
  std::vector<tensor_format> inputs, outputs;
};

struct plugin_declaration {
  std::string name, version = "1", name_space;
  std::vector<plugin_signature> signatures;
  std::vector<field_declaration> fields;
  // Checked to be in the bundle when a plugin is created, and loaded with each execution context.
  std::vector<std::string> kernels;
};

namespace detail {
using device_constants =
    std::map<std::string, owned<tensoracle_device_constant, tensoracle_device_constant_destroy>, std::less<>>;
}

// One enqueue.
struct plugin_call {
  // A tensor's address, which a launch checks against the kernel's declared element type.
  kernel_argument input(int index) const {
    return {input_data[index], detail::element_type(inputs[index].type)};
  }
  kernel_argument output(int index) const {
    return {output_data[index], detail::element_type(outputs[index].type)};
  }

  // This execution context's device copy of what add_constant was given.
  const void* constant(std::string_view name) const {
    const auto found = constants.find(name);
    if (found == constants.end())
      throw error(TENSORACLE_INVALID_ARGUMENT, "there is no constant '" + std::string(name) + "'");
    return tensoracle_device_constant_address(found->second.get());
  }

  // Queues the most specialised variant that accepts the arguments, on TensorRT's stream.
  template <class... Arguments>
  void launch(const std::string& kernel_name, extent grid, extent block,
              const Arguments&... arguments) const {
    kernels[kernel_name].launch({grid, block, stream}, arguments...);
  }

  const nvinfer1::PluginTensorDesc *inputs, *outputs;
  const void* const* input_data;
  void* const* output_data;
  void* workspace;
  cudaStream_t stream;
  const bundle& kernels;
  const detail::device_constants& constants;
};

// A derived class also has
//
//   static plugin_declaration declare();
//   explicit derived(const plugin_fields& fields);   // the fields outlive the object
//
// The object never changes after that: all clones and threads share it. Any of its functions may throw; the
// cause is logged, and TensorRT sees a failure. Arrays have one item for each declared input or output.
class cubin_plugin {
 public:
  virtual ~cubin_plugin() = default;

  virtual void output_shapes(const nvinfer1::DimsExprs* inputs, nvinfer1::DimsExprs* outputs,
                             nvinfer1::IExprBuilder& builder) const = 0;
  // Sees each new set of actual shapes before a launch does.
  virtual void check_shapes(const nvinfer1::PluginTensorDesc*) const {}
  // The bytes of scratch memory that the largest inputs (`max`) need.
  virtual size_t workspace_size(const nvinfer1::DynamicPluginTensorDesc*) const { return 0; }
  virtual void launch(const plugin_call& call) const = 0;

  const std::map<std::string, std::string>& constants() const { return constants_; }

 protected:
  // Call it from the constructor. Each execution context gets a copy of the bytes on its GPU.
  void add_constant(const std::string& name, std::string_view bytes) { constants_[name] = bytes; }

 private:
  std::map<std::string, std::string> constants_;
};

}  // namespace tensoracle
