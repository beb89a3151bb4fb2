#include "store/sample_check.hpp"

#include <cstdio>

#include "abi/log.hpp"
#include "cuda/device.hpp"
#include "store/reference_rule.hpp"
#include "store/samples.hpp"
#include "store/verdicts.hpp"
#include "tensoracle/base.hpp"
#include "tensoracle/c/compare.h"

using namespace tensoracle::core;

namespace {

// Empty if they agree. `closest` is the reference that has come nearest to its limit so far.
std::string disagreement(const tensoracle_binding& found, const tensoracle_binding& expected,
                         const Json& record, Verdict& closest) {
  const Shape shape = shape_of(found);
  // A rule has its own view of shapes.
  if (!record.contains("rule") && shape != shape_of(expected))
    return text("has shape ", format_shape(shape), " instead of ", format_shape(shape_of(expected)));
  if (shape == shape_of(expected) && bit_count(shape, found.dtype) == 0u) return "";
  const auto operand = [](const tensoracle_binding& binding) {
    return tensoracle_compare_operand{
        sizeof(tensoracle_compare_operand), binding.data, nullptr, binding.dtype, 0, 0, 0};
  };
  const tensoracle_compare_operand candidate = operand(found), reference = operand(expected);
  const tensoracle_compare_options options{sizeof options, record.at("atol"), record.at("rtol"), 1, 1, 0, 0};
  tensoracle_comparison result{};
  result.struct_size = sizeof result;
  try {
    if (record.contains("rule")) {
      const Verdict verdict = judge(found, expected, record);
      const std::string words = text("at shape ", format_shape(shape), " ", verdict.words);
      if (verdict.used >= closest.used)
        closest = {verdict.passed, text("output ", quote(expected.name), " ", words), verdict.used};
      return verdict.passed ? "" : words;
    }
    tensoracle::detail::call(tensoracle_compare, &candidate, &reference, shape.data(), shape.size(), &options,
                             &result);
  } catch (const tensoracle::error& failure) {
    return text("cannot be compared: ", failure.what());
  }
  if (result.mismatch_count == 0) return "";
  const tensoracle_compare_element& element =
      result.mismatch_count < 0 ? result.first_nonfinite : result.worst;
  char values[96];
  std::snprintf(values, sizeof values, " is %.7g instead of %.7g", element.candidate, element.reference);
  return text("is wrong",
              result.mismatch_count < 0
                  ? ""
                  : text(" in ", result.mismatch_count, " of ", result.element_count, " elements"),
              ": element ", element.index, values);
}

std::string run_sample(const Sample& sample, size_t number, const tensoracle_signature& signature,
                       const SampleRunner& run, Verdict& closest) {
  const std::vector<TensorSpec>& tensors = signature.tensors;
  std::string failure;
  run(sample.inputs(signature), [&](const std::vector<tensoracle_binding>& found, bool replayed) {
    for (size_t index = signature.input_count; failure.empty() && index < tensors.size(); ++index) {
      const std::string& name = tensors[index].name;
      if (!sample.contents.count(name)) continue;
      const std::string why = disagreement(found[index], sample.tensor(name), sample.record, closest);
      if (why.empty()) continue;
      failure = text("in sample ", number, replayed ? ", replayed as a CUDA graph" : "", ", output ",
                     quote(name), " ", why);
    }
    return failure.empty();
  });
  return failure;
}

}  // namespace

bool tensoracle::core::has_live_weights(const tensoracle_entry& entry) {
  return entry.identity().contains("/model/live_weights"_json_pointer);
}

bool tensoracle::core::needs_sample_check(const tensoracle_entry& entry, int device) {
  if (!entry.file.header().contains("samples")) return false;
  return !Verdicts::read(entry, device).samples_passed;
}

void tensoracle::core::refuse_engine(const tensoracle_entry& entry, int device, const std::string& failure,
                                     const char* kind) {
  throw Error(TENSORACLE_SAMPLE_CHECK_FAILED,
              text("engine ", quote(entry.name()), " gives wrong answers on ",
                   cuda::gpu_kind(device).at("name").get<std::string>(), ": ", failure),
              kind);
}

void tensoracle::core::check_samples(const tensoracle_entry& entry, const tensoracle_signature& signature,
                                     int device, const SampleChoice& choose, const SampleRunner& run) {
  const size_t count = entry.file.header().value("samples", Json::array()).size();
  std::string failure;
  std::vector<std::string> passed_shapes;
  Verdict closest;
  read_json(TENSORACLE_CORRUPT_ENGINE, "the header of " + quote(entry.path), [&] {
    for (size_t index = 0; failure.empty() && index < count; ++index) {
      const Sample sample = choose(Sample::read(entry.file, index));
      failure = run_sample(sample, index, signature, run, closest);
      if (failure.empty()) passed_shapes.push_back(shape_tag(sample.extents(signature), true));
    }
  });
  Verdicts::update(entry, device, [&](Verdicts& verdicts) {
    verdicts.samples_passed = failure.empty();
    verdicts.sample_failure = failure;
    for (const std::string& tag : passed_shapes) verdicts.shapes.emplace(tag, "");
  });
  if (!failure.empty()) refuse_engine(entry, device, failure, passed_shapes.empty() ? "first_sample" : "");
  if (closest.words.empty()) return;
  log_info("engine ", quote(entry.name()), " passed its check on ",
           cuda::gpu_kind(device).at("name").get<std::string>(), ". At worst, ", closest.words);
}
