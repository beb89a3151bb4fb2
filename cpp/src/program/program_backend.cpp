#include "program/program_backend.hpp"

#include "cuda/device.hpp"
#include "program/program_context.hpp"

namespace tensoracle::core {
namespace {

struct ProgramBackend {
  std::string load() {
    if (!plans.load_plan) {
      throw Error(TENSORACLE_INCOMPATIBLE_ENGINE,
                  text("engine ", quote(entry.name()),
                       " is a program of plans and kernels, and this backend has no load_plan. Compile your "
                       "code again with the present headers."),
                  "program");
    }
    const int ordinal = cuda::resolve_device(device);
    program = entry.program_for(ordinal);
    loaded.emplace(*program, plans, ordinal);
    Json description = program->description;
    description["activation_bytes"] = loaded->activation_bytes();
    description["live_weights_bound"] = loaded->live_weights_bound;
    return dump_json(description);
  }

  const tensoracle_entry& entry;
  const int device;
  const tensoracle_backend plans;
  std::shared_ptr<const Program> program = {};
  std::optional<LoadedProgram> loaded = {};
};

ProgramBackend& program_of(void* user) { return *static_cast<ProgramBackend*>(user); }
ProgramContext& program_context(void* context) { return *static_cast<ProgramContext*>(context); }

// The plans share one cache of compiled kernels.
void forward_kernel_cache(tensoracle_backend& table) {
  table.import_kernels = [](void* user, const void* data, size_t size, int32_t* accepted) {
    const tensoracle_backend& plans = program_of(user).plans;
    return plans.import_kernels(plans.user, data, size, accepted);
  };
  table.export_kernels = [](void* user, tensoracle_deliver deliver, void* sink) {
    const tensoracle_backend& plans = program_of(user).plans;
    return plans.export_kernels(plans.user, deliver, sink);
  };
  table.merge_kernels = [](void* user, const void* one, size_t one_size, const void* other, size_t other_size,
                           tensoracle_deliver deliver, void* sink) {
    const tensoracle_backend& plans = program_of(user).plans;
    return plans.merge_kernels(plans.user, one, one_size, other, other_size, deliver, sink);
  };
}

}  // namespace

tensoracle_backend program_backend(const tensoracle_entry& entry, int device,
                                   const tensoracle_backend& plans) {
  tensoracle_backend table{};
  table.struct_size = sizeof table;
  table.load = [](void* user, tensoracle_deliver deliver, void* sink) {
    const std::string description = program_of(user).load();
    deliver(sink, description.data(), description.size());
    return 0;
  };
  table.release = [](void* user) {
    const tensoracle_backend own = program_of(user).plans;
    delete &program_of(user);
    if (own.release) own.release(own.user);
  };
  table.create_context = [](void* user, tensoracle_strategy strategy, void** context) {
    *context = new ProgramContext(*program_of(user).loaded, strategy);
    return 0;
  };
  table.attach = [](void*, void* context, int32_t profile, void* activations, void* stream) {
    program_context(context).attach(profile, activations, stream);
    return 0;
  };
  table.destroy_context = [](void*, void* context) { delete &program_context(context); };
  table.set_shapes = [](void*, void* context, tensoracle_binding* const* tensors) {
    program_context(context).set_shapes(tensors);
    return 0;
  };
  table.enqueue = [](void*, void* context, void* const* addresses, void* stream, int32_t capturing) {
    return program_context(context).enqueue(addresses, stream, capturing);
  };
  const bool has_plans = entry.file.header().value("/build/program/plans"_json_pointer, Json()) != 0;
  if (plans.export_kernels && has_plans) forward_kernel_cache(table);
  table.user = new ProgramBackend{entry, device, plans};
  return table;
}

}  // namespace tensoracle::core
