// An engine's inputs, outputs and profiles, and the rules that a call must meet.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "abi/json.hpp"
#include "tensor/shape.hpp"
#include "tensoracle/c/execution.h"

namespace tensoracle::core {

struct ShapeRange {
  Shape min, opt, max;

  bool holds(const Shape& shape) const;
};
using Profile = std::map<std::string, ShapeRange>;

// At least one profile, all for the same inputs, with 0 <= min <= opt <= max.
std::vector<Profile> parse_profiles(const Json& profiles);

struct TensorSpec {
  std::string name;
  bool input;
  tensoracle_dtype dtype;
  Shape shape;  // -1 where it varies

  bool ranged() const;
};

// The "tensors" of a description, inputs first.
std::vector<TensorSpec> parse_tensors(const Json& description);

// Throws unless every tensor of a description is of a kind that can be run.
void check_runnable(const Json& description);

std::vector<std::string> names_of(const std::vector<TensorSpec>& tensors, bool inputs_only);
const TensorSpec* find_tensor(const std::vector<TensorSpec>& tensors, std::string_view name);

// Checks the struct's size and rank.
Shape shape_of(const tensoracle_binding& binding);
// Sets all but `data` and `on_host`.
void describe_binding(tensoracle_binding& binding, const TensorSpec& tensor, const Shape& shape);

}  // namespace tensoracle::core

struct tensoracle_signature {
  explicit tensoracle_signature(const tensoracle::core::Json& description);

  size_t index_of(std::string_view name) const;
  // `shapes` holds one for each input, in order.
  int select_profile(const std::vector<tensoracle::core::Shape>& shapes) const;

  std::vector<tensoracle::core::TensorSpec> tensors;
  size_t input_count;
  // Each has a range for every input.
  std::vector<tensoracle::core::Profile> profiles;
};
