// Which profile a call is padded to. An execution and the Batcher share this rule.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace tensoracle::core {

struct SizeSpan {
  int64_t min, max;
};

// Of the profiles that are large enough, the one that fixes the most axes, then the one that gives the fewest
// elements, then the first. `size(axis)` is the call's. `span(profile, axis)` is the profile's range, and has
// a `max` below the size to rule that profile out.
template <class Size, class Span>
std::optional<size_t> choose_bucket(size_t profiles, size_t axes, Size&& size, Span&& span) {
  std::optional<size_t> best;
  size_t most_fixed = 0;
  double fewest_elements = 0;
  for (size_t profile = 0; profile < profiles; ++profile) {
    size_t fixed = 0, axis = 0;
    double elements = 1;
    for (; axis < axes; ++axis) {
      const SizeSpan range = span(profile, axis);
      if (size(axis) > range.max) break;
      fixed += range.min == range.max;
      elements *= static_cast<double>(std::max(size(axis), range.min));
    }
    const bool is_better = !best || fixed > most_fixed || (fixed == most_fixed && elements < fewest_elements);
    if (axis < axes || !is_better) continue;
    best = profile;
    most_fixed = fixed;
    fewest_elements = elements;
  }
  return best;
}

}  // namespace tensoracle::core
