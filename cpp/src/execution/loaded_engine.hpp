// A plan that a backend has loaded onto a GPU: what its executions share.
#pragma once

#include <memory>

#include "cuda/driver.hpp"
#include "execution/kernel_store.hpp"
#include "execution/pause.hpp"
#include "execution/shape_checks.hpp"
#include "signature/signature.hpp"

namespace tensoracle::core {

// Create and destroy it with its device current.
struct LoadedEngine {
  LoadedEngine(std::unique_ptr<BackendCalls> calls, int ordinal);

  // Has the backend load the entry's plan, checks it against `io`, and imports its kernels.
  void load(tensoracle_entry& stored, const char* io);

  // Throws, naming the tensor, for an engine that cannot be run.
  std::shared_ptr<tensoracle_signature> make_signature() const;

  const std::unique_ptr<BackendCalls> backend;
  const int device;
  const CUcontext cuda_context;
  const tensoracle_entry* entry = nullptr;
  Json description;
  uint64_t activation_bytes = 0;
  bool has_plugins = false;
  bool has_idle_edges = false;  // as far as has been measured; see dependent_launches.hpp
  std::optional<KernelStore> kernels;
  ShapeChecks shape_checks;
  // As in Verdicts, for an entry beside which nothing can be stored too.
  std::mutex proofs_mutex;
  std::map<std::string, std::string> proofs;
  Callers callers;
  std::atomic<bool> spoiled{false};  // a refit failed halfway
};

}  // namespace tensoracle::core
