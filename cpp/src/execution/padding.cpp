#include "execution/padding.hpp"

#include "signature/bucket_choice.hpp"

#include <algorithm>

#include "signature/patterns.hpp"
#include "tensor/element.hpp"

namespace tensoracle::core {
namespace {

void require_whole_bytes(const TensorSpec& tensor) {
  if (tensoracle_dtype_bits(tensor.dtype) >= 8) return;
  fail(TENSORACLE_INVALID_ARGUMENT, "tensor ", quote(tensor.name), " is ",
       tensoracle_dtype_name(tensor.dtype), ", a packed type, which cannot be padded");
}

}  // namespace

Padding::Padding(const tensoracle_signature& signature, const Json& values, const Shaper& shaper)
    : signature_(signature) {
  for (VaryingAxis& axis : varying_axes(signature)) {
    if (!axis.given.empty()) axes_.push_back({std::move(axis)});
  }
  find_buckets();
  values_ = read_fillings(signature, padded_axes(), values);
  follow_outputs(shaper);
}

void Padding::find_buckets() {
  std::vector<size_t> fixed(signature_.profiles.size());
  for (const int profile : profiles_by_size(signature_.profiles)) {
    for (Axis& axis : axes_) {
      if (axis.bounds[profile].min != axis.bounds[profile].max) continue;
      axis.padded = true;
      ++fixed[profile];
    }
    if (fixed[profile]) buckets_.push_back(profile);
  }
  if (buckets_.empty()) {
    fail(TENSORACLE_INVALID_ARGUMENT,
         "pad is given, but this engine has no buckets to pad to; build it with Buckets in dims");
  }
  std::stable_sort(buckets_.begin(), buckets_.end(),
                   [&](int one, int other) { return fixed[one] > fixed[other]; });
}

std::vector<VaryingAxis> Padding::padded_axes() const {
  std::vector<VaryingAxis> padded;
  std::copy_if(axes_.begin(), axes_.end(), std::back_inserter(padded),
               [](const Axis& axis) { return axis.padded; });
  return padded;
}

std::vector<uint64_t> read_fillings(const tensoracle_signature& signature,
                                    const std::vector<VaryingAxis>& axes, const Json& values) {
  std::vector<uint64_t> fillings(signature.input_count);
  std::vector<std::string> patterns, names, missing;
  for (size_t index = 0; index < signature.input_count; ++index)
    names.push_back(shown_name(signature.tensors, signature.tensors[index]));
  for (const auto& [pattern, value] : values.get_ref<const Json::object_t&>()) {
    patterns.push_back(pattern);
    const auto matches = [&](const std::string& name) {
      return match_pattern(patterns.back(), name).has_value();
    };
    if (std::none_of(names.begin(), names.end(), matches)) {
      fail(TENSORACLE_INVALID_ARGUMENT, "pad names ", quote(pattern), ", but the inputs are ",
           format_names(names));
    }
  }
  std::vector<bool> padded(names.size());
  for (const VaryingAxis& axis : axes) {
    for (const AxisOf& place : axis.given) padded[place.tensor] = true;
  }
  for (size_t index = 0; index < names.size(); ++index) {
    if (!padded[index]) continue;
    const TensorSpec& input = signature.tensors[index];
    require_whole_bytes(input);
    const std::optional<std::string> pattern = best_pattern(patterns, names[index]);
    if (!pattern) {
      missing.push_back(names[index]);
    } else if (const std::optional<uint64_t> bits = encode_element(values.at(*pattern), input.dtype)) {
      fillings[index] = *bits;
    } else {
      fail(TENSORACLE_INVALID_ARGUMENT, "pad gives input ", quote(names[index]), " the value ",
           dump_json(values.at(*pattern)), ", which is no ", tensoracle_dtype_name(input.dtype));
    }
  }
  if (!missing.empty()) {
    fail(TENSORACLE_INVALID_ARGUMENT, "pad has no value for ", format_names(missing),
         "; every input with a bucket's axis is padded, and needs one");
  }
  return fillings;
}

// An output's axis follows a padded one if they are equal at the bounds of every profile, which are the
// shapes that the network is known to accept. Any other must not depend on the padded sizes.
void Padding::follow_outputs(const Shaper& shaper) {
  std::map<std::vector<Shape>, std::vector<tensoracle_binding>> shaped;
  for (size_t profile = 0; profile < signature_.profiles.size(); ++profile) {
    for (const auto bound : {&ShapeRange::min, &ShapeRange::opt, &ShapeRange::max}) {
      const std::vector<Shape> extents = extents_at(signature_, profile, bound);
      // The first profile that holds them: a range before its buckets, so that one context does for all.
      int home = 0;
      while (!signature_.holds(home, extents)) ++home;
      if (!shaped.count(extents)) shaped[extents] = shaper(home, extents);
    }
  }
  const auto unpadded = [&](std::vector<Shape> extents) {
    for (const Axis& axis : axes_) {
      for (const auto* places : {&axis.given, &axis.kept}) {
        for (const AxisOf& place : *places) extents[place.tensor][place.axis] *= !axis.padded;
      }
    }
    return extents;
  };
  for (size_t index = signature_.input_count; index < signature_.tensors.size(); ++index) {
    const TensorSpec& output = signature_.tensors[index];
    for (size_t own = 0; !output.state && own < output.shape.size(); ++own) {
      // The true length cuts such an axis back.
      const auto is_this_axis = [&](const auto& length) { return length.first == own; };
      if (std::any_of(output.lengths.begin(), output.lengths.end(), is_this_axis)) continue;
      const auto followed = std::find_if(axes_.begin(), axes_.end(), [&](const Axis& axis) {
        return axis.padded && std::all_of(shaped.begin(), shaped.end(), [&](const auto& point) {
                 return point.second[index].shape[own] ==
                        point.first[axis.given[0].tensor][axis.given[0].axis];
               });
      });
      // Elements that are packed to an inner axis's true length are not where a cut would look for them.
      const auto is_inner = [](const auto& length) { return length.first > 0; };
      if (followed != axes_.end() &&
          (own == 0 || std::none_of(output.lengths.begin(), output.lengths.end(), is_inner))) {
        require_whole_bytes(output);
        followed->outputs.push_back({index, own});
        continue;
      }
      std::map<std::vector<Shape>, int64_t> sizes;
      for (const auto& [extents, tensors] : shaped) {
        const int64_t size = tensors[index].shape[own];
        if (sizes.emplace(unpadded(extents), size).first->second == size) continue;
        fail(TENSORACLE_INVALID_ARGUMENT, "pad cannot cut output ", quote(output.name), " back: its axis ",
             own,
             " changes with a bucket's size without being equal to it. Leave pad out, or give that axis a "
             "range in place of buckets.");
      }
    }
  }
}

bool Padding::raise(std::vector<Shape>& extents) {
  // Shapes that are wrong, or disagree, stay as they are, for the usual checks to judge.
  for (Axis& axis : axes_) {
    axis.size = -1;
    for (const AxisOf& place : axis.given) {
      const Shape& shape = extents[place.tensor];
      const Shape& declared = signature_.tensors[place.tensor].shape;
      const auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 ? size >= 0 : size == wanted; };
      if (!std::equal(shape.begin(), shape.end(), declared.begin(), declared.end(), fits)) return false;
      if (axis.size >= 0 && axis.size != shape[place.axis] && axis.padded) return false;
      axis.size = shape[place.axis];
    }
  }
  const auto size = [&](size_t axis) { return axes_[axis].size; };
  const auto span = [&](size_t bucket, size_t axis) {
    const VaryingAxis::Bounds& bounds = axes_[axis].bounds[buckets_[bucket]];
    // An axis that no bucket fixes has no filling.
    return axes_[axis].padded || size(axis) >= bounds.min ? SizeSpan{bounds.min, bounds.max}
                                                          : SizeSpan{0, -2};
  };
  const std::optional<size_t> bucket = choose_bucket(buckets_.size(), axes_.size(), size, span);
  if (!bucket) return false;
  bool raised = false;
  for (const Axis& axis : axes_) {
    const int64_t wanted = axis.bounds[buckets_[*bucket]].min;
    if (axis.size >= wanted) continue;
    for (const AxisOf& place : axis.given) extents[place.tensor][place.axis] = wanted;
    raised = true;
  }
  return raised;
}

const Layout& Padding::cut(const Layout& padded) {
  cut_ = padded;
  for (const Axis& axis : axes_) {
    if (!axis.padded) continue;
    for (const auto* places : {&axis.given, &axis.outputs}) {
      for (const AxisOf& place : *places) {
        int64_t& size = cut_->tensors[place.tensor].shape[place.axis];
        if (size == axis.size) continue;
        size_t& bytes = cut_->sizes[place.tensor];
        bytes = bytes / static_cast<size_t>(size) * static_cast<size_t>(axis.size);
        size = axis.size;
      }
    }
  }
  return *cut_;
}

}  // namespace tensoracle::core
