// Gives each tensor of a call an address on the GPU, and moves those that cannot be used where they are.
#pragma once

#include "cuda/resources.hpp"
#include "execution/graphs/relocation.hpp"
#include "execution/padding.hpp"

namespace tensoracle::core {

class Staging {
 public:
  explicit Staging(const tensoracle_signature& signature)
      : signature_(signature), addresses_(signature.tensors.size()) {}

  // Chooses the addresses of all but the state: the caller's own where TensorRT can use them, unless
  // `all_staged`. The layout and the bindings must live until the call's last copy.
  void place(const Layout& layout, const tensoracle_binding* bindings, bool all_staged);
  // After placing all staged: the caller's tensors are smaller, as `cut` says, and `padding` fills the rest.
  void pad(const Layout& cut, const Padding& padding);
  Addresses& addresses() { return addresses_; }
  bool uses_host() const { return uses_host_; }

  // Two placements in the staging buffer, and the call's own, with the sizes of the tensors that move freely.
  std::vector<Addresses> trial_placements();
  std::vector<size_t> movable_sizes() const;

  // In place of copy_in, for a call that has no inputs of its own.
  void clear(CUstream stream);
  void copy_in(CUstream stream);
  void copy_out(CUstream stream) { copy(false, stream); }
  // After the stream has finished.
  void deliver_to_host() { exchange_with_host(false); }

 private:
  void copy(bool inputs, CUstream stream);
  void copy_padded(size_t index, void* outside, CUstream stream);
  void exchange_with_host(bool inputs);

  const tensoracle_signature& signature_;
  cuda::Buffer device_{cuda::Buffer::Place::device}, pinned_{cuda::Buffer::Place::pinned};
  Addresses addresses_;
  const Layout* layout_ = nullptr;
  const Layout* given_ = nullptr;  // as the caller has the tensors: `layout_`, unless they are padded
  const Padding* padding_ = nullptr;
  const tensoracle_binding* bindings_ = nullptr;
  bool uses_host_ = false;
};

}  // namespace tensoracle::core
