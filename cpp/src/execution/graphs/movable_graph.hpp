// A CUDA graph that can be pointed at other tensors, by rewriting the kernel arguments that hold their
// addresses. That takes under a microsecond for each kernel; copying a tensor takes about four.
#pragma once

#include <array>

#include "execution/graphs/capture.hpp"

namespace tensoracle::core {

class MovableGraph {
 public:
  // From captures of one enqueue at different addresses. Null unless find_relocations explains them. `sizes`
  // has 0 for a tensor that the kernels need not be given.
  static std::unique_ptr<MovableGraph> from(std::vector<Capture> captures, const std::vector<size_t>& sizes);

  // Launches that have been issued keep their addresses.
  CUgraphExec move_to(const Addresses& addresses);

  // Every executable that move_to may return, for a warm-up.
  std::vector<CUgraphExec> move_all_to(const Addresses& addresses);

 private:
  // A kernel that reads or writes some of the tensors.
  struct Kernel {
    CUgraphNode node;
    CUDA_KERNEL_NODE_PARAMS launch;
    std::vector<uint64_t> arguments;
    std::vector<void*> pointers;  // to each argument
    std::vector<Relocation> relocations;
  };

  struct Executable {
    cuda::GraphExec graph;
    Addresses addresses;
    bool placed = false;  // all of its kernels have those addresses
    uint64_t last_use = 0;
  };

  CUgraphExec move(Executable& executable, const Addresses& addresses);

  cuda::Graph graph_;  // owns the nodes by which the executables are updated
  // A loop's tensors take turns between a few places: the caller's last result, this call's and the next's.
  // With an executable for each, nothing is rewritten.
  std::array<Executable, 3> executables_;
  std::vector<Kernel> kernels_;
  uint64_t uses_ = 0;
};

}  // namespace tensoracle::core
