#include "store/reference_rule.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>

#include "abi/structs.hpp"
#include "signature/signature.hpp"
#include "store/row_matching.hpp"
#include "tensor/element.hpp"
#include "tensoracle/base.hpp"
#include "tensoracle/c/compare.h"
#include "tensoracle/c/reference.h"

namespace tensoracle::core {
namespace {

// So many times the limit is more than rounding explains.
constexpr double kBeyondRounding = 3;
// An element is far off beyond this many times the limit, and never within half of its size.
constexpr double kFarOffFactor = 10, kLeastFarOff = 0.5;

int64_t elements_in(const tensoracle_binding& tensor) {
  const Shape shape = shape_of(tensor);
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

int64_t bytes_of_element(const tensoracle_binding& tensor) {
  return static_cast<int64_t>(bit_count({}, tensor.dtype).value_or(0) / 8);
}

std::string three_digits(double value) {
  char digits[32];
  std::snprintf(digits, sizeof digits, "%.3g", value);
  return digits;
}

// Every step-th element of `found` with the dense `expected`.
tensoracle_comparison compare_thinned(const tensoracle_binding& found, const tensoracle_binding& expected,
                                      int64_t step, double atol, double rtol) {
  const int64_t kept = (elements_in(found) + step - 1) / step, stride = step * bytes_of_element(found);
  const tensoracle_compare_operand candidate{sizeof candidate, found.data, &stride, found.dtype, 0, 0, 0};
  const tensoracle_compare_operand reference{
      sizeof reference, expected.data, nullptr, expected.dtype, 0, 0, 0};
  const tensoracle_compare_options options{sizeof options, atol, rtol, 1, 1, 0, 0};
  tensoracle_comparison result{};
  result.struct_size = sizeof result;
  tensoracle::detail::call(tensoracle_compare, &candidate, &reference, &kept, size_t{1}, &options, &result);
  return result;
}

}  // namespace

void validate_rule(const Json& rule) {
  rule.at("source").get<std::string>();
  rule.at("advice").get<std::string>();
  if (rule.contains("if_far_off")) rule.at("if_far_off").get<std::string>();
  for (const auto& [name, output] : rule.at("outputs").get_ref<const Json::object_t&>()) {
    if (output.at("limit").get<double>() < 0 || output.at("scale").get<double>() < 0)
      fail(TENSORACLE_INVALID_ARGUMENT, "the limit and the scale of ", quote(name), " must not be negative");
  }
}

int64_t thinning_step(const tensoracle_binding& output, int64_t most_kept) {
  if (most_kept < 1) fail(TENSORACLE_INVALID_ARGUMENT, "at least one element of an output must be kept");
  const int64_t count = elements_in(output);
  if (count <= most_kept || bytes_of_element(output) == 0) return 1;
  int64_t step = (count - 1) / most_kept + 1;
  while (std::gcd(step, count) != 1) ++step;
  return step;
}

std::string thinned(const tensoracle_binding& output, int64_t step) {
  const int64_t count = elements_in(output), size = bytes_of_element(output);
  std::string kept;
  for (int64_t index = 0; index < count; index += step)
    kept.append(static_cast<const char*>(output.data) + index * size, static_cast<size_t>(size));
  return kept;
}

int64_t count_nonfinite(const tensoracle_binding& output) {
  return is_floating(output.dtype) ? compare_thinned(output, output, 1, 0, 0).candidate_nonfinite_count : 0;
}

Verdict wrong_shape(const Shape& found, const Shape& expected) {
  return {false, text("has shape ", format_shape(found), " instead of ", format_shape(expected), "."),
          HUGE_VAL};
}

static Verdict judge_elements(const tensoracle_binding& found, const tensoracle_binding& expected,
                              const Json& record, double margin, bool quotable) {
  const Json& rule = record.at("rule");
  const std::string if_far_off = rule.value("if_far_off", "");
  if (shape_of(found) != shape_of(expected)) {
    Verdict verdict = wrong_shape(shape_of(found), shape_of(expected));
    if (!if_far_off.empty()) verdict.words += " " + if_far_off;
    return verdict;
  }
  if (elements_in(found) == 0) return {};
  const Json& stored = record.at("tensors").at(expected.name);
  const std::string source = rule.at("source");
  const double limit = margin * rule.at("outputs").at(expected.name).at("limit").get<double>();
  const double scale = rule.at("outputs").at(expected.name).at("scale");
  const int64_t step = stored.value("step", int64_t{1});
  const double far_off = is_floating(found.dtype) ? std::clamp(kFarOffFactor * limit, kLeastFarOff, 1e30) : 0;
  const tensoracle_comparison result = compare_thinned(found, expected, step, far_off * scale, far_off);

  const std::string bound = "; the limit is " + three_digits(limit);
  const auto failure = [&](const std::string& words, const tensoracle_compare_element& element,
                           double error) {
    const std::string where =
        element.index < 0 || !quotable
            ? ""
            : text(". Element ", element.index * step, " is ", three_digits(element.candidate),
                   " instead of ", three_digits(element.reference));
    // An infinite error is an overflow, which larger sizes bring about too.
    if (!if_far_off.empty() && std::isfinite(error) && error > kBeyondRounding * limit)
      return Verdict{false, text(words, bound, where, ". ", if_far_off), error};
    const std::string advice = rule.at("advice");
    return Verdict{false, text(words, bound, where, advice.empty() ? "" : ". Try ", advice, "."), error};
  };
  if (result.first_nonfinite.index >= 0 || (step > 1 && count_nonfinite(found) != stored.at("nonfinite"))) {
    return failure(text("is not finite where ", source, " is, or the reverse, so its error is infinite"),
                   result.first_nonfinite, HUGE_VAL);
  }
  const double share = static_cast<double>(result.mismatch_count) / static_cast<double>(result.element_count);
  const std::string differing = text(is_floating(found.dtype) ? "is far from " : "differs from ", source,
                                     " in a share of ", three_digits(share), " of its elements");
  if (!is_floating(found.dtype))
    return share > limit ? failure(differing, result.first_mismatch, share)
                         : Verdict{true, differing + bound, share, share / limit};

  // With nothing finite to compare, or two tensors of zeros, there is no norm to divide by.
  const double worst = result.worst.index < 0 ? 0 : result.max_absolute_error;
  const double relative = std::isnan(result.relative_l2_error) ? worst : result.relative_l2_error;
  const std::string words = text("has a relative error of ", three_digits(relative), " against ", source);
  // Values that are near zero by chance are measured against the output's usual magnitude.
  const double by_norm = scale > 0 ? std::min(relative, worst / scale) : relative;
  // A few huge elements, such as masked logits, hide all the others from a norm.
  const double error = std::max(by_norm, share);
  if (by_norm > limit) return failure(words, result.worst, error);
  return share > limit ? failure(differing, result.first_mismatch, error)
                       : Verdict{true, words + bound, error, relative / limit};
}

Verdict judge(const tensoracle_binding& found, const tensoracle_binding& expected, const Json& record,
              double margin, bool quotable) {
  const Json& bounds = record.at("rule").at("outputs").at(expected.name);
  if (!bounds.contains("row_axis")) return judge_elements(found, expected, record, margin, quotable);
  return judge_rows(found, expected, record.at("rule"), margin);
}

}  // namespace tensoracle::core

tensoracle_status tensoracle_judge_outputs(const tensoracle_binding* found,
                                           const tensoracle_binding* expected, size_t count, const char* rule,
                                           tensoracle_document** verdict, tensoracle_error** error) {
  using namespace tensoracle::core;
  return guard(error, [&] {
    required(verdict, "verdict");
    const auto candidates = read_structs(found, count, "found");
    const auto references = read_structs(expected, count, "expected");
    Json record = {{"rule", parse_json(required(rule, "rule"), TENSORACLE_INVALID_ARGUMENT, "the rule")}};
    Verdict worst;
    read_json(TENSORACLE_INVALID_ARGUMENT, "the rule", [&] {
      validate_rule(record.at("rule"));
      for (size_t index = 0; index < count && worst.passed; ++index) {
        const std::string name = required(references[index].name, "a name");
        if (!candidates[index].on_host || !references[index].on_host ||
            !tensoracle_dtype_name(candidates[index].dtype))
          fail(TENSORACLE_INVALID_ARGUMENT, quote(name), " must be in host memory, and have a known type");
        record["tensors"][name] = Json::object();
        Verdict own = judge(candidates[index], references[index], record, 1, false);
        own.words = text("output ", quote(name), " at shape ", format_shape(shape_of(candidates[index])), " ",
                         own.words);
        if (!own.passed || !(own.used < worst.used)) worst = std::move(own);
      }
    });
    *verdict = make_document({{"passed", worst.passed},
                              {"words", worst.words},
                              {"error", std::isfinite(worst.error) ? Json(worst.error) : Json()}});
  });
}
