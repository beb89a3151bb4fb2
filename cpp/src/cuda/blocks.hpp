// Fills tensors on the GPU, and copies between a tensor and the leading corner of a larger one.
#pragma once

#include "cuda/resources.hpp"
#include "tensor/shape.hpp"

namespace tensoracle::core::cuda {

// `element` is the size of one in bytes: 1, 2, 4 or 8.
void fill(void* tensor, size_t bytes, size_t element, uint64_t bits, CUstream stream);

enum class Toward { corner, dense };

// `dense` has `shape`. `larger` has `outer`, which is no smaller on any axis. Each is on the GPU or pinned.
void copy_corner(Toward direction, void* dense, const Shape& shape, void* larger, const Shape& outer,
                 size_t element, CUstream stream);

}  // namespace tensoracle::core::cuda
