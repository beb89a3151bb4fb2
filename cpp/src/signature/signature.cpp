#include "signature/signature.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "signature/true_lengths.hpp"

namespace tensoracle::core {
namespace {

// Whether these are sizes or values is known only once the network is: see check_declared_inputs.
Shape parse_dimensions(const Json& dimensions, const std::string& input) {
  const auto valid = [](const Json& size) { return size.is_number_integer(); };
  if (!dimensions.is_array() || !std::all_of(dimensions.begin(), dimensions.end(), valid)) {
    fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(input), " is declared with the shape ",
         dump_json(dimensions), "; a shape is a list of integers");
  }
  return dimensions;
}

// How far a size or a value is from the optimum, as a ratio.
double distance_between(int64_t one, int64_t other) {
  const auto scale = [](int64_t number) {
    return std::copysign(std::log1p(std::abs(static_cast<double>(number))), static_cast<double>(number));
  };
  return std::abs(scale(one) - scale(other));
}

std::string format_range(const ShapeRange& range) {
  return range.min == range.max ? "only " + format_shape(range.min)
                                : format_shape(range.min) + " to " + format_shape(range.max);
}

}  // namespace

bool ShapeRange::holds(const Shape& shape) const {
  if (shape.size() != min.size() || shape.size() != max.size()) return false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < min[axis] || shape[axis] > max[axis]) return false;
  }
  return true;
}

std::vector<Profile> parse_profiles(const Json& profiles) {
  std::vector<Profile> result;
  for (const Json& inputs : profiles.get_ref<const Json::array_t&>()) {
    Profile& profile = result.emplace_back();
    for (const auto& [name, bounds] : inputs.get_ref<const Json::object_t&>()) {
      const ShapeRange range{parse_dimensions(bounds.at("min"), name),
                             parse_dimensions(bounds.at("opt"), name),
                             parse_dimensions(bounds.at("max"), name)};
      if (!range.holds(range.opt)) {
        fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(name), " has the range ", format_shape(range.min),
             ", ", format_shape(range.opt), ", ", format_shape(range.max),
             "; it needs one rank, and min <= opt <= max on every axis");
      }
      profile[name] = range;
    }
    const auto same_name = [](const auto& a, const auto& b) { return a.first == b.first; };
    if (!std::equal(profile.begin(), profile.end(), result.front().begin(), result.front().end(),
                    same_name)) {
      fail(TENSORACLE_INVALID_ARGUMENT, "profile ", result.size() - 1,
           " does not name the same inputs as profile 0");
    }
  }
  if (result.empty()) result.emplace_back();
  return result;
}

bool TensorSpec::ranged() const {
  return std::any_of(shape.begin(), shape.end(), [](int64_t size) { return size < 0; });
}

std::vector<TensorSpec> parse_tensors(const Json& description) {
  std::vector<TensorSpec> tensors;
  for (const Json& tensor : description.at("tensors")) {
    const std::string dtype = tensor.at("dtype");
    TensorSpec& added = tensors.emplace_back(
        TensorSpec{tensor.at("name"), tensor.at("input"), tensoracle_dtype_from_name(dtype.c_str()),
                   tensor.at("shape"), tensor.value("shape_tensor", false), tensor.value("aliases", "")});
    if (!added.dtype || added.shape.size() > TENSORACLE_MAX_RANK) {
      fail(TENSORACLE_SIGNATURE_MISMATCH, "tensor ", quote(added.name), " is ", dtype, " ",
           format_shape(added.shape), ", which tensoracle does not know");
    }
    if (tensor.contains("lengths")) tensor.at("lengths").get_to(added.lengths);
  }
  std::stable_partition(tensors.begin(), tensors.end(),
                        [](const TensorSpec& tensor) { return tensor.input; });
  return tensors;
}

void check_runnable(const Json& description) {
  for (const Json& tensor : description.at("tensors")) {
    const auto refuse_if = [&](bool present, const char* kind, const char* why) {
      if (!present) return;
      throw Error(TENSORACLE_SIGNATURE_MISMATCH,
                  text("this engine cannot be run: ", tensor.at("input") ? "input " : "output ",
                       quote(tensor.at("name").get<std::string>()), " ", why),
                  kind);
    };
    const bool shape_tensor = tensor.value("shape_tensor", false);
    refuse_if(shape_tensor && !tensor.at("input"), "shape_tensor",
              "is a shape tensor. Mark it as an ordinary output instead.");
    refuse_if(!shape_tensor && tensor.value("host", false), "host_tensor",
              "is located on the host. Keep all inputs and outputs on the GPU.");
    refuse_if(tensor.value("data_dependent", false), "data_dependent",
              "has a shape that depends on the data, from one of TensorRT's own layers. Build the model with "
              "from_onnx or from_torch, whose outputs may have such shapes, or pad it to a size that follows "
              "from the inputs' shapes.");
    refuse_if(!tensor.value("linear", true), "format",
              "has a vectorised format. Use the linear format for inputs and outputs.");
  }
}

