// Inputs by name, each with its shape or, for a shape tensor, its values.
#pragma once

#include <map>

#include "tensoracle/tensor.hpp"

namespace tensoracle::detail {

using named_extents = std::map<std::string, dims>;

// What tensoracle_execution_set_shapes takes. The bindings point into `extents`.
inline std::vector<tensoracle_binding> bind_extents(const tensoracle_signature* signature,
                                                    const named_extents& extents) {
  std::vector<tensoracle_binding> inputs;
  for (const auto& [name, extent] : extents) {
    const auto index = result_of<size_t>(tensoracle_signature_find_input, signature, name.c_str());
    const dims count{static_cast<int64_t>(extent.size())};
    inputs.push_back(tensoracle_signature_is_shape_tensor(signature, index)
                         ? detail::bind(name, on_host(extent.data(), count))
                         : make_binding(name, extent));
  }
  return inputs;
}

}  // namespace tensoracle::detail
