// A program: a straight list of TensorRT plans and kernel launches, in place of an entry's one plan.
//
// The section "program" of its engine file is JSON. Names of other sections are marked with $.
//
//   program  = {"tensors", "profiles", "values": [value...], "bundles": [$folder...], "steps": [step...]}
//   value    = {"dtype", "rank", "bytes": the most that it takes} | {"dtype", "shape", "constant": $data}
//   step     = plan | launch
//   plan     = {"plan": $plan, "inputs": {tensor: v}, "outputs": {tensor: v}}
//   launch   = {"name", "bundle": number, "kernel", "inputs": [v...], "outputs": [output...],
//               "requires": [{"equal": [f, f], "axis": words}...], "arguments": [argument...],
//               "grid": [f, f, f], "block": [f, f, f], "shared_memory": f}
//   output   = {"value": v, "shape": [f...], "initial"?: v | "zeros"}
//   argument = {"value": v} | {"integer": f} | {"real": the bits of a double}
//
// "tensors" and "profiles" are as for tensoracle_signature_create. A v numbers a value: the tensors come
// first, inputs before outputs, and then "values". An f is a Formula. Each value is written by one step,
// before any reads it. A bundle's files are the sections in its folder.
#pragma once

#include <functional>
#include <memory>
#include <variant>

#include "bundle/bundle.hpp"
#include "program/formula.hpp"
#include "signature/signature.hpp"

namespace tensoracle::core {

inline constexpr size_t kMaxProgramText = 16 << 20, kMaxProgramSteps = 4096, kMaxProgramValues = 16384;
inline constexpr size_t kMaxProgramBundles = 64;
inline constexpr uint64_t kMaxValueBytes = uint64_t{1} << 40;

struct ProgramValue {
  enum class Place { caller, constant, activations };

  Place place;
  tensoracle_dtype dtype;
  int rank;
  uint64_t bytes = 0;             // not for the caller's
  uint64_t offset = 0;            // in the constants, or in the activation memory
  Shape shape = {};               // of a constant
  std::string_view content = {};  // likewise
};

struct PlanStep {
  std::string_view plan;
  std::map<std::string, size_t> inputs, outputs;
};

struct LaunchStep {
  struct Output {
    size_t value;
    std::vector<Formula> shape;
    bool zeros = false;
    std::optional<size_t> copy_of = {};
  };
  struct Requirement {
    Formula found, expected;
    std::string axis;
  };
  // A value's address, an integer, or a real number.
  using Argument = std::variant<size_t, Formula, double>;

  std::string name, kernel;
  size_t bundle = 0;
  std::vector<size_t> inputs;
  std::vector<Output> outputs;
  std::vector<Requirement> requirements;
  std::vector<Argument> arguments;
  std::vector<Formula> extents;  // the grid's three, the block's three, and the shared memory
};

struct Program {
  Json description;  // "tensors" and "profiles"
  std::vector<TensorSpec> tensors;
  std::vector<ProgramValue> values;
  std::vector<std::shared_ptr<const Bundle>> bundles;
  std::vector<std::variant<PlanStep, LaunchStep>> steps;
  uint64_t constant_bytes = 0, activation_bytes = 0;  // without the plans' own
};

// A section's bytes, which must outlive the Program, or nothing if there is no such section.
using SectionReader = std::function<std::optional<std::string_view>(const std::string& name)>;

// Validates all that can be known without shapes or a GPU, verifies the cubins, and plans the memory.
// Throws TENSORACLE_CORRUPT_ENGINE.
Program read_program(const SectionReader& section);

// Throws TENSORACLE_INCOMPATIBLE_ENGINE unless each kernel that it launches has code for such a GPU.
void check_program_fits(const Program& program, const std::string& engine_name, int compute_capability);

}  // namespace tensoracle::core
