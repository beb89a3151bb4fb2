#include "signature/varying_axes.hpp"

#include <algorithm>
#include <numeric>

namespace tensoracle::core {

std::vector<VaryingAxis> varying_axes(const tensoracle_signature& signature) {
  std::vector<VaryingAxis> found;
  for (size_t index = 0; index < signature.input_count; ++index) {
    const TensorSpec& input = signature.tensors[index];
    for (size_t axis = 0; !input.shape_tensor && axis < input.shape.size(); ++axis) {
      std::vector<VaryingAxis::Bounds> bounds;
      bool varies = false;
      for (const Profile& profile : signature.profiles) {
        const ShapeRange& range = profile.at(input.name);
        bounds.push_back({range.min.at(axis), range.opt.at(axis), range.max.at(axis)});
        varies = varies || bounds.back().min != bounds.front().max || bounds.back().max != bounds.front().min;
      }
      if (!varies) continue;
      auto same = std::find_if(found.begin(), found.end(),
                               [&](const VaryingAxis& other) { return other.bounds == bounds; });
      if (same == found.end()) same = found.insert(same, {bounds, {}, {}});
      (input.state ? same->kept : same->given).push_back({index, axis});
    }
  }
  return found;
}

std::vector<Shape> extents_at(const tensoracle_signature& signature, size_t profile,
                              Shape ShapeRange::* bound) {
  std::vector<Shape> extents;
  for (size_t index = 0; index < signature.input_count; ++index)
    extents.push_back(signature.profiles[profile].at(signature.tensors[index].name).*bound);
  return extents;
}

bool is_bucket(const std::vector<Profile>& profiles, size_t profile) {
  const Profile& ranges = profiles[profile];
  return profiles.size() > 1 && std::all_of(ranges.begin(), ranges.end(), [](const auto& input) {
           return input.second.min == input.second.max;
         });
}

std::vector<int> profiles_by_size(const std::vector<Profile>& profiles) {
  std::vector<double> sizes(profiles.size());
  for (size_t profile = 0; profile < sizes.size(); ++profile) {
    for (const auto& [name, range] : profiles[profile])
      sizes[profile] += std::accumulate(range.opt.begin(), range.opt.end(), 1.0, std::multiplies<double>());
  }
  std::vector<int> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int one, int other) { return sizes[one] < sizes[other]; });
  return order;
}

}  // namespace tensoracle::core
