// Loading an engine file. This header needs no builder: see builder.hpp for open_engine.
#pragma once

#include <future>

#include "tensoracle/execution.hpp"

namespace tensoracle {

// An engine on one GPU. Threads may share it. Its memory is freed with its last copy and execution.
class engine {
 public:
  // Use open_engine or load_engine. This adopts an entry from the C API, and runs its samples if they are
  // due.
  engine(detail::entry_handle stored, int ordinal, const std::map<std::string, tensor_spec>& io)
      : loaded_(std::make_shared<loaded>(stored.get(), ordinal)) {
    const tensoracle::entry& found = loaded_->facts;
    try {
      detail::call(tensoracle_entry_check_compatible, stored.get(), detail::describe_backend().c_str(),
                   ordinal);
    } catch (const error& failure) {
      if (failure.status() != TENSORACLE_NO_GPU) throw;
      throw error(TENSORACLE_NO_GPU,
                  "loading an engine needs a GPU, but " + std::string(failure.what()) + '.' +
                      (found.path.empty() ? "" : " The engine is at " + found.path.string() + '.'));
    }
    std::vector<std::string> libraries;
    for (size_t index = 0; index < found.facts.size("/plugins"); ++index)
      libraries.push_back(found.facts.string("/plugins/" + std::to_string(index)));
    if (!libraries.empty()) register_plugins(libraries);
    const detail::json declared = detail::encode_io(io);
    tensoracle_entry* const source = stored.get();
    const tensoracle_backend backend = detail::loaded_engine::lend(std::move(stored));
    detail::thread_barrier::around([&] {
      loaded_->handle.reset(detail::result_of<tensoracle_engine*>(tensoracle_engine_create, source, ordinal,
                                                                  declared.c_str(), &backend));
      detail::call(tensoracle_engine_check_samples, loaded_->handle.get());
    });
    loaded_->read(document::from(tensoracle_engine_describe, loaded_->handle.get()));
  }
  // Moving copies, so that no engine is ever empty.
  engine(const engine&) = default;
  engine& operator=(const engine&) = default;

  const tensoracle::entry& entry() const { return loaded_->facts; }
  int device() const { return loaded_->device; }
  const std::map<std::string, tensor_spec>& inputs() const { return loaded_->inputs; }
  const std::map<std::string, tensor_spec>& outputs() const { return loaded_->outputs; }
  // For each optimisation profile, the range of each ranged input; for a shape tensor, that of its values.
  const std::vector<profile>& profiles() const { return loaded_->profiles; }
  // For each output that the engine writes over one of its inputs, that input.
  const std::map<std::string, std::string>& aliases() const { return loaded_->aliases; }
  // The GPU memory that each execution takes for the engine's intermediate values.
  uint64_t activation_bytes() const { return loaded_->activation_bytes; }

  // An independent context. Throws TENSORACLE_SIGNATURE_MISMATCH, naming the tensor, for an engine that
  // cannot be run.
  execution create_execution(const execution_options& options = {}) const {
    return {loaded_->handle.get(), options};
  }

  // Saves the kernels that TensorRT-RTX has compiled for particular shapes. Destroying an execution does so
  // too; a server that never gets that far calls this after warming up.
  void save_kernels() const {
    detail::thread_barrier::around(
        [&] { detail::call(tensoracle_engine_save_kernels, loaded_->handle.get()); });
  }

 private:
  struct loaded {
    loaded(const tensoracle_entry* stored, int ordinal) : facts(stored), device(ordinal) {}

