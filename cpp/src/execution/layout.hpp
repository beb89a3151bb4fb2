// What follows from one call's input shapes: every tensor's shape, its size and its place in the staging
// buffers.
#pragma once

#include "signature/signature.hpp"

namespace tensoracle::core {

inline constexpr size_t kTensorAlignment = 256;  // what TensorRT asks of an address

struct Layout {
  // `shaped` is what a context made of the extents.
  Layout(const tensoracle_signature& signature, std::vector<Shape> input_extents, int chosen_profile,
         std::vector<tensoracle_binding> shaped);

  // Throws unless each tensor has memory, and each output its type, its shape and memory of its own.
  void check(const tensoracle_signature& signature, const tensoracle_binding* bindings) const;

  std::vector<Shape> extents;
  int profile;
  std::vector<tensoracle_binding> tensors;
  // Bytes on the GPU, so 0 for a shape tensor.
  std::vector<size_t> sizes, offsets;
  size_t staging_size = 0;
};

// Throws unless the binding has the tensor's type.
void check_dtype(const TensorSpec& tensor, const tensoracle_binding& binding);

}  // namespace tensoracle::core
