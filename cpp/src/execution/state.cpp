#include "execution/state.hpp"

#include <algorithm>

#include "signature/patterns.hpp"

namespace tensoracle::core {
namespace {

void pair_up(tensoracle_signature& signature, size_t input_index, const std::string& output_name) {
  TensorSpec& input = signature.tensors[input_index];
  const auto refuse = [&](const auto&... why) {
    fail(TENSORACLE_INVALID_ARGUMENT, "state feeds input ", quote(input.name), " from ", quote(output_name),
         ", but ", why...);
  };
  std::vector<std::string> outputs = names_of(signature.tensors, false);
  outputs.erase(outputs.begin(), outputs.begin() + static_cast<ptrdiff_t>(signature.input_count));
  if (!std::count(outputs.begin(), outputs.end(), output_name))
    refuse("the outputs are ", format_names(outputs));
  const size_t output_index = signature.index_of(output_name);
  TensorSpec& output = signature.tensors[output_index];
  if (input.shape_tensor) refuse("that input is a shape tensor, which TensorRT reads on the host");
  if (output.state) refuse("that output feeds ", quote(output.feeds), " already");
  const auto agree = [](int64_t one, int64_t other) { return one == other || one < 0 || other < 0; };
  if (input.dtype != output.dtype ||
      !std::equal(input.shape.begin(), input.shape.end(), output.shape.begin(), output.shape.end(), agree)) {
    refuse("they are ", tensoracle_dtype_name(input.dtype), " ", format_shape(input.shape), " and ",
           tensoracle_dtype_name(output.dtype), " ", format_shape(output.shape));
  }
  const size_t home = signature.homes[input_index];
  if (home != output_index && (home != input_index || !output.aliases.empty()))
    refuse("the engine updates one of them in place together with another tensor");
  input.state = output.state = true;
  output.feeds = input.name;
}

}  // namespace

void declare_state(tensoracle_signature& signature, const Json& pairs) {
  const auto& given = pairs.get_ref<const Json::object_t&>();
  std::vector<std::string> patterns, names;
  for (size_t index = 0; index < signature.input_count; ++index)
    names.push_back(shown_name(signature.tensors, signature.tensors[index]));
  for (const auto& [pattern, value] : given) {
    const std::string& inputs = patterns.emplace_back(pattern);
    const std::string outputs = value;
    if (std::count(inputs.begin(), inputs.end(), '*') != std::count(outputs.begin(), outputs.end(), '*')) {
      fail(TENSORACLE_INVALID_ARGUMENT, "state maps ", quote(inputs), " to ", quote(outputs),
           "; each * on one side needs one on the other");
    }
    const auto matches = [&](const std::string& name) { return match_pattern(inputs, name).has_value(); };
    if (std::none_of(names.begin(), names.end(), matches)) {
      fail(TENSORACLE_INVALID_ARGUMENT, "state names ", quote(inputs), ", but the inputs are ",
           format_names(names), ". It maps each input to the output that feeds it.");
    }
  }
  for (size_t index = 0; index < names.size(); ++index) {
    const std::optional<std::string> pattern = best_pattern(patterns, names[index]);
    if (!pattern) continue;
    const std::string outputs = given.at(*pattern);
    pair_up(signature, index, fill_pattern(outputs, *match_pattern(*pattern, names[index])));
  }
}

State::State(const tensoracle_signature& signature) : signature_(signature) {
  for (size_t output = signature.input_count; output < signature.tensors.size(); ++output) {
    if (!signature.tensors[output].state) continue;
    const std::string& name = signature.tensors[output].feeds;
    const size_t input = signature.index_of(name);
    Pair& pair = pairs_.emplace_back(input, output, signature.homes[input] == output);
    pair.smallest = signature.profiles.front().at(name).min;
  }
  if (!empty()) axes_ = varying_axes(signature);
}

void State::complete(std::vector<Shape>& extents, const tensoracle_binding* bindings) const {
  for (const Pair& pair : pairs_) {
    if (!bindings[pair.input].data) extents[pair.input] = fresh_ ? pair.smallest : pair.shape;
  }
  for (const VaryingAxis& axis : axes_) {
    if (axis.given.empty() || axis.given[0].axis >= extents[axis.given[0].tensor].size()) continue;
    const int64_t size = extents[axis.given[0].tensor][axis.given[0].axis];
    for (const AxisOf& place : axis.kept) {
      if (fresh_ && !bindings[place.tensor].data) extents[place.tensor][place.axis] = size;
    }
  }
}

void State::place(const Layout& layout, Addresses& addresses) {
  // A buffer grows only when its content is about to be replaced.
  for (Pair& pair : pairs_) {
    addresses[pair.input] = source(pair).reserve(std::max<size_t>(layout.sizes[pair.input], 1));
    addresses[pair.output] = destination(pair).reserve(std::max<size_t>(layout.sizes[pair.output], 1));
  }
}

void State::copy_in(const Layout& layout, const tensoracle_binding* bindings, CUstream stream) {
  for (Pair& pair : pairs_) {
    const size_t size = layout.sizes[pair.input];
    const CUdeviceptr own = cuda::address(source(pair).data());
    if (size && bindings[pair.input].data) {
      TENSORACLE_CUDA(cuMemcpyAsync, own, cuda::address(bindings[pair.input].data), size, stream);
    } else if (size && fresh_) {
      TENSORACLE_CUDA(cuMemsetD8Async, own, 0, size, stream);
    }
  }
}

void State::copy_out(const Layout& layout, const tensoracle_binding* bindings, CUstream stream) {
  for (Pair& pair : pairs_) {
    if (!layout.sizes[pair.output] || !bindings[pair.output].data) continue;
    TENSORACLE_CUDA(cuMemcpyAsync, cuda::address(bindings[pair.output].data),
                    cuda::address(destination(pair).data()), layout.sizes[pair.output], stream);
  }
}

void State::advance(const Layout& layout) {
  for (Pair& pair : pairs_) {
    const tensoracle_binding& output = layout.tensors[pair.output];
    pair.shape.assign(output.shape, output.shape + output.rank);
  }
  fresh_ = false;
  odd_ = !odd_;
}

}  // namespace tensoracle::core