    void read(const document& description) {
      const auto list = [&](const std::string& place) {
        dims values(description.size(place));
        for (size_t index = 0; index < values.size(); ++index)
          values[index] = description.integer(place + '/' + std::to_string(index));
        return values;
      };
      activation_bytes = static_cast<uint64_t>(description.integer("/activation_bytes"));
      profiles.resize(description.size("/profiles"));
      for (size_t index = 0; index < description.size("/tensors"); ++index) {
        const std::string at = "/tensors/" + std::to_string(index),
                          name = description.string(at + "/shown_as");
        (description.integer(at + "/input") ? inputs : outputs)[name] = {
            tensoracle_dtype_from_name(description.string(at + "/dtype").c_str()), list(at + "/shape")};
        if (const std::string input = description.string(at + "/aliases"); !input.empty())
          aliases[name] = input;
        for (size_t number = 0; number < profiles.size(); ++number) {
          const std::string bounds =
              "/profiles/" + std::to_string(number) + detail::pointer_to(description.string(at + "/name"));
          if (description.size(bounds))
            profiles[number][name] = {list(bounds + "/min"), list(bounds + "/opt"), list(bounds + "/max")};
        }
      }
    }

    tensoracle::entry facts;
    int device;
    detail::owned<tensoracle_engine, tensoracle_engine_destroy> handle;
    std::map<std::string, tensor_spec> inputs, outputs;
    std::map<std::string, std::string> aliases;
    std::vector<profile> profiles;
    uint64_t activation_bytes = 0;
  };

  std::shared_ptr<loaded> loaded_;
};

namespace detail {

// Initialises CUDA on another thread, while this one verifies the file. A failure shows again when the device
// is needed.
struct starting_device {
  explicit starting_device(int wanted)
      : ordinal(wanted == -1 ? tensoracle_gpu_current() : wanted),
        started(std::async(std::launch::async | std::launch::deferred, [chosen = ordinal] {
          if (tensoracle_gpu_push(chosen, nullptr) == TENSORACLE_OK) tensoracle_gpu_pop();
        })) {}

  int ordinal;
  std::future<void> started;
};

inline void register_declared_plugins(const engine_options& options) {
  if (!options.plugins.empty())
    register_plugins(std::vector<std::string>(options.plugins.begin(), options.plugins.end()));
}

}  // namespace detail

// Loads one engine file, with no graph, weights or builder. `options.plugins` are registered first, for
// libraries that are neither in the cache nor where they were at build time.
inline engine load_engine(const std::filesystem::path& path, const load_options& options = {}) {
  if (path.empty() == (options.name.empty() && options.key.empty()))
    throw error(TENSORACLE_INVALID_ARGUMENT, "give either a path, or a name or key");
  const detail::starting_device device(options.device);
  detail::json::object query = detail::encode_shared(options, detail::describe_backend(), device.ordinal);
  query["path"] = detail::unless_empty(path);
  query["key"] = detail::unless_empty(options.key);
  query["latest"] = options.latest;
  detail::entry_handle stored(
      detail::result_of<tensoracle_entry*>(tensoracle_entry_open, detail::json(query).c_str()));
  detail::register_declared_plugins(options);
  return {std::move(stored), device.ordinal, options.io};
}

// Loads the one entry of the cache with `options.name` or `options.key` that this GPU and backend can run.
inline engine load_engine(const load_options& options) { return load_engine({}, options); }

// Loads a bare TensorRT plan, such as trtexec saves. It has no checksums, so damage can go unnoticed.
inline engine load_plan(const std::filesystem::path& path, const plan_options& options = {}) {
  const detail::starting_device device(options.device);
  std::vector<detail::json> ranges;
  for (const profile& each : options.value_ranges) ranges.push_back(detail::encode_profile(each));
  detail::json::object query = detail::encode_shared(options, detail::describe_backend(), device.ordinal);
  query["plan"] = path;
  query["value_ranges"] = ranges;
  query["allow_host_code"] = options.allow_host_code;
  detail::entry_handle stored(
      detail::result_of<tensoracle_entry*>(tensoracle_entry_open, detail::json(query).c_str()));
  detail::register_declared_plugins(options);
  return {std::move(stored), device.ordinal, options.io};
}

}  // namespace tensoracle
