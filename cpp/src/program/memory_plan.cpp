#include "program/memory_plan.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace tensoracle::core {

MemoryPlan plan_memory(const std::vector<Lifetime>& blocks) {
  std::vector<size_t> order(blocks.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t one, size_t other) {
    return std::pair(blocks[one].first, blocks[other].bytes) <
           std::pair(blocks[other].first, blocks[one].bytes);
  });
  MemoryPlan plan{std::vector<uint64_t>(blocks.size())};
  std::map<uint64_t, size_t> in_use;  // by offset
  for (const size_t number : order) {
    const uint64_t size = aligned_block(blocks[number].bytes);
    uint64_t offset = 0;
    for (auto taken = in_use.begin(); taken != in_use.end();) {
      if (blocks[taken->second].last < blocks[number].first) {
        taken = in_use.erase(taken);
        continue;
      }
      if (offset + size <= taken->first) break;
      offset = taken->first + aligned_block(blocks[taken->second].bytes);
      ++taken;
    }
    in_use[offset] = number;
    plan.offsets[number] = offset;
    plan.size = std::max(plan.size, offset + size);
  }
  return plan;
}

}  // namespace tensoracle::core
