#include "execution/layout.hpp"

#include <algorithm>

namespace tensoracle::core {

void check_dtype(const TensorSpec& tensor, const tensoracle_binding& binding) {
  if (binding.dtype == tensor.dtype) return;
  const char* found = tensoracle_dtype_name(binding.dtype);
  throw Error(TENSORACLE_INVALID_ARGUMENT,
              text(tensor.input ? "input " : "output ", quote(tensor.name), " is ",
                   found ? found : "of an unknown type", "; this engine ", tensor.input ? "takes " : "gives ",
                   tensoracle_dtype_name(tensor.dtype), ". Convert it first."),
              tensor.input ? "input_dtype" : "");
}

Layout::Layout(const tensoracle_signature& signature, std::vector<Shape> input_extents, int chosen_profile,
               std::vector<tensoracle_binding> shaped)
    : extents(std::move(input_extents)), profile(chosen_profile), tensors(std::move(shaped)) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    const std::optional<uint64_t> bits = bit_count(shape_of(tensors[index]), tensors[index].dtype);
    if (!bits) {
      fail(TENSORACLE_EXECUTION_FAILED, "the shape of ", quote(tensors[index].name),
           " does not follow from the inputs' shapes");
    }
    sizes.push_back(signature.tensors[index].shape_tensor ? 0 : (*bits + 7) / 8);
    offsets.push_back(staging_size);
    // An aliased input lies in its output's place, and state has its own. An empty tensor needs an address
    // too.
    const bool lies_here = signature.homes[index] == index && !signature.tensors[index].state;
    const size_t taken = std::max<size_t>(lies_here ? sizes.back() : 0, 1);
    staging_size += (taken + kTensorAlignment - 1) / kTensorAlignment * kTensorAlignment;
  }
  for (size_t index = 0; index < signature.input_count; ++index) {
    const size_t home = signature.homes[index];
    if (sizes[index] != sizes[home]) {
      fail(TENSORACLE_EXECUTION_FAILED, "output ", quote(tensors[home].name), " updates input ",
           quote(tensors[index].name), " in place, but differs from it in size");
    }
    offsets[index] = offsets[home];
  }
}

void Layout::check(const tensoracle_signature& signature, const tensoracle_binding* bindings) const {
  for (size_t index = 0; index < tensors.size(); ++index) {
    const tensoracle_binding &given = bindings[index], &expected = tensors[index];
    if (!given.data && signature.tensors[index].state) continue;
    if (!given.data && sizes[index])
      fail(TENSORACLE_INVALID_ARGUMENT, "tensor ", quote(expected.name), " has no data");
    if (index < signature.input_count) continue;
    check_dtype(signature.tensors[index], given);
    if (given.rank != expected.rank || !std::equal(given.shape, given.shape + given.rank, expected.shape)) {
      fail(TENSORACLE_INVALID_ARGUMENT, "output ", quote(expected.name), " has shape ",
           format_shape(shape_of(given)), "; these inputs give ", format_shape(shape_of(expected)));
    }
    const auto start = reinterpret_cast<uintptr_t>(given.data);
    for (size_t other = 0; other < index && sizes[index]; ++other) {
      const auto other_start = reinterpret_cast<uintptr_t>(bindings[other].data);
      const bool in_place = signature.homes[other] == index && other_start == start;
      if (!in_place && other_start && sizes[other] && start < other_start + sizes[other] &&
          other_start < start + sizes[index]) {
        fail(TENSORACLE_INVALID_ARGUMENT, "output ", quote(expected.name), " shares memory with ",
             quote(tensors[other].name), "; give it memory of its own");
      }
    }
  }
}

}  // namespace tensoracle::core
