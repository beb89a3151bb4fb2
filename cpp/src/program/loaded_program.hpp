// A program on a GPU: its plans, kernels and constants. Create and destroy it with its device current.
#pragma once

#include "cuda/resources.hpp"
#include "kernel/kernel.hpp"
#include "program/program.hpp"
#include "tensoracle/c/backend.h"

namespace tensoracle::core {

// A plan's tensors that no step lists, such as an input that only another plan needs, share this much memory.
inline constexpr uint64_t kSpareBytes = 4096;

struct LoadedPlan {
  void* user = nullptr;                       // for the backend's callbacks
  std::vector<TensorSpec> tensors;            // in the order that the backend takes them
  std::vector<std::optional<size_t>> values;  // of each
  int32_t profiles = 1;
};

struct LoadedProgram {
  // Has `given` load each plan. Throws TENSORACLE_CORRUPT_ENGINE for one that is not as its step says.
  LoadedProgram(const Program& read, const tensoracle_backend& given, int ordinal);

  // The activation memory holds the program's values, then the spare bytes, then what a plan needs.
  // TensorRT asks for a stricter alignment of that than of a tensor.
  uint64_t spare_offset() const { return (program.activation_bytes / kSpareBytes + 1) * kSpareBytes; }
  uint64_t plans_offset() const { return spare_offset() + kSpareBytes; }
  uint64_t activation_bytes() const { return plans_offset() + plan_bytes; }

  const Program& program;
  const tensoracle_backend backend;
  const int device;
  std::vector<LoadedPlan> plans;                 // one for each step that is a plan
  std::vector<std::shared_ptr<Kernel>> kernels;  // one for each that is a launch
  cuda::Buffer constants{cuda::Buffer::Place::device};
  uint64_t plan_bytes = 0;
  bool live_weights_bound = true;  // as each plan's description says

 private:
  void load_plan(const PlanStep& step);
  void upload_constants();
};

}  // namespace tensoracle::core
