#include "execution/graphs/relocation.hpp"

#include <algorithm>

namespace tensoracle::core {
namespace {

bool same_outline(const GraphImage& one, const GraphImage& other) {
  return std::equal(one.nodes.begin(), one.nodes.end(), other.nodes.begin(), other.nodes.end(),
                    [](const NodeImage& a, const NodeImage& b) {
                      return a.fixed == b.fixed && a.arguments.size() == b.arguments.size();
                    });
}

}  // namespace

std::optional<std::vector<Relocation>> find_relocations(const std::vector<GraphImage>& captures,
                                                        const std::vector<size_t>& sizes) {
  const GraphImage& first = captures.front();
  const auto in_all = [&](const auto& holds) { return std::all_of(captures.begin(), captures.end(), holds); };
  if (!in_all([&](const GraphImage& capture) { return same_outline(first, capture); })) return std::nullopt;

  std::vector<Relocation> found;
  std::vector<bool> referenced(sizes.size());
  for (size_t node = 0; node < first.nodes.size(); ++node) {
    for (size_t word = 0; word < first.nodes[node].arguments.size(); ++word) {
      const auto value = [&](const GraphImage& capture) { return capture.nodes[node].arguments[word]; };
      if (in_all([&](const GraphImage& capture) { return value(capture) == value(first); })) continue;
      const size_t explained = found.size();
      for (size_t tensor = 0; tensor < sizes.size(); ++tensor) {
        const auto offset = [&](const GraphImage& capture) {
          return value(capture) - reinterpret_cast<uintptr_t>(capture.addresses[tensor]);
        };
        if (offset(first) > sizes[tensor] ||
            !in_all([&](const GraphImage& capture) { return offset(capture) == offset(first); })) {
          continue;
        }
        found.push_back({node, word, tensor, offset(first)});
        referenced[tensor] = true;
      }
      if (found.size() != explained + 1) return std::nullopt;
    }
  }
  for (size_t tensor = 0; tensor < sizes.size(); ++tensor) {
    if (sizes[tensor] && !referenced[tensor]) return std::nullopt;
  }
  return found;
}

}  // namespace tensoracle::core
