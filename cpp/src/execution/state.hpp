// Outputs that stay on the GPU as the next call's inputs: in one buffer where the engine updates the input in
// place, and otherwise in two that change roles.
#pragma once

#include <deque>

#include "cuda/resources.hpp"
#include "execution/graphs/relocation.hpp"
#include "execution/layout.hpp"
#include "signature/varying_axes.hpp"

namespace tensoracle::core {

// Marks the tensors that `pairs` names, which maps patterns of inputs to those of outputs. Throws for a name
// that the engine lacks, or an output that cannot feed its input.
void declare_state(tensoracle_signature& signature, const Json& pairs);

// In a call's bindings, a state tensor with no data is the execution's own. An input that has some replaces
// the state, and an output that has some gets a copy.
class State {
 public:
  explicit State(const tensoracle_signature& signature);

  bool empty() const { return pairs_.empty(); }
  // The next call starts from zeros.
  void reset() { fresh_ = true; }

  // Fills in the extents of the state that the call does not give. A fresh one takes each varying size from
  // the other inputs, or else has the smallest.
  void complete(std::vector<Shape>& extents, const tensoracle_binding* bindings) const;

  // The steps of a call, in order.
  void place(const Layout& layout, Addresses& addresses);
  void copy_in(const Layout& layout, const tensoracle_binding* bindings, CUstream stream);
  void copy_out(const Layout& layout, const tensoracle_binding* bindings, CUstream stream);
  void advance(const Layout& layout);

 private:
  struct Pair {
    Pair(size_t from, size_t to, bool aliased) : input(from), output(to), in_place(aliased) {}

    const size_t input, output;
    const bool in_place;
    cuda::Buffer buffers[2] = {cuda::Buffer(cuda::Buffer::Place::device),
                               cuda::Buffer(cuda::Buffer::Place::device)};
    Shape shape, smallest;
  };

  cuda::Buffer& source(Pair& pair) const { return pair.buffers[!pair.in_place && odd_]; }
  cuda::Buffer& destination(Pair& pair) const { return pair.buffers[!pair.in_place && !odd_]; }

  const tensoracle_signature& signature_;
  std::deque<Pair> pairs_;
  std::vector<VaryingAxis> axes_;
  bool fresh_ = true, odd_ = false;
};

}  // namespace tensoracle::core
