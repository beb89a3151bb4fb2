#include "execution/graphs/movable_graph.hpp"

#include <utility>

#include "execution/graphs/graph_image.hpp"

namespace tensoracle::core {
std::unique_ptr<MovableGraph> MovableGraph::from(std::vector<Capture> captures,
                                                 const std::vector<size_t>& sizes) {
  std::vector<GraphImage> images;
  for (const Capture& capture : captures) {
    std::optional<GraphImage> image = image_of(capture);
    if (!image) return nullptr;
    // These have no address of their own on the GPU, so no argument is to be explained by them.
    for (size_t tensor = 0; tensor < sizes.size(); ++tensor) {
      if (!sizes[tensor]) image->addresses[tensor] = nullptr;
    }
    images.push_back(std::move(*image));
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
      if (!read.launch.func || !read.launch.kernelParams) return nullptr;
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
