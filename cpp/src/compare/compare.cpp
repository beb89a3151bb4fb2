#include "tensoracle/c/compare.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "abi/error.hpp"
#include "abi/structs.hpp"
#include "compare/scanner.hpp"
#include "compare/widen.hpp"
#include "platform/threads.hpp"

namespace tensoracle::core::compare {
namespace {

constexpr int64_t kSmallestTask = 256 * kBlock, kMostTasks = 4096;
// More cannot read memory any faster, and each holds buffers.
constexpr unsigned kMostThreads = 32, kMostGpuThreads = 4;

Kind checked_kind(const tensoracle_compare_operand& operand, const char* side) {
  const Kind kind = kind_of(operand.dtype);
  if (kind == Kind::unsupported) {
    const char* name = tensoracle_dtype_name(operand.dtype);
    fail(TENSORACLE_INVALID_ARGUMENT, "the ", side, " is ", name ? name : "of an unknown type",
         "; only floating, integer and boolean tensors with whole bytes for each element can be compared");
  }
  return kind;
}

int64_t checked_count(const std::vector<int64_t>& shape) {
  int64_t count = 1;
  for (const int64_t length : shape) {
    if (length < 1) {
      fail(TENSORACLE_INVALID_ARGUMENT, "the tensors have an axis of length ", length,
           "; there is nothing to compare");
    }
    if (__builtin_mul_overflow(count, length, &count) || count > INT64_MAX / 32) {
      fail(TENSORACLE_INVALID_ARGUMENT, "the shape has more elements than any memory holds");
    }
  }
  return count;
}

void check_tolerance(double value, const char* name) {
  if (std::isfinite(value) && value >= 0) return;
  char digits[32];
  std::snprintf(digits, sizeof digits, "%g", value);
  fail(TENSORACLE_INVALID_ARGUMENT, name, " is ", digits, "; it must be finite and not negative");
}

// The tasks depend on the count alone, and are added up in order, so threads cannot change the result.
Tally scan_all(const Operand& candidate, const Operand& reference, int64_t count,
               const tensoracle_compare_options& options, unsigned threads) {
  const int64_t length = (count / kSmallestTask / kMostTasks + 1) * kSmallestTask;
  std::vector<Tally> parts(static_cast<size_t>((count + length - 1) / length));
  parallel_for(parts.size(), threads, [&](size_t task) {
    const int64_t begin = static_cast<int64_t>(task) * length;
    parts[task] = std::make_unique<Scanner>(candidate, reference, count, options)
                      ->scan(begin, std::min(begin + length, count));
  });
  Tally total;
  for (const Tally& part : parts) total.append(part);
  return total;
}

void set_metrics(const Sums<Wide>& sums, tensoracle_comparison& result) {
  result.max_absolute_error = static_cast<double>(sums.max_error);
  if (sums.reference_squares == 0) return;
  result.relative_l2_error = static_cast<double>(std::sqrt(sums.error_squares / sums.reference_squares));
  if (sums.candidate_squares == 0) return;
  const Wide cosine = sums.products / std::sqrt(sums.candidate_squares * sums.reference_squares);
  result.cosine_similarity = std::clamp(static_cast<double>(cosine), -1.0, 1.0);
}

tensoracle_comparison measure(const tensoracle_compare_operand& given_candidate,
                              const tensoracle_compare_operand& given_reference,
                              const std::vector<int64_t>& shape, const tensoracle_compare_options& options) {
  if (options.has_tolerance) {
    check_tolerance(options.atol, "atol");
    check_tolerance(options.rtol, "rtol");
  }
  const Kind kind = checked_kind(given_candidate, "candidate");
  if (kind != checked_kind(given_reference, "reference")) {
    fail(TENSORACLE_INVALID_ARGUMENT, "the candidate is ", tensoracle_dtype_name(given_candidate.dtype),
         " and the reference is ", tensoracle_dtype_name(given_reference.dtype),
         "; both must be floating, both integer or both boolean. Cast one of them.");
  }
  const int64_t count = checked_count(shape);
  required(given_candidate.data, "candidate->data");
  required(given_reference.data, "reference->data");
  const Operand candidate(given_candidate, shape), reference(given_reference, shape);
  const unsigned most = given_candidate.on_gpu || given_reference.on_gpu ? kMostGpuThreads : kMostThreads;
  const unsigned threads = std::min(options.threads ? options.threads : available_cores(), most);
  const Tally tally = scan_all(candidate, reference, count, options, threads);

  const bool measured = tally.nonfinite_block < 0;
  const bool counted = kind != Kind::floating || (measured && options.has_tolerance);
  tensoracle_comparison result{};
  result.element_count = count;
  result.candidate_nonfinite_count = tally.sums.candidate_nonfinite;
  result.reference_nonfinite_count = tally.sums.reference_nonfinite;
  result.matching_nonfinite_count = tally.sums.matching_nonfinite;
  result.mismatch_count = counted ? tally.sums.outside : -1;
  result.max_absolute_error = result.relative_l2_error = result.cosine_similarity = NAN;
  if (kind == Kind::floating && measured) set_metrics(tally.sums, result);
  const auto scanner = std::make_unique<Scanner>(candidate, reference, count, options);
  result.worst = scanner->find(Sought::worst, measured ? tally.worst_block : -1);
  result.first_mismatch = scanner->find(Sought::mismatch, counted ? tally.mismatch_block : -1);
  result.first_nonfinite = scanner->find(Sought::nonfinite, tally.nonfinite_block);
  return result;
}

}  // namespace
}  // namespace tensoracle::core::compare

tensoracle_status tensoracle_compare(const tensoracle_compare_operand* candidate,
                                     const tensoracle_compare_operand* reference, const int64_t* shape,
                                     size_t rank, const tensoracle_compare_options* options,
                                     tensoracle_comparison* comparison, tensoracle_error** error) {
  using namespace tensoracle::core;
  return guard(error, [&] {
    size_of(comparison, "comparison");
    if (rank) required(shape, "shape");
    write_struct(comparison, "comparison",
                 compare::measure(read_struct(candidate, "candidate"), read_struct(reference, "reference"),
                                  std::vector<int64_t>(shape, shape + rank),
                                  options ? read_struct(options, "options") : tensoracle_compare_options{}));
  });
}
