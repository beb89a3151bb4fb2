#include "store/reference_rule.hpp"

#include <cmath>
#include <limits>
#include <vector>

#include "check.hpp"
#include "store/drawn_tensor.hpp"
#include "store/samples.hpp"

using namespace tensoracle::core;

namespace {

template <class T>
tensoracle_binding binding(const std::vector<T>& values, int64_t rows) {
  tensoracle_binding tensor{};
  tensor.struct_size = sizeof tensor;
  tensor.name = "y";
  tensor.dtype = tensoracle_dtype_from_name(std::is_integral_v<T> ? "int32" : "float32");
  tensor.rank = 2;
  tensor.shape[0] = rows;
  tensor.shape[1] = static_cast<int64_t>(values.size()) / rows;
  tensor.data = const_cast<T*>(values.data());
  tensor.on_host = 1;
  return tensor;
}

// Stores `expected` as an entry does, and judges `found` by what was stored.
template <class T>
Verdict verdict(const std::vector<T>& found, const std::vector<T>& expected, double scale = 0,
                int64_t rows = 1) {
  const Json rule = {{"source", "the model"},
                     {"advice", "more bits"},
                     {"outputs", {{"y", {{"limit", 0.03}, {"scale", scale}}}}}};
  const tensoracle_binding whole = binding(expected, rows);
  const Sample stored = Sample::reference(&whole, 1, rule);
  return judge(binding(found, rows), stored.tensor("y"), stored.record);
}

using Floats = std::vector<float>;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

}  // namespace

TEST(a_reference_bounds_the_relative_error_and_a_failure_gives_it_with_the_limit_and_advice) {
  CHECK(verdict(Floats{3, 4.1f}, Floats{3, 4}).passed);
  const Verdict failed = verdict(Floats{3, 4.5f}, Floats{3, 4});
  CHECK(!failed.passed);
  CHECK(failed.words ==
        "has a relative error of 0.1 against the model; the limit is 0.03. Element 1 is 4.5 instead of 4. "
        "Try more bits.");
}

TEST(only_the_references_own_infinities_pass) {
  CHECK(verdict(Floats{1, -kInfinity}, Floats{1, -kInfinity}).passed);
  CHECK(verdict(Floats{kInfinity}, Floats{kInfinity}).passed);
  CHECK(!verdict(Floats{1, kInfinity}, Floats{1, 70000}).passed);
  CHECK(!verdict(Floats{1, std::nanf("")}, Floats{1, 2}).passed);
}

TEST(a_value_near_zero_is_measured_by_the_outputs_usual_size) {
  CHECK(verdict(Floats{0.002f}, Floats{0.001f}, 1).passed);
  CHECK(!verdict(Floats{0.002f}, Floats{0.001f}, 0.001).passed);
  CHECK(verdict(Floats{0, 0}, Floats{0, 0}).passed);
  CHECK(!verdict(Floats{0, 0.001f}, Floats{0, 0}).passed);
}

TEST(a_sentinel_does_not_hide_the_other_elements) {
  CHECK(verdict(Floats{-3e38f, 1.01f, 2}, Floats{-3e38f, 1, 2}, 1).passed);
  CHECK(!verdict(Floats{-3e38f, -4, 2}, Floats{-3e38f, 1, 2}, 1).passed);
}

TEST(a_small_share_of_integers_may_differ) {
  std::vector<int32_t> expected(100, 7), found = expected;
  found[0] = found[1] = 8;
  CHECK(verdict(found, expected).passed);
  found[2] = found[3] = 8;
  CHECK(!verdict(found, expected).passed);
}

TEST(a_thinned_output_still_shows_one_wrong_column_or_one_nan) {
  const Floats expected(2048 * 1024, 1);
  const int64_t step = thinning_step(binding(expected, 2048), kMostKept);
  CHECK(step > 1);
  CHECK(verdict(expected, expected, 1, 2048).passed);
  Floats found = expected;
  found[1] = std::nanf("");
  CHECK(!verdict(found, expected, 1, 2048).passed);
  for (size_t index = 1; index < found.size(); index += 1024) found[index] = 3;
  CHECK(!verdict(found, expected, 1, 2048).passed);
}

TEST(an_input_is_drawn_from_its_pool_as_splitmix64_says) {
  // The first outputs of SplitMix64 with the seed 0 start with e220a839, 6e789e6a and 06c45d18.
  std::string pool;
  for (int value = 0; value < 256; ++value) pool += static_cast<char>(value);
  CHECK(drawn_tensor(pool, tensoracle_dtype_from_name("uint8"), {3}, 0) == "\xe2\x6e\x06");
  CHECK_FAILS(drawn_tensor("abc", tensoracle_dtype_from_name("float16"), {3}, 0), "whole elements");
  CHECK_FAILS(drawn_tensor("", tensoracle_dtype_from_name("uint8"), {3}, 0), "at least one");
}
