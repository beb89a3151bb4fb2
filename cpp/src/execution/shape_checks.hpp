// Checks shapes that the entry's samples did not run, before they serve.
//
// TensorRT-RTX compiles kernels for each shape, so an engine can be wrong at one shape alone. So can an
// export that took its example's sizes for constants.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "store/samples.hpp"
#include "store/verdicts.hpp"
#include "tensoracle/c/reference.h"

struct tensoracle_answer {
  std::optional<tensoracle::core::Sample> sample;
};

namespace tensoracle::core {

// Every tensor of one run, in the signature's order and in host memory.
struct HostRun {
  std::vector<tensoracle_binding> tensors;
  std::vector<std::vector<char>> memory;
};

// One for each loaded engine. Threads may share it.
class ShapeChecks {
 public:
  // Runs inputs that are in host memory, with the kernels in question.
  using Run = std::function<HostRun(const std::vector<tensoracle_binding>& inputs)>;
  // A source, its entry, and the verdicts that are known.
  class Basis;

  // `source.entry` must not be null.
  void set_source(const tensoracle_source& source, int device);
  // Without a basis nothing is checked. Gives the earlier one.
  std::shared_ptr<Basis> exchange(std::shared_ptr<Basis> basis);
  bool has_basis() const { return basis() != nullptr; }
  bool has_live_source() const;

  // The source's present answer at the shapes of a stored sample. Throws if it gives none.
  Sample answer_again(const tensoracle_signature& signature, const Sample& stored) const;

  // Returns at once if the shapes have passed before, in any process, or if nothing gives their answer.
  // Throws TENSORACLE_SAMPLE_CHECK_FAILED.
  void require(const tensoracle_signature& signature, const std::vector<Shape>& extents, bool specialized,
               const Run& run) const;

 private:
  std::shared_ptr<Basis> basis() const;

  mutable std::mutex mutex_;
  std::shared_ptr<Basis> basis_;
};

}  // namespace tensoracle::core
