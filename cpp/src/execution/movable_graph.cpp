#include "execution/movable_graph.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tensoracle::core {
namespace {

struct KernelNode {
  CUDA_KERNEL_NODE_PARAMS launch{};
  std::vector<uint64_t> arguments;
  std::vector<size_t> offsets;  // of each argument, in bytes
};

// Nothing for a launch whose arguments cannot be listed.
std::optional<KernelNode> read_kernel(CUgraphNode node) {
  KernelNode kernel;
  const CUDA_KERNEL_NODE_PARAMS& launch = kernel.launch;
  if (TENSORACLE_CUDA_FUNCTION(cuGraphKernelNodeGetParams)(node, &kernel.launch) != CUDA_SUCCESS ||
      !launch.func || launch.extra) {
    return std::nullopt;
  }
  while (launch.kernelParams) {
    size_t offset = 0, size = 0;
    const size_t index = kernel.offsets.size();
    const CUresult result = TENSORACLE_CUDA_FUNCTION(cuFuncGetParamInfo)(launch.func, index, &offset, &size);
    if (result == CUDA_ERROR_INVALID_VALUE) break;  // past the last one
    if (result != CUDA_SUCCESS) return std::nullopt;
    kernel.arguments.resize(std::max(kernel.arguments.size(), (offset + size + 7) / 8));
    std::memcpy(reinterpret_cast<char*>(kernel.arguments.data()) + offset, launch.kernelParams[index], size);
    kernel.offsets.push_back(offset);
  }
  if (launch.kernelParams && kernel.offsets.empty()) return std::nullopt;
  return kernel;
}

// Capture::record has refused every other type of node.
std::optional<NodeImage> read_node(CUgraphNode node) {
  CUgraphNodeType type;
  TENSORACLE_CUDA(cuGraphNodeGetType, node, &type);
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
    std::optional<KernelNode> kernel = read_kernel(node);
    if (!kernel) return std::nullopt;
    const CUDA_KERNEL_NODE_PARAMS& launch = kernel->launch;
    return NodeImage{{type, cuda::address(launch.func), launch.gridDimX, launch.gridDimY, launch.gridDimZ,
                      launch.blockDimX, launch.blockDimY, launch.blockDimZ, launch.sharedMemBytes},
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

std::unique_ptr<MovableGraph> MovableGraph::from(std::vector<Capture> captures,
                                                 const std::vector<size_t>& sizes) {
  std::vector<GraphImage> images;
  for (const Capture& capture : captures) {
    GraphImage& image = images.emplace_back(GraphImage{capture.addresses, {}});
    for (const CUgraphNode node : capture.nodes) {
      std::optional<NodeImage> read = read_node(node);
      if (!read) return nullptr;
      image.nodes.push_back(std::move(*read));
    }
  }
  const std::optional<std::vector<Relocation>> relocations = find_relocations(images, sizes);
  if (!relocations) return nullptr;

  Capture& kept = captures.back();
  auto movable = std::make_unique<MovableGraph>();
  if (!(movable->executable_ = kept.instantiate())) return nullptr;
  std::vector<Kernel>& kernels = movable->kernels_;
  for (const Relocation& relocation : *relocations) {
    const CUgraphNode node = kept.nodes[relocation.node];
    if (kernels.empty() || kernels.back().node != node) {
      KernelNode read = read_kernel(node).value();
      Kernel& kernel = kernels.emplace_back(Kernel{node, read.launch, std::move(read.arguments), {}, {}});
      for (const size_t offset : read.offsets)
        kernel.pointers.push_back(reinterpret_cast<char*>(kernel.arguments.data()) + offset);
    }
    kernels.back().relocations.push_back(relocation);
  }
  for (Kernel& kernel : kernels) kernel.launch.kernelParams = kernel.pointers.data();
  movable->graph_ = std::move(kept.graph);
  return movable;
}

CUgraphExec MovableGraph::move_to(const Addresses& addresses) {
  for (Kernel& kernel : kernels_) {
    for (const Relocation& relocation : kernel.relocations) {
      const uint64_t wanted = cuda::address(addresses[relocation.tensor]) + relocation.offset;
      kernel.stale |= std::exchange(kernel.arguments[relocation.word], wanted) != wanted;
    }
    if (!kernel.stale) continue;
    TENSORACLE_CUDA(cuGraphExecKernelNodeSetParams, executable_.get(), kernel.node, &kernel.launch);
    kernel.stale = false;
  }
  return executable_.get();
}

}  // namespace tensoracle::core
