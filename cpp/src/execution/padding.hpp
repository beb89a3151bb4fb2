// Which bucket a call is padded to, and the shapes that its outputs are cut back to. It asks the backend only
// when it is made, so a new shape costs a call nothing.
#pragma once

#include <functional>

#include "execution/layout.hpp"
#include "signature/varying_axes.hpp"

namespace tensoracle::core {

// Each input's element, from a mapping of patterns of names to numbers. Throws if an input that has one of
// `axes` has none, or one that does not fit.
std::vector<uint64_t> read_fillings(const tensoracle_signature& signature,
                                    const std::vector<VaryingAxis>& axes, const Json& values);

class Padding {
 public:
  // Every tensor's shape, for these extents in this profile.
  using Shaper =
      std::function<std::vector<tensoracle_binding>(int profile, const std::vector<Shape>& extents)>;

  // `values` maps patterns of input names to numbers. Throws if one is missing or does not fit, if there is
  // no bucket, or for an output that could not be cut back.
  Padding(const tensoracle_signature& signature, const Json& values, const Shaper& shaper);

  // Raises the extents of the caller's inputs to the smallest bucket that holds them. False if they are at
  // it already, or there is none.
  bool raise(std::vector<Shape>& extents);

  // The layout of the call that was last raised, as the caller sees it. It keeps `padded`'s offsets.
  const Layout& cut(const Layout& padded);

  // The element that an input is filled with.
  uint64_t value(size_t input) const { return values_[input]; }
  const std::vector<uint64_t>& values() const { return values_; }
  std::vector<VaryingAxis> padded_axes() const;

 private:
  struct Axis : VaryingAxis {
    bool padded = false;
    std::vector<AxisOf> outputs = {};
    int64_t size = 0;  // in the last call
  };

  void find_buckets();
  void follow_outputs(const Shaper& shaper);

  const tensoracle_signature& signature_;
  std::vector<Axis> axes_;
  std::vector<int> buckets_;  // profiles that fix an axis, in order of preference
  std::vector<uint64_t> values_;
  std::optional<Layout> cut_;
};

}  // namespace tensoracle::core
