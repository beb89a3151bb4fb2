// Reads what a captured graph would do, so that captures can be compared.
#pragma once

#include "execution/graphs/capture.hpp"

namespace tensoracle::core {

struct KernelNode {
  CUDA_KERNEL_NODE_PARAMS launch{};
  std::vector<uint64_t> arguments;
  std::vector<size_t> offsets;  // of each argument, in bytes, if the launch lists them
};

// Nothing for a launch whose arguments cannot be read.
std::optional<KernelNode> read_kernel(CUgraphNode node);

// Of a self-contained capture. Nothing if one of its kernels cannot be read.
std::optional<GraphImage> image_of(const Capture& capture);

}  // namespace tensoracle::core
