// Inputs on which to try an engine when no caller has given any.
#pragma once

#include "store/entry.hpp"
#include "store/samples.hpp"
#include "tensor/host_tensor.hpp"

namespace tensoracle::core {

// What the floating inputs are made of.
enum class Magnitude {
  usual,  // the entry's sample; with none, positive numbers below 1
  quiet,  // small numbers of either sign, which a filling could outweigh in a maximum
  loud,   // large ones, which outweigh their neighbours
};

// Integers come from the entry's sample. With none they are 0 and 1, which every table has, and a mask is all
// ones. State is zeros, as it is at the start.
class TrialInputs {
 public:
  TrialInputs(const tensoracle_entry& entry, const tensoracle_signature& signature);

  // In the signature's order. With the seed 0, a sample's values keep their places.
  std::vector<HostTensor> make(const std::vector<Shape>& extents, Magnitude magnitude, uint64_t seed) const;

 private:
  HostTensor make_one(const TensorSpec& input, const Shape& extent, Magnitude magnitude, uint64_t seed) const;

  const tensoracle_signature& signature_;
  std::optional<Sample> sample_;
};

// Of `shape`, with each element drawn from `values`. Those that the type cannot hold become zeros.
HostTensor drawn_from(const std::vector<double>& values, tensoracle_dtype dtype, const Shape& shape,
                      uint64_t seed);

}  // namespace tensoracle::core
