#include "program/program_context.hpp"

#include "execution/backend_calls.hpp"
#include "program/launch_timer.hpp"
#include "signature/declared_io.hpp"

namespace tensoracle::core {

ProgramContext::ProgramContext(const LoadedProgram& loaded, tensoracle_strategy strategy)
    : loaded_(loaded),
      program_(loaded.program),
      shapes_(constant_shapes(program_)),
      addresses_(program_.values.size()) {
  const tensoracle_backend& backend = loaded_.backend;
  contexts_.reserve(loaded_.plans.size());
  for (const LoadedPlan& plan : loaded_.plans) {
    void* made = nullptr;
    BackendCalls::check(backend.create_context(plan.user, strategy, &made));
    contexts_.emplace_back(made, [&](void* context) { backend.destroy_context(plan.user, context); });
  }
}

void ProgramContext::attach(int32_t profile, void* activations, void* stream) {
  char* const base = static_cast<char*>(activations);
  spare_ = base + loaded_.spare_offset();
  for (size_t number = 0; number < addresses_.size(); ++number) {
    const ProgramValue& value = program_.values[number];
    if (value.place == ProgramValue::Place::constant)
      addresses_[number] = loaded_.constants.data() + value.offset;
    if (value.place == ProgramValue::Place::activations) addresses_[number] = base + value.offset;
  }
  void* const shared = loaded_.plan_bytes ? base + loaded_.plans_offset() : nullptr;
  for (size_t number = 0; number < contexts_.size(); ++number) {
    const LoadedPlan& plan = loaded_.plans[number];
    // A plan whose shapes are all fixed has one profile.
    BackendCalls::check(loaded_.backend.attach(plan.user, contexts_[number].get(),
                                               profile < plan.profiles ? profile : 0, shared, stream));
  }
}

void ProgramContext::shape_plan(size_t number, tensoracle_binding* const* tensors) {
  const LoadedPlan& plan = loaded_.plans[number];
  std::vector<tensoracle_binding> own(plan.tensors.size());
  std::vector<tensoracle_binding*> pointers;
  for (size_t index = 0; index < own.size(); ++index) {
    const TensorSpec& tensor = plan.tensors[index];
    const std::optional<size_t> value = plan.values[index];
    describe_binding(own[index], tensor, tensor.input && value ? shapes_[*value] : tensor.shape);
    pointers.push_back(&own[index]);
    if (!tensor.shape_tensor) continue;
    own[index].data = tensors[*value]->data;
    own[index].on_host = 1;
  }
  BackendCalls::check(loaded_.backend.set_shapes(plan.user, contexts_[number].get(), pointers.data()));
  for (size_t index = 0; index < own.size(); ++index) {
    if (!plan.tensors[index].input && plan.values[index])
      set_value_shape(program_, *plan.values[index], shape_of(own[index]), shapes_);
  }
}

void ProgramContext::set_shapes(tensoracle_binding* const* tensors) {
  shaped_ = false;
  launches_.clear();
  const std::vector<TensorSpec>& declared = program_.tensors;
  for (size_t index = 0; index < declared.size() && declared[index].input; ++index)
    set_value_shape(program_, index, shape_of(*tensors[index]), shapes_);
  size_t plans = 0;
  for (const auto& step : program_.steps) {
    if (const auto* const launch = std::get_if<LaunchStep>(&step)) {
      const Kernel& kernel = *loaded_.kernels[launches_.size()];
      const ShapedLaunch& shaped = launches_.emplace_back(shape_launch(program_, *launch, shapes_));
      // A null address meets every rule, as the execution's own do.
      kernel.check(shaped.how, shaped.arguments.data(), shaped.arguments.size());
    } else {
      shape_plan(plans++, tensors);
    }
  }
  for (size_t index = 0; index < declared.size(); ++index) {
    if (declared[index].input) continue;
    if (!fits(shapes_[index], declared[index].shape))
      refuse_program("output ", quote(declared[index].name), " gets the shape ",
                     format_shape(shapes_[index]));
    tensors[index]->rank = static_cast<int32_t>(shapes_[index].size());
    std::copy(shapes_[index].begin(), shapes_[index].end(), tensors[index]->shape);
  }
  shaped_ = true;
}

int ProgramContext::enqueue_plan(size_t number, void* stream, int32_t capturing) {
  const LoadedPlan& plan = loaded_.plans[number];
  plan_addresses_.clear();
  for (const std::optional<size_t>& value : plan.values)
    plan_addresses_.push_back(value ? addresses_[*value] : spare_);
  return loaded_.backend.enqueue(plan.user, contexts_[number].get(), plan_addresses_.data(), stream,
                                 capturing);
}

void ProgramContext::launch(const LaunchStep& step, size_t number, void* stream) {
  ShapedLaunch& shaped = launches_[number];
  for (size_t index = 0; index < step.arguments.size(); ++index) {
    if (const auto* const value = std::get_if<size_t>(&step.arguments[index]))
      shaped.arguments[index].value.natural = cuda::address(addresses_[*value]);
  }
  shaped.how.device = loaded_.device;
  shaped.how.stream = stream;
  const auto on = static_cast<CUstream>(stream);
  time_launch_if_asked(step, on, [&] {
    for (const LaunchStep::Output& output : step.outputs) {
      if (!output.zeros && !output.copy_of) continue;
      const size_t bytes = (*bit_count(shapes_[output.value], program_.values[output.value].dtype) + 7) / 8;
      const CUdeviceptr address = cuda::address(addresses_[output.value]);
      if (bytes && output.zeros) TENSORACLE_CUDA(cuMemsetD8Async, address, 0, bytes, on);
      // cuMemcpyAsync would be captured as a copy that may touch the host.
      if (bytes && output.copy_of)
        TENSORACLE_CUDA(cuMemcpyDtoDAsync, address, cuda::address(addresses_[*output.copy_of]), bytes, on);
    }
    loaded_.kernels[number]->launch(shaped.how, shaped.arguments.data(), shaped.arguments.size());
  });
}

int ProgramContext::enqueue(void* const* addresses, void* stream, int32_t capturing) {
  if (!shaped_ || !spare_) fail(TENSORACLE_BAD_STATE, "a program's context has no shapes, or no memory");
  std::copy_n(addresses, program_.tensors.size(), addresses_.begin());
  size_t plans = 0, launches = 0;
  for (const auto& step : program_.steps) {
    if (const auto* const own = std::get_if<LaunchStep>(&step)) {
      launch(*own, launches++, stream);
    } else if (const int result = enqueue_plan(plans++, stream, capturing)) {
      return result;
    }
  }
  return 0;
}

}  // namespace tensoracle::core
