#include "compare/scanner.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "compare/widen.hpp"

namespace tensoracle::core::compare {
namespace {

// A sum of squares between these lost nothing that matters to underflow, and nothing to overflow.
constexpr double kSmallest = 1e-280, kLargest = 1e280;

// Rounded as in float64, except where that would overflow.
Wide absolute_error(double candidate, double reference) {
  const double error = std::abs(candidate - reference);
  return std::isfinite(error) ? error : std::abs(Wide{candidate} - reference);
}

bool has_tiny_double(const void* elements, size_t count) {
  int64_t tiny = 0;
  for (size_t at = 0; at < count; ++at) {
    double element;
    std::memcpy(&element, static_cast<const char*>(elements) + at * 8, 8);
    tiny += (element != 0) & (element * element <= kSmallest);
  }
  return tiny != 0;
}

// Only float64 has squares that can underflow; in any other type a small sum means zeros.
bool in_range(double squares, tensoracle_dtype dtype, const void* elements, size_t count) {
  return squares < kLargest &&
         (squares > kSmallest || dtype != TENSORACLE_FLOAT64 || !has_tiny_double(elements, count));
}

}  // namespace

void Tally::append(const Tally& later) {
  sums.error_squares += later.sums.error_squares;
  sums.candidate_squares += later.sums.candidate_squares;
  sums.reference_squares += later.sums.reference_squares;
  sums.products += later.sums.products;
  sums.outside += later.sums.outside;
  sums.candidate_nonfinite += later.sums.candidate_nonfinite;
  sums.reference_nonfinite += later.sums.reference_nonfinite;
  sums.matching_nonfinite += later.sums.matching_nonfinite;
  if (later.sums.max_error > sums.max_error) {
    sums.max_error = later.sums.max_error;
    worst_block = later.worst_block;
  }
  if (mismatch_block < 0) mismatch_block = later.mismatch_block;
  if (nonfinite_block < 0) nonfinite_block = later.nonfinite_block;
}

Scanner::Scanner(const Operand& candidate, const Operand& reference, int64_t count,
                 const tensoracle_compare_options& options)
    : options_(options),
      count_(count),
      dtypes_{candidate.dtype(), reference.dtype()},
      floating_(kind_of(candidate.dtype()) == Kind::floating),
      direct_kernels_(options.portable ? nullptr : vector_kernels(dtypes_[0], dtypes_[1])),
      double_kernels_(options.portable ? nullptr : vector_kernels(TENSORACLE_FLOAT64, TENSORACLE_FLOAT64)),
      candidate_(candidate),
      reference_(reference) {
  if (!double_kernels_) double_kernels_ = portable_kernels();
}

Tally Scanner::scan(int64_t begin, int64_t end) {
  Tally total;
  for (int64_t first = begin; first < end; first += kBlock) {
    const size_t count = std::min(kBlock, static_cast<size_t>(end - first));
    Tally block{floating_ ? floating_block(first, count) : integer_block(first, count)};
    block.worst_block = first;
    if (block.sums.outside) block.mismatch_block = first;
    if (block.sums.candidate_nonfinite + block.sums.reference_nonfinite > 2 * block.sums.matching_nonfinite) {
      block.nonfinite_block = first;
    }
    total.append(block);
  }
  return total;
}

Sums<Wide> Scanner::floating_block(int64_t first, size_t count) {
  const char* candidate = candidate_.read(first, count);
  const char* reference = reference_.read(first, count);
  const bool direct = direct_kernels_ && count % kLanes == 0;
  const size_t padded = (count + kLanes - 1) / kLanes * kLanes;
  if (!direct) {
    widen_reals(candidate, reference, count);
    // A pair of zeros changes no sum, and is within any tolerance.
    for (double* side : reals_) std::fill(side + count, side + padded, 0.0);
  }
  const Kernels& kernels = direct ? *direct_kernels_ : *double_kernels_;
  const void* c = direct ? static_cast<const void*>(candidate) : reals_[0];
  const void* r = direct ? static_cast<const void*>(reference) : reals_[1];
  Sums<double> fast;
  if (!expect_nonfinite_) fast = kernels.plain(c, r, padded, options_.atol, options_.rtol);
  if (expect_nonfinite_ || !std::isfinite(fast.error_squares)) {
    fast = kernels.masking(c, r, padded, options_.atol, options_.rtol);
  }
  // A mask has non-finite values in block after block. Both kernels give the same sums where it has none.
  expect_nonfinite_ = fast.candidate_nonfinite || fast.reference_nonfinite;
  Sums<Wide> sums{fast.error_squares,
                  fast.candidate_squares,
                  fast.reference_squares,
                  fast.products,
                  fast.max_error,
                  fast.outside,
                  fast.candidate_nonfinite,
                  fast.reference_nonfinite,
                  options_.allow_matching_nonfinite ? fast.matching_nonfinite : 0};
  if (!in_range(fast.candidate_squares, dtypes_[0], c, count) ||
      !in_range(fast.reference_squares, dtypes_[1], r, count) ||
      (fast.error_squares <= kSmallest && fast.max_error != 0)) {
    if (direct) widen_reals(candidate, reference, count);
    sum_widely(count, sums);
  }
  return sums;
}

void Scanner::widen_reals(const char* candidate, const char* reference, size_t count) {
  widen(dtypes_[0], candidate, count, reals_[0]);
  widen(dtypes_[1], reference, count, reals_[1]);
}

// Replaces all but the counts of non-finite elements.
void Scanner::sum_widely(size_t count, Sums<Wide>& sums) const {
  sums.error_squares = sums.candidate_squares = sums.reference_squares = sums.products = sums.max_error = 0;
  sums.outside = 0;
  for (size_t at = 0; at < count; ++at) {
    const double c = reals_[0][at], r = reals_[1][at];
    if (!std::isfinite(c) || !std::isfinite(r)) continue;
    const Wide error = absolute_error(c, r);
    sums.error_squares += error * error;
    sums.candidate_squares += Wide{c} * c;
    sums.reference_squares += Wide{r} * r;
    sums.products += Wide{c} * r;
    sums.max_error = std::max(sums.max_error, error);
    sums.outside += outside(c, r);
  }
}

bool Scanner::accepted(double candidate, double reference) const {
  return options_.allow_matching_nonfinite &&
         (candidate == reference || (std::isnan(candidate) && std::isnan(reference)));
}

bool Scanner::outside(double candidate, double reference) const {
  const double limit = options_.atol + options_.rtol * std::abs(reference);
  const Wide error = absolute_error(candidate, reference);
  return error > (std::isfinite(limit) ? limit : options_.atol + Wide{options_.rtol} * std::abs(reference));
}

Wide Scanner::exact(size_t side, size_t at) const {
  const int64_t value = integers_[side][at];
  return dtypes_[side] == TENSORACLE_UINT64 ? static_cast<Wide>(static_cast<uint64_t>(value))
                                            : static_cast<Wide>(value);
}

Sums<Wide> Scanner::integer_block(int64_t first, size_t count) {
  const char* candidate = candidate_.read(first, count);
  const char* reference = reference_.read(first, count);
  Sums<Wide> sums;
  const size_t size = count * tensoracle_dtype_bits(dtypes_[0]) / 8;
  if (dtypes_[0] == dtypes_[1] && std::memcmp(candidate, reference, size) == 0) return sums;
  widen(dtypes_[0], candidate, count, integers_[0]);
  widen(dtypes_[1], reference, count, integers_[1]);
  const int64_t *c = integers_[0], *r = integers_[1];
  int64_t differences = 0, signs = 0;
  for (size_t at = 0; at < count; ++at) {
    differences |= c[at] ^ r[at];
    signs |= c[at] | r[at];
  }
  if (signs < 0 && (dtypes_[0] == TENSORACLE_UINT64 || dtypes_[1] == TENSORACLE_UINT64)) {
    // Here alone the bits do not order as int64 does.
    for (size_t at = 0; at < count; ++at) {
      const Wide error = std::abs(exact(0, at) - exact(1, at));
      sums.outside += error != 0;
      sums.max_error = std::max(sums.max_error, error);
    }
  } else if (differences) {
    uint64_t largest = 0;
    int64_t unequal = 0;
    for (size_t at = 0; at < count; ++at) {
      const auto [low, high] = std::minmax({c[at], r[at]});
      largest = std::max(largest, static_cast<uint64_t>(high) - static_cast<uint64_t>(low));
      unequal += low != high;
    }
    sums.max_error = largest;
    sums.outside = unequal;
  }
  return sums;
}

tensoracle_compare_element Scanner::find(Sought sought, int64_t block) {
  tensoracle_compare_element found{-1, 0, 0, 0, 0};
  if (block < 0) return found;
  const size_t count = std::min(kBlock, static_cast<size_t>(count_ - block));
  const char* sides[] = {candidate_.read(block, count), reference_.read(block, count)};
  for (size_t side = 0; side < 2; ++side) {
    if (floating_) widen(dtypes_[side], sides[side], count, reals_[side]);
    if (!floating_) widen(dtypes_[side], sides[side], count, integers_[side]);
  }
  Wide largest = 0;
  for (size_t at = 0; at < count; ++at) {
    const double c = floating_ ? reals_[0][at] : static_cast<double>(exact(0, at));
    const double r = floating_ ? reals_[1][at] : static_cast<double>(exact(1, at));
    const bool finite = std::isfinite(c) && std::isfinite(r);
    if (sought == Sought::nonfinite) {
      if (finite || accepted(c, r)) continue;
    } else {
      if (!finite) continue;
      const Wide error = floating_ ? absolute_error(c, r) : std::abs(exact(0, at) - exact(1, at));
      if (error <= largest || (sought == Sought::mismatch && floating_ && !outside(c, r))) continue;
      largest = error;
    }
    found = {block + static_cast<int64_t>(at), c, r, floating_ ? 0 : integers_[0][at],
             floating_ ? 0 : integers_[1][at]};
    if (sought != Sought::worst) break;
  }
  return found;
}

}  // namespace tensoracle::core::compare