std::vector<std::string> names_of(const std::vector<TensorSpec>& tensors, bool inputs_only) {
  std::vector<std::string> names;
  for (const TensorSpec& tensor : tensors) {
    if (tensor.input || !inputs_only) names.push_back(tensor.name);
  }
  return names;
}

const TensorSpec* find_tensor(const std::vector<TensorSpec>& tensors, std::string_view name) {
  const auto found = std::find_if(tensors.begin(), tensors.end(),
                                  [&](const TensorSpec& tensor) { return tensor.name == name; });
  return found == tensors.end() ? nullptr : &*found;
}

std::string shown_name(const std::vector<TensorSpec>& tensors, const TensorSpec& input) {
  const bool renamed = input.input && input.name.rfind(kRenamedPrefix, 0) == 0;
  const TensorSpec* output =
      renamed ? find_tensor(tensors, input.name.substr(sizeof kRenamedPrefix - 1)) : nullptr;
  return output && !output->input ? output->name : input.name;
}

Shape values_of(const tensoracle_binding& binding, const TensorSpec& tensor) {
  const auto count = [](const Shape& shape) { return bit_count(shape, TENSORACLE_UINT8).value_or(1) / 8; };
  Shape values(count(tensor.shape));
  const bool wide = binding.dtype == TENSORACLE_INT64;
  if (count(shape_of(binding)) != values.size() || (!wide && binding.dtype != TENSORACLE_INT32) ||
      (!binding.data && !values.empty())) {
    fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(tensor.name), " is a shape tensor; give its ",
         values.size(), values.size() == 1 ? " value" : " values", " as integers");
  }
  const char* const data = static_cast<const char*>(binding.data);
  for (size_t index = 0; index < values.size(); ++index) {
    int32_t narrow = 0;
    if (wide) {
      std::memcpy(&values[index], data + index * sizeof(int64_t), sizeof(int64_t));
    } else {
      std::memcpy(&narrow, data + index * sizeof narrow, sizeof narrow);
      values[index] = narrow;
    }
  }
  return values;
}

void check_rank(const tensoracle_binding& binding) {
  if (binding.rank < 0 || binding.rank > TENSORACLE_MAX_RANK) {
    fail(TENSORACLE_INVALID_ARGUMENT, "tensor ", quote(binding.name ? binding.name : ""), " has ",
         binding.rank, " dimensions; TensorRT allows ", TENSORACLE_MAX_RANK);
  }
}

Shape shape_of(const tensoracle_binding& binding) {
  check_rank(binding);
  return {binding.shape, binding.shape + binding.rank};
}

void describe_binding(tensoracle_binding& binding, const TensorSpec& tensor, const Shape& shape) {
  binding.struct_size = sizeof binding;
  binding.name = tensor.name.c_str();
  binding.dtype = tensor.dtype;
  binding.rank = static_cast<int32_t>(shape.size());
  std::copy(shape.begin(), shape.end(), binding.shape);
}

}  // namespace tensoracle::core

using namespace tensoracle::core;

tensoracle_signature::tensoracle_signature(const Json& description)
    : tensors(parse_tensors(description)),
      input_count(names_of(tensors, true).size()),
      profiles(parse_profiles(description.value("profiles", Json::array()))) {
  check_runnable(description);
  mark_lengths(tensors);
  for (Profile& profile : profiles) {
    for (size_t index = 0; index < input_count; ++index) {
      const TensorSpec& input = tensors[index];
      if (!input.has_range()) profile[input.name] = {input.shape, input.shape, input.shape};
      if (profile.count(input.name)) continue;
      if (!input.shape_tensor)
        fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(input.name), " has no range");
      throw Error(TENSORACLE_SIGNATURE_MISMATCH,
                  text("this engine cannot be run: input ", quote(input.name),
                       " is a shape tensor, and the range of its values is not known. For a bare plan, give "
                       "it to load_plan as value_ranges."),
                  "shape_tensor");
    }
  }
  for (size_t index = 0; index < tensors.size(); ++index) homes.push_back(index);
  for (size_t index = input_count; index < tensors.size(); ++index) {
    if (tensors[index].aliases.empty()) continue;
    const size_t input = index_of(tensors[index].aliases);
    if (input >= input_count || homes[input] != input) {
      fail(TENSORACLE_SIGNATURE_MISMATCH, "this engine cannot be run: output ", quote(tensors[index].name),
           " shares the memory of ", quote(tensors[input].name), " with another output");
    }
    homes[input] = index;
  }
}

bool tensoracle_signature::ranged() const {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const TensorSpec& tensor) { return tensor.has_range(); });
}

size_t tensoracle_signature::index_of(std::string_view name) const {
  if (const TensorSpec* tensor = find_tensor(tensors, name))
    return static_cast<size_t>(tensor - tensors.data());
  fail(TENSORACLE_INVALID_ARGUMENT, "this engine has no tensor ", quote(name), "; it has ",
       format_names(names_of(tensors, false)));
}

