#include "execution/loaded_engine.hpp"

#include "cuda/device.hpp"
#include "signature/declared_io.hpp"
#include "signature/varying_axes.hpp"
#include "store/sample_check.hpp"

namespace tensoracle::core {
namespace {

// TensorRT-RTX's C++ API does not tell the range of a shape tensor's values, so it comes from the identity.
void add_value_ranges(Json& description, const Json& identity) {
  Json declared = identity.value("more_profiles", Json::array());
  declared.insert(declared.begin(), identity.at("inputs"));
  for (const TensorSpec& tensor : parse_tensors(description)) {
    for (size_t number = 0; tensor.shape_tensor && number < declared.size(); ++number) {
      if (declared[number].contains(tensor.name))
        description["profiles"][number][tensor.name] = declared[number].at(tensor.name);
    }
  }
}

void add_shown_names(Json& description) {
  const std::vector<TensorSpec> tensors = parse_tensors(description);
  for (Json& tensor : description.at("tensors"))
    tensor["shown_as"] = shown_name(tensors, *find_tensor(tensors, tensor.at("name").get<std::string>()));
}

void add_buckets(Json& description) {
  const std::vector<Profile> profiles = parse_profiles(description.value("profiles", Json::array()));
  Json& buckets = description["buckets"] = Json::array();
  for (const int profile : profiles_by_size(profiles)) {
    if (is_bucket(profiles, profile)) buckets.push_back(profile);
  }
}

// A plugin need not come from a declared library: TensorRT brings some, and a program can register its own.
bool holds_plugins(const tensoracle_entry& entry) {
  if (!entry.identity().at("plugins").empty()) return true;
  if (entry.is_rtx()) return false;
  // A bare plan has no record of its network, so it may.
  return entry.is_bare() || entry.file.section("network").find("\"PLUGIN") != std::string_view::npos;
}

}  // namespace

LoadedEngine::LoadedEngine(std::unique_ptr<BackendCalls> calls, int ordinal)
    : backend(std::move(calls)), device(ordinal), cuda_context(cuda::primary_context(device)) {}

void LoadedEngine::load(tensoracle_entry& stored, const char* io) {
  entry = &stored;
  const std::string what = "the engine's description";
  description = parse_json(backend->bytes_of(backend->table.load), TENSORACLE_INVALID_ARGUMENT, what);
  read_json(TENSORACLE_INVALID_ARGUMENT, what, [&] {
    activation_bytes = description.at("activation_bytes");
    add_value_ranges(description, stored.identity());
    add_shown_names(description);
    add_buckets(description);
    has_plugins = holds_plugins(stored);
    has_idle_edges =
        stored.is_rtx() && cuda::device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) == 9;
  });
  if (has_live_weights(stored) && !description.value("live_weights_bound", false)) {
    throw Error(TENSORACLE_INCOMPATIBLE_ENGINE,
                text("engine ", quote(stored.name()),
                     " was built with live_weights, so it reads them from its PyTorch module and "
                     "cannot run without it. Open it with compile_module, or build it without live_weights."),
                "live_weights");
  }
  stored.note_loaded(description, io);
  tensoracle_source samples_alone{};
  samples_alone.entry = &stored;
  shape_checks.set_source(samples_alone, device);
  if (backend->compiles_kernels())
    kernels.emplace(*backend, stored, device, description.value("profiles", Json::array()).size());
}

std::shared_ptr<tensoracle_signature> LoadedEngine::make_signature() const {
  return read_json(TENSORACLE_INVALID_ARGUMENT, "the engine's description", [&] {
    // The network's record knows of shape tensors that TensorRT-RTX's engine does not report and then crashes
    // on.
    check_runnable({{"tensors", entry->file.header().at("io")}});
    return std::make_shared<tensoracle_signature>(description);
  });
}

}  // namespace tensoracle::core
