#include "program/loaded_program.hpp"

#include "execution/backend_calls.hpp"

namespace tensoracle::core {
namespace {

// The value that a plan's tensor is. Nothing for one that takes the spare bytes.
std::optional<size_t> value_of_plan_tensor(const Program& program, const PlanStep& step,
                                           const TensorSpec& tensor) {
  const auto& listed = tensor.input ? step.inputs : step.outputs;
  const auto found = listed.find(tensor.name);
  if (found == listed.end()) {
    if (tensor.shape_tensor || bit_count(tensor.shape, tensor.dtype).value_or(UINT64_MAX) > 8 * kSpareBytes)
      refuse_program("no value is given for the tensor ", quote(tensor.name), " of a plan");
    return {};
  }
  const size_t number = found->second;
  const ProgramValue& value = program.values[number];
  const bool is_shape_tensor = number < program.tensors.size() && program.tensors[number].shape_tensor;
  if (value.dtype != tensor.dtype || value.rank != static_cast<int>(tensor.shape.size()) ||
      is_shape_tensor != tensor.shape_tensor) {
    refuse_program("the tensor ", quote(tensor.name), " of a plan is not of the kind of value ", number);
  }
  return number;
}

// TensorRT writes such an output where its input is, so the caller must have given both one address.
void check_plan_alias(const Program& program, const PlanStep& step, const TensorSpec& output, size_t value) {
  const auto input = step.inputs.find(output.aliases);
  const size_t count = program.tensors.size();
  if (input == step.inputs.end() || value >= count || input->second >= count ||
      program.tensors[value].aliases != program.tensors[input->second].name) {
    refuse_program("the tensor ", quote(output.name), " of a plan updates an input in place");
  }
}

}  // namespace

LoadedProgram::LoadedProgram(const Program& read, const tensoracle_backend& given, int ordinal)
    : program(read), backend(given), device(ordinal) {
  std::map<std::pair<size_t, std::string>, std::shared_ptr<Kernel>> loaded;
  for (const auto& step : program.steps) {
    if (const auto* const plan = std::get_if<PlanStep>(&step)) {
      load_plan(*plan);
      continue;
    }
    const auto& launch = std::get<LaunchStep>(step);
    std::shared_ptr<Kernel>& kernel = loaded[{launch.bundle, launch.kernel}];
    if (!kernel) {
      kernel = std::make_shared<Kernel>(program.bundles[launch.bundle], launch.kernel);
      // Now, since a launch may be captured.
      kernel->load(device);
    }
    kernels.push_back(kernel);
  }
  upload_constants();
}

void LoadedProgram::load_plan(const PlanStep& step) {
  LoadedPlan plan;
  const std::string what = "a plan's description";
  const Json description =
      parse_json(BackendCalls::delivered_by(backend.load_plan, backend.user, step.plan.data(),
                                            step.plan.size(), &plan.user),
                 TENSORACLE_INVALID_ARGUMENT, what);
  read_json(TENSORACLE_INVALID_ARGUMENT, what, [&] {
    check_runnable(description);
    plan.tensors = parse_tensors(description);
    plan.profiles = static_cast<int32_t>(description.value("profiles", Json::array()).size());
    live_weights_bound = live_weights_bound && description.value("live_weights_bound", false);
    plan_bytes = std::max(plan_bytes, description.at("activation_bytes").get<uint64_t>());
  });
  size_t outputs = 0;
  for (const TensorSpec& tensor : plan.tensors) {
    const std::optional<size_t> value = plan.values.emplace_back(value_of_plan_tensor(program, step, tensor));
    outputs += value && !tensor.input;
    if (value && !tensor.aliases.empty()) check_plan_alias(program, step, tensor, *value);
  }
  if (outputs != step.outputs.size()) refuse_program("a plan lacks an output that its step lists");
  plans.push_back(std::move(plan));
}

void LoadedProgram::upload_constants() {
  if (!program.constant_bytes) return;
  char* const base = constants.reserve(program.constant_bytes);
  const cuda::Stream stream = cuda::make_stream();
  for (const ProgramValue& value : program.values) {
    if (value.content.empty()) continue;
    TENSORACLE_CUDA(cuMemcpyAsync, cuda::address(base + value.offset), cuda::address(value.content.data()),
                    value.content.size(), stream.get());
  }
  TENSORACLE_CUDA(cuStreamSynchronize, stream.get());
}

}  // namespace tensoracle::core
