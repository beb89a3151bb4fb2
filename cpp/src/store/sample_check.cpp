// Runs an entry's samples. The verdict is a side file: {"passed", "engine_checksum", "gpu"}, the failure as
// its data.
#include "store/sample_check.hpp"

#include <cstdio>

#include "abi/log.hpp"
#include "cuda/device.hpp"
#include "store/reference_rule.hpp"
#include "store/samples.hpp"
#include "tensoracle/base.hpp"
#include "tensoracle/c/compare.h"

using namespace tensoracle::core;

namespace {

tensoracle_binding stored_tensor(const tensoracle_entry& entry, size_t sample, const Json& record,
                                 const std::string& name) {
  const Json& fields = record.at("tensors").at(name);
  const TensorSpec tensor{name, false,
                          tensoracle_dtype_from_name(fields.at("dtype").get<std::string>().c_str()),
                          fields.at("shape")};
  const std::string_view bytes = entry.file.section(sample_section(sample, name));
  const std::optional<uint64_t> bits = bit_count(stored_shape(fields), tensor.dtype);
  if (!bits || (*bits + 7) / 8 != bytes.size() || tensor.shape.size() > TENSORACLE_MAX_RANK) {
    fail(TENSORACLE_CORRUPT_ENGINE, "sample ", sample, " of ", quote(entry.path), " is malformed");
  }
  tensoracle_binding binding{};
  describe_binding(binding, tensor, tensor.shape);
  binding.name = name.c_str();
  binding.data = const_cast<char*>(bytes.data());
  binding.on_host = 1;
  return binding;
}

// Empty if they agree. `closest` is the reference that has come nearest to its limit so far.
std::string disagreement(const tensoracle_binding& found, const tensoracle_binding& expected,
                         const Json& record, Verdict& closest) {
  const Shape shape = shape_of(found);
  if (shape != shape_of(expected))
    return text("has shape ", format_shape(shape), " instead of ", format_shape(shape_of(expected)));
  if (bit_count(shape, found.dtype) == 0u) return "";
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

std::string run_sample(const tensoracle_entry& entry, const tensoracle_signature& signature,
                       const SampleRunner& run, size_t sample, const Json& record, Verdict& closest) {
  const std::vector<TensorSpec>& tensors = signature.tensors;
  std::vector<tensoracle_binding> inputs;
  for (size_t index = 0; index < signature.input_count; ++index)
    inputs.push_back(stored_tensor(entry, sample, record, tensors[index].name));
  std::string failure;
  run(inputs, [&](const std::vector<tensoracle_binding>& found, bool replayed) {
    for (size_t index = signature.input_count; failure.empty() && index < tensors.size(); ++index) {
      const std::string& name = tensors[index].name;
      if (!record.at("tensors").contains(name)) continue;
      const std::string why =
          disagreement(found[index], stored_tensor(entry, sample, record, name), record, closest);
      if (why.empty()) continue;
      failure = text("in sample ", sample, replayed ? ", replayed as a CUDA graph" : "", ", output ",
                     quote(name), " ", why);
    }
    return failure.empty();
  });
  return failure;
}

}  // namespace

bool tensoracle::core::needs_sample_check(const tensoracle_entry& entry, int device) {
  if (!entry.file.header().contains("samples")) return false;
  const std::optional<EngineFile> verdict = entry.read_side("check", device);
  return !verdict || verdict->header().value("passed", Json()) != true ||
         verdict->header().value("engine_checksum", Json()) != entry.file.head().checksum;
}

void tensoracle::core::check_samples(const tensoracle_entry& entry, const tensoracle_signature& signature,
                                     int device, const SampleRunner& run) {
  const Json samples = entry.file.header().value("samples", Json::array());
  std::string failure;
  Verdict closest;
  read_json(TENSORACLE_CORRUPT_ENGINE, "the header of " + quote(entry.path), [&] {
    for (size_t index = 0; failure.empty() && index < samples.size(); ++index)
      failure = run_sample(entry, signature, run, index, samples.at(index), closest);
  });
  const std::string gpu = cuda::gpu_kind(device).at("name");
  entry.write_side(
      "check", device,
      {{"passed", failure.empty()}, {"engine_checksum", entry.file.head().checksum}, {"gpu", gpu}}, failure);
  if (!failure.empty())
    fail(TENSORACLE_SAMPLE_CHECK_FAILED, "engine ", quote(entry.name()), " gives wrong answers on ", gpu,
         ": ", failure);
  if (!closest.words.empty())
    log_info("engine ", quote(entry.name()), " passed its check on ", gpu, ". At worst, ", closest.words);
}

tensoracle_status tensoracle_entry_needs_check(const tensoracle_entry* entry, int32_t device, int32_t* needed,
                                               tensoracle_error** error) {
  return guard(error,
               [&] { *required(needed, "needed") = needs_sample_check(*required(entry, "entry"), device); });
}
