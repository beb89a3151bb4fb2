#include "tensoracle/compare.hpp"

#include <cmath>
#include <cstddef>
#include <cstring>
#include <random>

#include "check.hpp"

using namespace tensoracle;

namespace {

std::string refusal(const compare_operand& candidate, const std::vector<int64_t>& shape,
                    const compare_options& options = {}) {
  const float reference[4] = {};
  try {
    compare_outputs(candidate, {reference, TENSORACLE_FLOAT32}, shape, options);
  } catch (const error& failure) {
    CHECK(failure.status() == TENSORACLE_INVALID_ARGUMENT);
    return failure.what();
  }
  return "";
}

}  // namespace

TEST(compare_measures_a_worked_example) {
  const float candidate[] = {3, 4, 12};
  const double reference[] = {3, 4, 0};
  const comparison result =
      compare_outputs({candidate, TENSORACLE_FLOAT32}, {reference, TENSORACLE_FLOAT64}, {3}, {0.5, 0});
  CHECK(result.max_absolute_error == 12 && result.relative_l2_error == 2.4);
  CHECK(std::abs(result.cosine_similarity - 5.0 / 13) < 1e-15);
  CHECK(result.mismatch_count == 1 && result.worst.index == 2 && result.first_mismatch.candidate == 12);
  CHECK(result.first_nonfinite.index == -1);
}

// The buffers are unaligned and end with their allocation, so the sanitizers see any read beyond them.
TEST(compare_finds_a_fault_in_the_last_element_of_every_type_and_layout) {
  std::mt19937 random(11);
  for (tensoracle_dtype dtype = TENSORACLE_BOOL; dtype <= TENSORACLE_FLOAT8_E8M0FNU; ++dtype) {
    const int64_t size = tensoracle_dtype_bits(dtype) / 8;
    for (const int64_t rows : {1, 8, 683, 1024}) {
      // Bytes below 64 are finite in every type and byte order.
      std::vector<char> dense(1 + rows * 3 * size), transposed(dense.size());
      for (char& byte : dense) byte = static_cast<char>(1 + random() % 63);
      for (int64_t at = 0; at < rows * 3; ++at) {
        std::memcpy(&transposed[1 + (at % 3 * rows + at / 3) * size], &dense[1 + at * size], size);
      }
      std::memset(&transposed[transposed.size() - size], 0, size);
      const int64_t strides[] = {size, rows * size};
      compare_operand candidate(&transposed[1], dtype), reference(&dense[1], dtype);
      candidate.strides = strides;
      for (const int variant : {0, 1, 2, 3}) {
        compare_options options(0, 0);
        options.portable = variant & 1;
        candidate.byte_swapped = reference.byte_swapped = variant & 2;
        const comparison result = compare_outputs(candidate, reference, {rows, 3}, options);
        CHECK(result.mismatch_count == 1);
        CHECK(result.worst.index == rows * 3 - 1 && result.first_mismatch.index == rows * 3 - 1);
      }
    }
  }
}

TEST(compare_never_reports_agreement_beside_a_nan_unless_asked) {
  const float values[] = {1, NAN, -INFINITY};
  const compare_operand both(values, TENSORACLE_FLOAT32);
  compare_options options(0, 0);
  const comparison strict = compare_outputs(both, both, {3}, options);
  CHECK(strict.mismatch_count == -1 && strict.first_nonfinite.index == 1);
  CHECK(std::isnan(strict.max_absolute_error));
  options.allow_matching_nonfinite = 1;
  const comparison lenient = compare_outputs(both, both, {3}, options);
  CHECK(lenient.mismatch_count == 0 && lenient.matching_nonfinite_count == 2 &&
        lenient.cosine_similarity == 1);
}

TEST(compare_refuses_bad_arguments) {
  const float values[4] = {};
  const compare_operand good(values, TENSORACLE_FLOAT32);
  const auto says = [](const std::string& message, const char* fragment) {
    return message.find(fragment) != std::string::npos;
  };
  CHECK(refusal(good, {4}).empty() && refusal(good, {}).empty());
  CHECK(says(refusal(good, {2, 0}), "nothing to compare"));
  CHECK(says(refusal(good, {INT64_MAX, 4}), "more elements"));
  CHECK(says(refusal(good, {4}, {-1, 0}), "atol is -1"));
  CHECK(says(refusal(good, {4}, {0, INFINITY}), "rtol is inf"));
  CHECK(says(refusal({values, TENSORACLE_INT32}, {4}), "int32 and the reference is float32"));
  CHECK(says(refusal({values, TENSORACLE_INT4}, {4}), "whole bytes"));
  CHECK(says(refusal({nullptr, TENSORACLE_FLOAT32}, {4}), "NULL"));
  compare_operand bad = good;
  const int64_t stride = INT64_MIN;
  bad.strides = &stride;
  CHECK(says(refusal(bad, {4}), "stride"));
  bad.struct_size = 8;
  CHECK(says(refusal(bad, {4}), "struct_size"));
}
