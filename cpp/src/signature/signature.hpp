// An engine's inputs, outputs and profiles, and the rules that a call must meet.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "abi/json.hpp"
#include "tensor/shape.hpp"
#include "tensoracle/c/execution.h"

namespace tensoracle::core {

// The shapes that an input may take. For a shape tensor, whose values TensorRT reads on the host to work out
// other shapes, they are those values instead. Either is the input's "extent".
struct ShapeRange {
  Shape min, opt, max;

  bool holds(const Shape& shape) const;
};
using Profile = std::map<std::string, ShapeRange>;

// At least one profile, all for the same inputs, with min <= opt <= max.
std::vector<Profile> parse_profiles(const Json& profiles);

struct TensorSpec {
  std::string name;
  bool input;
  tensoracle_dtype dtype;
  Shape shape;  // -1 where it varies
  bool shape_tensor = false;
  std::string aliases = {};  // the input whose memory this output must share, if any
  bool state = false;        // an execution keeps it on the GPU from one call to the next
  std::string feeds = {};    // for such an output, the input that it becomes
  // Each axis whose size depends on the data, and the output that has that size. See true_lengths.hpp.
  std::vector<std::pair<size_t, std::string>> lengths = {};
  bool is_length = false;

  bool ranged() const;
  // Whether profiles hold a range for it.
  bool has_range() const { return input && (shape_tensor || ranged()); }
};

// The "tensors" of a description, inputs first.
std::vector<TensorSpec> parse_tensors(const Json& description);

// Throws unless every tensor of a description is of a kind that can be run.
void check_runnable(const Json& description);

std::vector<std::string> names_of(const std::vector<TensorSpec>& tensors, bool inputs_only);
const TensorSpec* find_tensor(const std::vector<TensorSpec>& tensors, std::string_view name);

// ONNX's parser puts this before the name of an input that is an output too.
inline constexpr char kRenamedPrefix[] = "__";

// The name that users know an input by. ONNX's parser renames one that is also an output from X to __X.
std::string shown_name(const std::vector<TensorSpec>& tensors, const TensorSpec& input);

void check_rank(const tensoracle_binding& binding);
// Checks the rank.
Shape shape_of(const tensoracle_binding& binding);
// The values of a shape tensor that is in host memory.
Shape values_of(const tensoracle_binding& binding, const TensorSpec& tensor);
// Sets all but `data` and `on_host`.
void describe_binding(tensoracle_binding& binding, const TensorSpec& tensor, const Shape& shape);

}  // namespace tensoracle::core

struct tensoracle_signature {
  explicit tensoracle_signature(const tensoracle::core::Json& description);

  // Whether any input has a range.
  bool ranged() const;
  size_t index_of(std::string_view name) const;
  // As index_of, but an input's shown name comes first.
  size_t input_index_of(std::string_view name) const;
  // The extent of each input, from bindings in any order. A fixed input may be left out.
  std::vector<tensoracle::core::Shape> extents_of(const std::vector<tensoracle_binding>& inputs) const;
  // For these two, `extents` holds one for each input, in order.
  bool holds(int profile, const std::vector<tensoracle::core::Shape>& extents) const;
  int select_profile(const std::vector<tensoracle::core::Shape>& extents) const;
  // The address of each tensor, from bindings in any order. Shape tensors need none.
  std::vector<void*> addresses_of(const std::vector<tensoracle_binding>& bindings) const;

  std::vector<tensoracle::core::TensorSpec> tensors;
  size_t input_count;
  // For each tensor, the one whose address it takes: an aliased input's output, and otherwise itself.
  std::vector<size_t> homes;
  // Each has a range for every input.
  std::vector<tensoracle::core::Profile> profiles;
};
