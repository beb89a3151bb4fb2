// One side of a comparison, of any layout and in any memory, as blocks of dense native elements.
#pragma once

#include <memory>
#include <vector>

#include "tensoracle/c/compare.h"

namespace tensoracle::core::compare {

// Elements in a block: few enough for every pass after the first to find them in the L1 or L2 cache.
inline constexpr size_t kBlock = 2048;

class Operand {
 public:
  // `shape` must have been checked. Throws for a layout whose extent overflows.
  Operand(const tensoracle_compare_operand& given, const std::vector<int64_t>& shape);

  tensoracle_dtype dtype() const { return given_.dtype; }

 private:
  friend class BlockReader;
  struct Axis {
    int64_t length, stride;
  };

  tensoracle_compare_operand given_;
  int64_t element_size_, count_ = 1;
  std::vector<Axis> axes_;  // innermost first, with neighbours merged where they can be
  bool dense_;
  std::unique_ptr<char[]> host_copy_;
};

// One thread's cursor over an operand.
class BlockReader {
 public:
  explicit BlockReader(const Operand& operand) : operand_(operand) {}

  // Up to kBlock elements from row-major index `first`. They may be unaligned, and last until the next call.
  const char* read(int64_t first, size_t count);

 private:
  const char* read_from_gpu(int64_t first, size_t count);
  template <class Word>
  void gather(int64_t first, size_t count);

  const Operand& operand_;
  std::unique_ptr<char[]> window_;
  int64_t window_begin_ = 0, window_end_ = 0;
  alignas(32) char block_[kBlock * 8];
};

}  // namespace tensoracle::core::compare
