// Where a program's intermediate values lie in its activation memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tensoracle::core {

// A block that is in use from one step to another, both included.
struct Lifetime {
  size_t first = 0, last = 0;
  uint64_t bytes = 0;
};

struct MemoryPlan {
  std::vector<uint64_t> offsets;  // one for each block
  uint64_t size = 0;
};

// What a block takes: a multiple of the alignment that TensorRT asks for. An empty one needs an address too.
constexpr uint64_t aligned_block(uint64_t bytes) { return bytes ? (bytes + 255) / 256 * 256 : 256; }

// Blocks that are never in use together may overlap. Each takes the first gap that holds it.
MemoryPlan plan_memory(const std::vector<Lifetime>& blocks);

}  // namespace tensoracle::core
