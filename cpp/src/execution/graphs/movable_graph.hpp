// A CUDA graph that can be pointed at other tensors, by rewriting the kernel arguments that hold their
// addresses. That takes under a microsecond for each kernel; copying a tensor takes about four.
#pragma once

#include "execution/graphs/capture.hpp"

namespace tensoracle::core {

class MovableGraph {
 public:
  // From captures of one enqueue at different addresses. Null unless find_relocations explains them. `sizes`
  // has 0 for a tensor that the kernels need not be given.
  static std::unique_ptr<MovableGraph> from(std::vector<Capture> captures, const std::vector<size_t>& sizes);

  // Launches that have been issued keep their addresses.
  CUgraphExec move_to(const Addresses& addresses);

 private:
  // A kernel that reads or writes some of the tensors.
  struct Kernel {
    CUgraphNode node;
    CUDA_KERNEL_NODE_PARAMS launch;
    std::vector<uint64_t> arguments;
    std::vector<void*> pointers;  // to each argument
    std::vector<Relocation> relocations;
    bool stale = false;  // the executable graph has other arguments
  };

  cuda::Graph graph_;  // owns the nodes by which the executable is updated
  cuda::GraphExec executable_;
  std::vector<Kernel> kernels_;
};

}  // namespace tensoracle::core
