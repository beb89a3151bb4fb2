// ResidualLayerNorm: layer_norm(x + residual) * gamma + beta over the last axis, in fp16.
#include <algorithm>
#include <stdexcept>
#include <tensoracle/cubin_plugin.hpp>

namespace {

class residual_layer_norm final : public tensoracle::cubin_plugin {
 public:
  static tensoracle::plugin_declaration declare() {
    using field = nvinfer1::PluginFieldType;
    constexpr auto half = nvinfer1::DataType::kHALF;
    tensoracle::plugin_declaration declared;
    declared.name = "ResidualLayerNorm";
    declared.name_space = "tensoracle_example";
    declared.signatures = {{{half, half}, {half}}};
    declared.fields = {
        {"gamma", field::kFLOAT16}, {"beta", field::kFLOAT16}, {"epsilon", field::kFLOAT32, false}};
    declared.kernels = {"residual_layer_norm"};
    return declared;
  }

  explicit residual_layer_norm(const tensoracle::plugin_fields& fields)
      : columns_(fields.length("gamma")), epsilon_(fields.value("epsilon", 1e-5f)) {
    if (columns_ == 0 || fields.length("beta") != columns_) {
      throw std::invalid_argument("gamma and beta must each have one value for each column");
    }
    add_constant("gamma", fields.bytes("gamma"));
    add_constant("beta", fields.bytes("beta"));
  }

  void output_shapes(const nvinfer1::DimsExprs* inputs, nvinfer1::DimsExprs* outputs,
                     nvinfer1::IExprBuilder&) const override {
    outputs[0] = inputs[0];
  }

  void check_shapes(const nvinfer1::PluginTensorDesc* inputs) const override {
    const nvinfer1::Dims &x = inputs[0].dims, &residual = inputs[1].dims;
    if (x.nbDims < 1 || x.d[x.nbDims - 1] != columns_) {
      throw std::invalid_argument("the last axis of x must have " + std::to_string(columns_) +
                                  " columns, as gamma has");
    }
    if (!std::equal(x.d, x.d + x.nbDims, residual.d, residual.d + residual.nbDims)) {
      throw std::invalid_argument("x and residual must have the same shape");
    }
  }

  void launch(const tensoracle::plugin_call& call) const override {
    const nvinfer1::Dims& shape = call.inputs[0].dims;
    int64_t rows = 1;
    for (int axis = 0; axis + 1 < shape.nbDims; ++axis) rows *= shape.d[axis];
    const int warps = std::min((columns_ - 1) / 1024 + 1, 32);
    call.launch("residual_layer_norm", rows, 32 * warps, call.output(0), call.input(0), call.input(1),
                call.constant("gamma"), call.constant("beta"), columns_, epsilon_);
  }

 private:
  int columns_;
  float epsilon_;
};

}  // namespace

TENSORACLE_CUBIN_PLUGINS(residual_layer_norm)
