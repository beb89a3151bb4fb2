// The sizes that vary in an engine's inputs, such as the batch and the length, as its profiles show them.
#pragma once

#include "signature/signature.hpp"

namespace tensoracle::core {

struct AxisOf {
  size_t tensor, axis;
};

// Axes of inputs that have the same bounds in every profile. They are taken for one size.
struct VaryingAxis {
  struct Bounds {
    int64_t min, opt, max;
    bool operator==(const Bounds& other) const {
      return min == other.min && opt == other.opt && max == other.max;
    }
  };

  std::vector<Bounds> bounds;  // for each profile
  std::vector<AxisOf> given;   // in the tensors that a caller gives
  std::vector<AxisOf> kept;    // in state
};

// A shape tensor's values are not among them.
std::vector<VaryingAxis> varying_axes(const tensoracle_signature& signature);

// A profile's `bound` for each input, in order.
std::vector<Shape> extents_at(const tensoracle_signature& signature, size_t profile,
                              Shape ShapeRange::* bound);

// Whether the profile is one of several, and has one shape for each input.
bool is_bucket(const std::vector<Profile>& profiles, size_t profile);

// The profiles' numbers, from that with the fewest input elements at its optimum.
std::vector<int> profiles_by_size(const std::vector<Profile>& profiles);

}  // namespace tensoracle::core
