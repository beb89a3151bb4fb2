// Measures runs of elements, block by block.
#pragma once

#include <limits>

#include "compare/kernels.hpp"
#include "compare/operand.hpp"

namespace tensoracle::core::compare {

// It holds any product of two sums of squared doubles, and any difference of two 64-bit integers, so totals
// need no scaling.
using Wide = long double;
static_assert(std::numeric_limits<Wide>::max_exponent >= 16384 && std::numeric_limits<Wide>::digits >= 64);

// What is known about a run of elements. Positions are those of blocks, or -1: finding the element itself is
// left to the end, when it takes one block instead of all.
struct Tally {
  Sums<Wide> sums;
  int64_t worst_block = -1, mismatch_block = -1, nonfinite_block = -1;

  // `later` follows this run.
  void append(const Tally& later);
};

enum class Sought { worst, mismatch, nonfinite };

// One thread's state. It is too large for a small stack.
class Scanner {
 public:
  Scanner(const Operand& candidate, const Operand& reference, int64_t count,
          const tensoracle_compare_options& options);

  // `begin` is a multiple of kBlock.
  Tally scan(int64_t begin, int64_t end);
  // The element that a tally's block holds; none for a block of -1.
  tensoracle_compare_element find(Sought sought, int64_t block);

 private:
  Sums<Wide> floating_block(int64_t first, size_t count);
  Sums<Wide> integer_block(int64_t first, size_t count);
  void widen_reals(const char* candidate, const char* reference, size_t count);
  void sum_widely(size_t count, Sums<Wide>& sums) const;
  bool accepted(double candidate, double reference) const;
  bool outside(double candidate, double reference) const;
  Wide exact(size_t side, size_t at) const;

  const tensoracle_compare_options options_;
  const int64_t count_;
  const tensoracle_dtype dtypes_[2];
  const bool floating_;
  const Kernels *direct_kernels_, *double_kernels_;
  bool expect_nonfinite_ = false;
  BlockReader candidate_, reference_;
  alignas(32) double reals_[2][kBlock];
  alignas(32) int64_t integers_[2][kBlock];
};

}  // namespace tensoracle::core::compare
