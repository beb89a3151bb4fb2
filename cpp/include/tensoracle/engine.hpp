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
  engine(detail::entry_handle stored, int ordinal, const std::map<std::string, tensor_spec>& io) {
    const tensoracle::entry found(stored.get());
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
    const device_scope scope(ordinal);
    loaded_.reset(new detail::loaded_engine(std::move(stored), ordinal, detail::encode_io(io)),
                  detail::destroy_on_device());
    if (detail::result_of<int32_t>(tensoracle_entry_needs_check, loaded_->stored.get(), ordinal)) {
      const execution checker = create_execution({specialization::eager, false});
      checker.source().barrier.call(tensoracle_entry_check_samples, loaded_->stored.get(),
                                    checker.source().runner.get());
    }
  }
  // Moving copies, so that no engine is ever empty.
  engine(const engine&) = default;
  engine& operator=(const engine&) = default;

  const tensoracle::entry& entry() const { return loaded_->facts; }
  int device() const { return loaded_->device; }
  const std::map<std::string, tensor_spec>& inputs() const { return loaded_->inputs; }
  const std::map<std::string, tensor_spec>& outputs() const { return loaded_->outputs; }
  // For each optimisation profile, the range of each ranged input.
  const std::vector<profile>& profiles() const { return loaded_->profiles; }

  // An independent context with its own activation memory. Throws TENSORACLE_SIGNATURE_MISMATCH, naming the
  // tensor, for an engine that cannot be run.
  execution create_execution(const execution_options& options = {}) const { return {loaded_, options}; }

  // Saves the kernels that TensorRT-RTX has compiled for particular shapes. Destroying an execution does so
  // too; a server that never gets that far calls this after warming up.
  void save_kernels() const {
    const device_scope scope(device());
    loaded_->kernels->save();
  }

 private:
  std::shared_ptr<detail::loaded_engine> loaded_;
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
  detail::entry_handle stored(
      detail::result_of<tensoracle_entry*>(tensoracle_entry_open, detail::json(query).c_str()));
  detail::register_declared_plugins(options);
  return {std::move(stored), device.ordinal, options.io};
}

// Loads the one entry of the cache with `options.name` or `options.key` that this GPU and backend can run.
inline engine load_engine(const load_options& options) { return load_engine({}, options); }

}  // namespace tensoracle
