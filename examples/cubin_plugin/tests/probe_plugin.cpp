// Plugins that use what the example does not: several signatures and outputs, a workspace, and failures.
#include <tensoracle/cubin_plugin.hpp>

namespace {

using type = nvinfer1::DataType;
using field = nvinfer1::PluginFieldType;

// For one input x: outputs 0 and 1 are both the layer norm of (layer_norm(x + x) + x).
struct probe : tensoracle::cubin_plugin {
  static tensoracle::plugin_declaration declare() {
    const tensoracle::tensor_format blocked(type::kFLOAT, nvinfer1::TensorFormat::kCHW32);
    return {"Probe",
            "2",
            "",
            {{{type::kHALF}, {type::kHALF, type::kHALF}}, {{blocked}, {blocked, type::kINT32}}},
            {{"fail", field::kCHAR, false}, {"sizes", field::kINT64, false}},
            {"residual_layer_norm"}};
  }

  explicit probe(const tensoracle::plugin_fields& fields)
      : fail_(fields.has("fail") ? fields.text("fail") : "") {
    if (fail_ == "reading") fields.values<double>("sizes");
    if (fail_ == "counting") fields.value<int64_t>("sizes");
    const std::vector<uint16_t> ones(8, 0x3c00), zeros(8, 0);
    add_constant("ones", {reinterpret_cast<const char*>(ones.data()), 16});
    add_constant("zeros", {reinterpret_cast<const char*>(zeros.data()), 16});
  }

  void output_shapes(const nvinfer1::DimsExprs* inputs, nvinfer1::DimsExprs* outputs,
                     nvinfer1::IExprBuilder&) const override {
    if (fail_ == "shapes") throw 42;
    outputs[0] = outputs[1] = inputs[0];
  }

  size_t workspace_size(const nvinfer1::DynamicPluginTensorDesc* inputs) const override {
    if (fail_ == "workspace") throw std::runtime_error("no room");
    return static_cast<size_t>(inputs[0].max.d[0]) * 16;
  }

  void launch(const tensoracle::plugin_call& call) const override {
    const auto normalise = [&](tensoracle::kernel_argument out, tensoracle::kernel_argument x) {
      call.launch("residual_layer_norm", call.inputs[0].dims.d[0], 32, out, x, call.input(0),
                  call.constant("ones"), call.constant("zeros"), 8, 1e-5);
    };
    normalise(call.workspace, call.input(0));
    for (int output = 0; output < 2; ++output) normalise(call.output(output), call.workspace);
  }

  std::string fail_;
};

struct absent_kernel : probe {
  using probe::probe;
  static tensoracle::plugin_declaration declare() {
    return {"AbsentKernel", "1", "", probe::declare().signatures, {}, {"softmax"}};
  }
};

}  // namespace

TENSORACLE_CUBIN_PLUGINS(probe, absent_kernel)
