#include "signature/true_lengths.hpp"

#include <cstring>

namespace tensoracle::core {

void mark_lengths(std::vector<TensorSpec>& tensors) {
  for (const TensorSpec& output : tensors) {
    for (const auto& [axis, name] : output.lengths) {
      const TensorSpec* const length = find_tensor(tensors, name);
      if (output.input || axis >= output.shape.size() || !length || length->input ||
          !length->lengths.empty() || length->dtype != TENSORACLE_INT64 || length->shape != Shape{1}) {
        fail(TENSORACLE_SIGNATURE_MISMATCH, quote(name), " cannot be the length of axis ", axis, " of ",
             quote(output.name), ": both must be outputs, and a length is one int64");
      }
      tensors[static_cast<size_t>(length - tensors.data())].is_length = true;
    }
  }
}

void trim_to_lengths(const tensoracle_signature& signature, std::vector<tensoracle_binding>& tensors) {
  for (size_t index = signature.input_count; index < signature.tensors.size(); ++index) {
    for (const auto& [axis, name] : signature.tensors[index].lengths) {
      const tensoracle_binding& length = tensors[signature.index_of(name)];
      if (!length.on_host || !length.data)
        fail(TENSORACLE_INVALID_ARGUMENT, "the length ", quote(name), " must be in host memory");
      int64_t size = 0;
      std::memcpy(&size, length.data, sizeof size);
      int64_t& bound = tensors[index].shape[axis];
      if (size < 0 || size > bound) {
        fail(TENSORACLE_EXECUTION_FAILED, "the engine gave axis ", axis, " of output ",
             quote(signature.tensors[index].name), " the length ", size, "; its upper bound is ", bound);
      }
      bound = size;
    }
  }
}

}  // namespace tensoracle::core
