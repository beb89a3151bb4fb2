#include "execution/graphs/graph_image.hpp"

#include <algorithm>
#include <cstring>

namespace tensoracle::core {
namespace {

void put_argument(KernelNode& kernel, size_t offset, const void* data, size_t size) {
  kernel.arguments.resize(std::max(kernel.arguments.size(), (offset + size + 7) / 8));
  if (size) std::memcpy(reinterpret_cast<char*>(kernel.arguments.data()) + offset, data, size);
}

// A launch may hand over its arguments as one block.
bool read_argument_block(KernelNode& kernel) {
  const void* block = nullptr;
  const size_t* size = nullptr;
  for (void** item = kernel.launch.extra; *item != CU_LAUNCH_PARAM_END; item += 2) {
    if (*item == CU_LAUNCH_PARAM_BUFFER_POINTER) block = item[1];
    if (*item == CU_LAUNCH_PARAM_BUFFER_SIZE) size = static_cast<const size_t*>(item[1]);
  }
  if (block && size) put_argument(kernel, 0, block, *size);
  return block && size;
}

bool read_argument_list(KernelNode& kernel) {
  const CUDA_KERNEL_NODE_PARAMS& launch = kernel.launch;
  // Both came with CUDA 12.4.
  const auto of_function = TENSORACLE_CUDA_OPTIONAL(cuFuncGetParamInfo);
  const auto of_kernel = TENSORACLE_CUDA_OPTIONAL(cuKernelGetParamInfo);
  if (launch.func ? !of_function : !of_kernel) return false;
  for (size_t index = 0;; ++index) {
    size_t offset = 0, size = 0;
    const CUresult result = launch.func ? of_function(launch.func, index, &offset, &size)
                                        : of_kernel(launch.kern, index, &offset, &size);
    // An invalid index is the one past the last.
    if (result != CUDA_SUCCESS) return result == CUDA_ERROR_INVALID_VALUE && index > 0;
    put_argument(kernel, offset, launch.kernelParams[index], size);
    kernel.offsets.push_back(offset);
  }
}

std::optional<NodeImage> read_node(CUgraphNode node) {
  CUgraphNodeType type;
  TENSORACLE_CUDA(cuGraphNodeGetType, node, &type);
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
    std::optional<KernelNode> kernel = read_kernel(node);
    if (!kernel) return std::nullopt;
    const CUDA_KERNEL_NODE_PARAMS& launch = kernel->launch;
    return NodeImage{{type, launch.func ? cuda::address(launch.func) : cuda::address(launch.kern),
                      launch.gridDimX, launch.gridDimY, launch.gridDimZ, launch.blockDimX, launch.blockDimY,
                      launch.blockDimZ, launch.sharedMemBytes},
                     std::move(kernel->arguments)};
  }
  if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
    CUDA_MEMSET_NODE_PARAMS fill;
    TENSORACLE_CUDA(cuGraphMemsetNodeGetParams, node, &fill);
    return NodeImage{{type, fill.dst, fill.value, fill.elementSize, fill.width, fill.height}, {}};
  }
  if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    CUDA_MEMCPY3D copy;
    TENSORACLE_CUDA(cuGraphMemcpyNodeGetParams, node, &copy);
    return NodeImage{{type, copy.srcDevice, copy.srcXInBytes, copy.dstDevice, copy.dstXInBytes,
                      copy.WidthInBytes, copy.Height, copy.Depth},
                     {}};
  }
  return NodeImage{{type}, {}};
}

}  // namespace

std::optional<KernelNode> read_kernel(CUgraphNode node) {
  KernelNode kernel;
  if (TENSORACLE_CUDA_FUNCTION(cuGraphKernelNodeGetParams)(node, &kernel.launch) != CUDA_SUCCESS)
    return std::nullopt;
  const bool read = kernel.launch.kernelParams ? read_argument_list(kernel)
                                               : !kernel.launch.extra || read_argument_block(kernel);
  if (!read) return std::nullopt;
  return kernel;
}

std::optional<GraphImage> image_of(const Capture& capture) {
  GraphImage image{capture.addresses, {}};
  for (const CUgraphNode node : capture.nodes) {
    std::optional<NodeImage> read = read_node(node);
    if (!read) return std::nullopt;
    image.nodes.push_back(std::move(*read));
  }
  return image;
}

}  // namespace tensoracle::core
