// Gives each tensor of a call an address on the GPU, and moves those that cannot be used where they are.
#pragma once

#include "cuda/resources.hpp"
#include "execution/graphs/relocation.hpp"
#include "execution/layout.hpp"

namespace tensoracle::core {

class Staging {
 public:
  explicit Staging(const tensoracle_signature& signature)
      : signature_(signature), addresses_(signature.tensors.size()) {}

  // Chooses the addresses: the caller's own where TensorRT can use them, unless `all_staged`. The layout and
  // the bindings must live until the call's last copy.
  void place(const Layout& layout, const tensoracle_binding* bindings, bool all_staged);
  const Addresses& addresses() const { return addresses_; }
  bool uses_host() const { return uses_host_; }

  // Two placements in the staging buffer, and the call's own, with the sizes of the tensors that move freely.
  std::vector<Addresses> trial_placements();
  std::vector<size_t> movable_sizes() const;

  void copy_in(CUstream stream);
  void copy_out(CUstream stream) { copy(false, stream); }
  // After the stream has finished.
  void deliver_to_host() { exchange_with_host(false); }

 private:
  void copy(bool inputs, CUstream stream);
  void exchange_with_host(bool inputs);

  const tensoracle_signature& signature_;
  cuda::Buffer device_{cuda::Buffer::Place::device}, pinned_{cuda::Buffer::Place::pinned};
  Addresses addresses_;
  const Layout* layout_ = nullptr;
  const tensoracle_binding* bindings_ = nullptr;
  bool uses_host_ = false;
};

}  // namespace tensoracle::core
