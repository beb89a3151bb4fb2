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

Sums<Wide> widened(const Sums<double>& sums) {
  return {sums.error_squares, sums.candidate_squares, sums.reference_squares,
          sums.products,      sums.max_error,         sums.outside};
}

bool all_zero_doubles(const char* elements, size_t count) {
  uint64_t bits = 0;
  for (size_t at = 0; at < count; ++at) {
    uint64_t element;
    std::memcpy(&element, elements + at * 8, 8);
    bits |= element;
  }
  return bits << 1 == 0;
}

}  // namespace

void Tally::append(const Tally& later) {
  sums.error_squares += later.sums.error_squares;
  sums.candidate_squares += later.sums.candidate_squares;
  sums.reference_squares += later.sums.reference_squares;
  sums.products += later.sums.products;
  sums.outside += later.sums.outside;
  candidate_nonfinite += later.candidate_nonfinite;
  reference_nonfinite += later.reference_nonfinite;
  matching_nonfinite += later.matching_nonfinite;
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
      direct_kernel_(options.portable ? nullptr : vector_kernel(dtypes_[0], dtypes_[1])),
      double_kernel_(options.portable ? nullptr : vector_kernel(TENSORACLE_FLOAT64, TENSORACLE_FLOAT64)),
      candidate_(candidate),
      reference_(reference) {
  if (!double_kernel_) double_kernel_ = portable_kernel;
}

Tally Scanner::scan(int64_t begin, int64_t end) {
  Tally total;
  for (int64_t first = begin; first < end; first += kBlock) {
    const size_t count = std::min(kBlock, static_cast<size_t>(end - first));
    Tally block = floating_ ? floating_block(first, count) : integer_block(first, count);
    block.worst_block = first;
    if (block.sums.outside) block.mismatch_block = first;
    if (block.candidate_nonfinite + block.reference_nonfinite > 2 * block.matching_nonfinite) {
      block.nonfinite_block = first;
    }
    total.append(block);
  }
  return total;
}

Tally Scanner::floating_block(int64_t first, size_t count) {
  const char* candidate = candidate_.read(first, count);
  const char* reference = reference_.read(first, count);
  Tally tally;
  if (direct_kernel_ && count % kLanes == 0 && !expect_nonfinite_) {
    const Sums<double> sums = direct_kernel_(candidate, reference, count, options_.atol, options_.rtol);
    if (in_range(sums, candidate, reference, count)) {
      tally.sums = widened(sums);
      return tally;
    }
  }
  widen(dtypes_[0], candidate, count, reals_[0]);
  widen(dtypes_[1], reference, count, reals_[1]);
  // A pair of zeros changes no sum and is within any tolerance, so it pads, and stands for what is left out.
  const size_t padded = (count + kLanes - 1) / kLanes * kLanes;
  for (double* side : reals_) std::fill(side + count, side + padded, 0.0);
  Sums<double> sums;
  if (!expect_nonfinite_) sums = double_kernel_(reals_[0], reals_[1], padded, options_.atol, options_.rtol);
  if (expect_nonfinite_ || !std::isfinite(sums.error_squares)) {
    blank_nonfinite(count, tally);
    sums = double_kernel_(reals_[0], reals_[1], padded, options_.atol, options_.rtol);
  }
  // Masks have non-finite values in block after block. Both routes give the same sums.
  expect_nonfinite_ = tally.candidate_nonfinite || tally.reference_nonfinite;
  const bool trusted =
      in_range(sums, reinterpret_cast<char*>(reals_[0]), reinterpret_cast<char*>(reals_[1]), count);
  tally.sums = trusted ? widened(sums) : wide_sums(count);
  return tally;
}

// A side's elements are looked at only if its type is float64: no other has squares that can underflow.
bool Scanner::in_range(const Sums<double>& sums, const char* candidate, const char* reference,
                       size_t count) const {
  const auto side_in_range = [count](double squares, tensoracle_dtype dtype, const char* elements) {
    return squares < kLargest &&
           (squares > kSmallest || dtype != TENSORACLE_FLOAT64 || all_zero_doubles(elements, count));
  };
  return side_in_range(sums.candidate_squares, dtypes_[0], candidate) &&
         side_in_range(sums.reference_squares, dtypes_[1], reference) &&
         (sums.error_squares > kSmallest || sums.max_error == 0);
}

void Scanner::blank_nonfinite(size_t count, Tally& tally) {
  // The block is padded, so an odd count is safe.
  using Double2 = double __attribute__((vector_size(16)));
  using Mask = decltype(Double2{} == Double2{});
  Mask candidates{}, references{}, matches{};
  for (size_t at = 0; at < count; at += 2) {
    Double2 c, r;
    std::memcpy(&c, reals_[0] + at, sizeof c);
    std::memcpy(&r, reals_[1] + at, sizeof r);
    const Mask bad_c = c * 0 != 0, bad_r = r * 0 != 0;
    candidates -= bad_c;
    references -= bad_r;
    matches -= bad_c & ((c == r) | ((c != c) & (r != r)));
    const Mask kept_c = reinterpret_cast<Mask>(c) & ~(bad_c | bad_r);
    const Mask kept_r = reinterpret_cast<Mask>(r) & ~(bad_c | bad_r);
    std::memcpy(reals_[0] + at, &kept_c, sizeof c);
    std::memcpy(reals_[1] + at, &kept_r, sizeof r);
  }
  tally.candidate_nonfinite = candidates[0] + candidates[1];
  tally.reference_nonfinite = references[0] + references[1];
  if (options_.allow_matching_nonfinite) tally.matching_nonfinite = matches[0] + matches[1];
}

Sums<Wide> Scanner::wide_sums(size_t count) const {
  Sums<Wide> sums;
  for (size_t at = 0; at < count; ++at) {
    const double c = reals_[0][at], r = reals_[1][at];
    const Wide error = absolute_error(c, r);
    sums.error_squares += error * error;
    sums.candidate_squares += Wide{c} * c;
    sums.reference_squares += Wide{r} * r;
    sums.products += Wide{c} * r;
    sums.max_error = std::max(sums.max_error, error);
    sums.outside += outside(c, r);
  }
  return sums;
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

Tally Scanner::integer_block(int64_t first, size_t count) {
  const char* candidate = candidate_.read(first, count);
  const char* reference = reference_.read(first, count);
  Tally tally;
  const size_t size = count * tensoracle_dtype_bits(dtypes_[0]) / 8;
  if (dtypes_[0] == dtypes_[1] && std::memcmp(candidate, reference, size) == 0) return tally;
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
      tally.sums.outside += error != 0;
      tally.sums.max_error = std::max(tally.sums.max_error, error);
    }
  } else if (differences) {
    uint64_t largest = 0;
    int64_t unequal = 0;
    for (size_t at = 0; at < count; ++at) {
      const auto [low, high] = std::minmax({c[at], r[at]});
      largest = std::max(largest, static_cast<uint64_t>(high) - static_cast<uint64_t>(low));
      unequal += low != high;
    }
    tally.sums.max_error = largest;
    tally.sums.outside = unequal;
  }
  return tally;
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