size_t tensoracle_signature::input_index_of(std::string_view name) const {
  const size_t found = index_of(name);
  for (size_t index = 0; found >= input_count && index < input_count; ++index) {
    if (shown_name(tensors, tensors[index]) == name) return index;
  }
  return found;
}

std::vector<Shape> tensoracle_signature::extents_of(const std::vector<tensoracle_binding>& inputs) const {
  std::vector<Shape> extents(input_count);
  std::vector<bool> given(input_count);
  for (const tensoracle_binding& binding : inputs) {
    const char* name = required(binding.name, "a name");
    const size_t index = input_index_of(name);
    if (index >= input_count)
      fail(TENSORACLE_INVALID_ARGUMENT, quote(name), " is an output; its shape follows from the inputs");
    if (given[index]) fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(name), " is given twice");
    extents[index] = tensors[index].shape_tensor ? values_of(binding, tensors[index]) : shape_of(binding);
    given[index] = true;
  }
  for (size_t index = 0; index < input_count; ++index) {
    const TensorSpec& input = tensors[index];
    if (given[index]) continue;
    if (input.has_range()) {
      fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(shown_name(tensors, input)),
           input.shape_tensor ? " has no values" : " has no shape",
           "; give the shapes of all ranged inputs together");
    }
    extents[index] = input.shape;
  }
  return extents;
}

bool tensoracle_signature::holds(int profile, const std::vector<Shape>& extents) const {
  for (size_t index = 0; index < input_count; ++index) {
    if (!profiles[profile].at(tensors[index].name).holds(extents[index])) return false;
  }
  return true;
}

int tensoracle_signature::select_profile(const std::vector<Shape>& extents) const {
  int best = -1;
  std::pair<size_t, double> best_cost;
  for (int number = 0; number < static_cast<int>(profiles.size()); ++number) {
    if (!holds(number, extents)) continue;
    // An axis that is fixed runs faster than any range, so those that are not count first.
    std::pair<size_t, double> cost;
    for (size_t index = 0; index < input_count; ++index) {
      const ShapeRange& range = profiles[number].at(tensors[index].name);
      for (size_t axis = 0; axis < range.opt.size(); ++axis) {
        cost.first += range.min[axis] != range.max[axis];
        cost.second += distance_between(extents[index][axis], range.opt[axis]);
      }
    }
    if (best < 0 || cost < best_cost) {
      best = number;
      best_cost = cost;
    }
  }
  if (best >= 0) return best;

  std::string all;
  for (size_t index = 0; index < input_count; ++index) {
    const TensorSpec& input = tensors[index];
    std::string accepted;
    bool fits = false;
    for (const Profile& profile : profiles) {
      const ShapeRange& range = profile.at(input.name);
      fits = fits || range.holds(extents[index]);
      const auto covers = [&](const Profile& earlier) {
        return earlier.at(input.name).holds(range.min) && earlier.at(input.name).holds(range.max);
      };
      if (std::none_of(profiles.data(), &profile, covers))
        accepted += text(accepted.empty() ? "" : ", or ", format_range(range));
    }
    const std::string found =
        text("input ", quote(shown_name(tensors, input)), input.shape_tensor ? " holds " : " has shape ",
             format_shape(extents[index]));
    if (!fits) {
      const bool widen = input.shape_tensor || extents[index].size() == input.shape.size();
      fail(TENSORACLE_INVALID_ARGUMENT, found, "; this engine accepts ", accepted, ".",
           widen ? " Widen its Range and rebuild." : "");
    }
    all += text(index ? ", " : "", found);
  }
  fail(TENSORACLE_INVALID_ARGUMENT, all,
       "; no one profile of this engine accepts them together. Add one and rebuild.");
}

std::vector<void*> tensoracle_signature::addresses_of(const std::vector<tensoracle_binding>& bindings) const {
  std::vector<void*> addresses(tensors.size());
  for (const tensoracle_binding& binding : bindings) {
    void*& address = addresses[index_of(required(binding.name, "a name"))];
    if (address && binding.data)
      fail(TENSORACLE_INVALID_ARGUMENT, "tensor ", quote(binding.name), " is given twice");
    if (binding.data) address = binding.data;
  }
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (addresses[index] || tensors[index].shape_tensor) continue;
    fail(TENSORACLE_INVALID_ARGUMENT, "tensor ", quote(tensors[index].name),
         " has no address; every input and output needs one, even if it is empty");
  }
  for (size_t index = 0; index < input_count; ++index) {
    if (addresses[index] == addresses[homes[index]]) continue;
    fail(TENSORACLE_INVALID_ARGUMENT, "output ", quote(tensors[homes[index]].name), " updates input ",
         quote(tensors[index].name), " in place; give both one address");
  }
  return addresses;
}
