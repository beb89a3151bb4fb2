#include "signature/signature.hpp"

#include <algorithm>
#include <cmath>

namespace tensoracle::core {
namespace {

Shape parse_dimensions(const Json& dimensions, const std::string& input) {
  const auto valid = [](const Json& size) { return size.is_number_integer() && size.get<int64_t>() >= 0; };
  if (!dimensions.is_array() || dimensions.size() > TENSORACLE_MAX_RANK ||
      !std::all_of(dimensions.begin(), dimensions.end(), valid)) {
    fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(input), " is declared with the shape ",
         dump_json(dimensions), "; a shape is up to ", TENSORACLE_MAX_RANK,
         " sizes of 0 or more. For a size that varies, give a Range.");
  }
  return dimensions;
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
    const TensorSpec& added =
        tensors.emplace_back(TensorSpec{tensor.at("name"), tensor.at("input"),
                                        tensoracle_dtype_from_name(dtype.c_str()), tensor.at("shape")});
    if (!added.dtype || added.shape.size() > TENSORACLE_MAX_RANK) {
      fail(TENSORACLE_SIGNATURE_MISMATCH, "tensor ", quote(added.name), " is ", dtype, " ",
           format_shape(added.shape), ", which tensoracle does not know");
    }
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
    refuse_if(tensor.value("shape_tensor", false), "shape_tensor",
              "is a shape tensor. Derive shapes from the dimensions of ordinary inputs instead.");
    refuse_if(tensor.value("host", false), "host_tensor",
              "is located on the host. Keep all inputs and outputs on the GPU.");
    refuse_if(tensor.value("data_dependent", false), "data_dependent",
              "has a shape that depends on the data. Pad it to a size that follows from the inputs' shapes.");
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

Shape shape_of(const tensoracle_binding& binding) {
  if (sized(&binding, "binding").rank < 0 || binding.rank > TENSORACLE_MAX_RANK) {
    fail(TENSORACLE_INVALID_ARGUMENT, "tensor ", quote(binding.name ? binding.name : ""), " has ",
         binding.rank, " dimensions; TensorRT allows ", TENSORACLE_MAX_RANK);
  }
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
  for (Profile& profile : profiles) {
    for (size_t index = 0; index < input_count; ++index) {
      const TensorSpec& input = tensors[index];
      if (!input.ranged()) profile[input.name] = {input.shape, input.shape, input.shape};
      if (!profile.count(input.name))
        fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(input.name), " has no range");
    }
  }
}

size_t tensoracle_signature::index_of(std::string_view name) const {
  if (const TensorSpec* tensor = find_tensor(tensors, name))
    return static_cast<size_t>(tensor - tensors.data());
  fail(TENSORACLE_INVALID_ARGUMENT, "this engine has no tensor ", quote(name), "; it has ",
       format_names(names_of(tensors, false)));
}

int tensoracle_signature::select_profile(const std::vector<Shape>& shapes) const {
  int best = -1;
  double best_distance = 0;
  for (size_t number = 0; number < profiles.size(); ++number) {
    double distance = 0;
    size_t index = 0;
    for (; index < input_count; ++index) {
      const ShapeRange& range = profiles[number].at(tensors[index].name);
      if (!range.holds(shapes[index])) break;
      for (size_t axis = 0; axis < range.opt.size(); ++axis) {
        distance += std::abs(std::log((1.0 + static_cast<double>(shapes[index][axis])) /
                                      (1.0 + static_cast<double>(range.opt[axis]))));
      }
    }
    if (index == input_count && (best < 0 || distance < best_distance)) {
      best = static_cast<int>(number);
      best_distance = distance;
    }
  }
  if (best >= 0) return best;

  std::string all;
  for (size_t index = 0; index < input_count; ++index) {
    const TensorSpec& input = tensors[index];
    std::string accepted;
    bool fits = false;
    for (const Profile& profile : profiles) {
      fits = fits || profile.at(input.name).holds(shapes[index]);
      accepted += text(accepted.empty() ? "" : ", or ", format_range(profile.at(input.name)));
    }
    const std::string found = text("input ", quote(input.name), " has shape ", format_shape(shapes[index]));
    if (!fits) {
      fail(TENSORACLE_INVALID_ARGUMENT, found, "; this engine accepts ", accepted, ".",
           shapes[index].size() == input.shape.size() ? " Widen its Range and rebuild." : "");
    }
    all += text(index ? ", " : "", found);
  }
  fail(TENSORACLE_INVALID_ARGUMENT, all,
       "; no one profile of this engine accepts them together. Add one and rebuild.");
}

tensoracle_status tensoracle_signature_create(const char* description, tensoracle_signature** signature,
                                              tensoracle_error** error) {
  return guard(error, [&] {
    required(signature, "signature");
    const std::string what = "the engine's description";
    const Json parsed = parse_json(required(description, "description"), TENSORACLE_INVALID_ARGUMENT, what);
    *signature =
        read_json(TENSORACLE_INVALID_ARGUMENT, what, [&] { return new tensoracle_signature(parsed); });
  });
}

void tensoracle_signature_destroy(tensoracle_signature* signature) { delete signature; }
size_t tensoracle_signature_count(const tensoracle_signature* signature) {
  return signature ? signature->tensors.size() : 0;
}
size_t tensoracle_signature_input_count(const tensoracle_signature* signature) {
  return signature ? signature->input_count : 0;
}

tensoracle_status tensoracle_signature_get(const tensoracle_signature* signature, size_t index,
                                           tensoracle_binding* binding, tensoracle_error** error) {
  return guard(error, [&] {
    if (index >= tensoracle_signature_count(signature))
      fail(TENSORACLE_INVALID_ARGUMENT, "there is no tensor ", index);
    describe_binding(sized(binding, "binding"), signature->tensors[index], signature->tensors[index].shape);
  });
}

tensoracle_status tensoracle_signature_find(const tensoracle_signature* signature, const char* name,
                                            size_t* index, tensoracle_error** error) {
  return guard(error, [&] {
    *required(index, "index") = required(signature, "signature")->index_of(required(name, "name"));
  });
}

tensoracle_status tensoracle_signature_select(const tensoracle_signature* signature,
                                              const tensoracle_binding* inputs, size_t count,
                                              int32_t* profile, tensoracle_error** error) {
  return guard(error, [&] {
    std::vector<Shape> shapes(required(signature, "signature")->input_count);
    std::vector<bool> given(shapes.size());
    for (size_t position = 0; position < count; ++position) {
      const char* name = required(sized(required(inputs, "inputs") + position, "binding").name, "a name");
      const size_t index = signature->index_of(name);
      if (index >= shapes.size())
        fail(TENSORACLE_INVALID_ARGUMENT, quote(name), " is an output; its shape follows from the inputs");
      if (given[index]) fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(name), " is given twice");
      shapes[index] = shape_of(inputs[position]);
      given[index] = true;
    }
    for (size_t index = 0; index < shapes.size(); ++index) {
      const TensorSpec& input = signature->tensors[index];
      if (given[index]) continue;
      if (input.ranged()) {
        fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(input.name),
             " has no shape; give the shapes of all ranged inputs together");
      }
      shapes[index] = input.shape;
    }
    *required(profile, "profile") = signature->select_profile(shapes);
  });
}

tensoracle_status tensoracle_signature_check_addresses(const tensoracle_signature* signature,
                                                       const tensoracle_binding* bindings, size_t count,
                                                       tensoracle_error** error) {
  return guard(error, [&] {
    std::vector<int> given(required(signature, "signature")->tensors.size());
    for (size_t position = 0; position < count; ++position) {
      const tensoracle_binding& binding = sized(required(bindings, "bindings") + position, "binding");
      given[signature->index_of(required(binding.name, "a name"))] += binding.data != nullptr;
    }
    for (size_t index = 0; index < given.size(); ++index) {
      if (given[index] == 1) continue;
      fail(TENSORACLE_INVALID_ARGUMENT, "tensor ", quote(signature->tensors[index].name),
           given[index] ? " is given twice"
                        : " has no address; every input and output needs one, even if it is empty");
    }
  });
}
