// Finds where a graph's kernel arguments hold the addresses of an engine's tensors, by comparing captures.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace tensoracle::core {

// One for each tensor, in the signature's order.
using Addresses = std::vector<void*>;

struct NodeImage {
  std::vector<uint64_t> fixed;  // what must be equal in every capture: the kernel, its grid, a copy's ends
  std::vector<uint64_t> arguments;  // a kernel's, laid out as on the device

  bool operator==(const NodeImage& other) const {
    return fixed == other.fixed && arguments == other.arguments;
  }
};

struct GraphImage {
  Addresses addresses;
  std::vector<NodeImage> nodes;
};

// Argument word `word` of `node` is the address of `tensor` plus `offset`.
struct Relocation {
  size_t node, word, tensor;
  uint64_t offset;
};

// The relocations, by node, that explain every difference between captures of one enqueue at different
// addresses. Nothing if a difference has no explanation or has two, or if a tensor with content appears in no
// argument: its address may then have reached the GPU another way.
std::optional<std::vector<Relocation>> find_relocations(const std::vector<GraphImage>& captures,
                                                        const std::vector<size_t>& sizes);

}  // namespace tensoracle::core
