#include "signature/declared_io.hpp"

#include <algorithm>
#include <set>

namespace tensoracle::core {
namespace {

template <class... Parts>
[[noreturn]] void mismatch(const Parts&... parts) {
  fail(TENSORACLE_SIGNATURE_MISMATCH, parts...);
}

tensoracle_dtype declared_dtype(const Json& declared) {
  return tensoracle_dtype_from_name(declared.at("dtype").get<std::string>().c_str());
}

void check_values(const TensorSpec& tensor, const ShapeRange& range) {
  const uint64_t count = bit_count(tensor.shape, TENSORACLE_UINT8).value_or(0) / 8;
  if (range.min.size() != count) {
    mismatch("input ", quote(tensor.name), " is a shape tensor with ", count,
             count == 1 ? " value" : " values", ", but inputs gives it ", format_shape(range.min),
             "; give the Range of its values, not its shape");
  }
}

void check_sizes(const TensorSpec& tensor, const Shape& shape) {
  if (shape.size() > TENSORACLE_MAX_RANK ||
      std::any_of(shape.begin(), shape.end(), [](int64_t size) { return size < 0; })) {
    fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(tensor.name), " is declared with the shape ",
         dump_json(shape), "; a shape is up to ", TENSORACLE_MAX_RANK,
         " sizes of 0 or more. For a size that varies, give a Range.");
  }
  if (fits(shape, tensor.shape)) return;
  mismatch("inputs gives ", quote(tensor.name), " the shape ", format_shape(shape),
           ", but the network defines it as ", format_shape(tensor.shape), "; only an axis of -1 can vary");
}

}  // namespace

bool fits(const Shape& shape, const Shape& pattern) {
  return std::equal(shape.begin(), shape.end(), pattern.begin(), pattern.end(),
                    [](int64_t size, int64_t wanted) { return wanted < 0 || size == wanted; });
}

void validate_declared_io(const Json& io) {
  if (io.is_null()) return;
  for (const auto& [name, declared] : io.get_ref<const Json::object_t&>()) {
    if (declared.contains("dtype") && !declared_dtype(declared)) {
      fail(TENSORACLE_INVALID_ARGUMENT, "io gives ", quote(name), " the unknown type ",
           dump_json(declared.at("dtype")));
    }
    if (declared.contains("shape")) declared.at("shape").get<Shape>();
  }
}

void check_declared_io(const Json& io, const std::vector<TensorSpec>& tensors) {
  if (io.is_null()) return;
  for (const auto& [name, declared] : io.get_ref<const Json::object_t&>()) {
    const TensorSpec* tensor = find_tensor(tensors, name);
    if (!tensor)
      mismatch("io declares ", quote(name), ", but the engine's tensors are ",
               format_names(names_of(tensors, false)));
    if (declared.contains("dtype") && declared_dtype(declared) != tensor->dtype) {
      mismatch("io declares ", quote(name), " as ", tensoracle_dtype_name(declared_dtype(declared)),
               ", but in the engine it is ", tensoracle_dtype_name(tensor->dtype));
    }
    if (declared.contains("shape") && !fits(tensor->shape, declared.at("shape"))) {
      mismatch("io declares ", quote(name), " with shape ", format_shape(declared.at("shape")),
               ", but in the engine it has ", format_shape(tensor->shape));
    }
  }
  std::set<std::string> lengths;
  for (const TensorSpec& tensor : tensors) {
    for (const auto& length : tensor.lengths) lengths.insert(length.second);
  }
  for (const TensorSpec& tensor : tensors) {
    if (!tensor.input && !io.contains(tensor.name) && !lengths.count(tensor.name))
      mismatch("the engine has the output ", quote(tensor.name), ", which io does not declare");
  }
}

void check_declared_inputs(const std::vector<Profile>& profiles, const std::vector<TensorSpec>& tensors) {
  for (const Profile& profile : profiles) {
    for (const auto& [name, range] : profile) {
      const TensorSpec* tensor = find_tensor(tensors, name);
      if (!tensor || !tensor->input) {
        mismatch("inputs declares ", quote(name), ", but the network's inputs are ",
                 format_names(names_of(tensors, true)));
      }
      if (tensor->shape_tensor) {
        check_values(*tensor, range);
      } else {
        check_sizes(*tensor, range.min);
        check_sizes(*tensor, range.max);
      }
    }
    for (const TensorSpec& tensor : tensors) {
      if (!tensor.has_range() || profile.count(tensor.name)) continue;
      if (tensor.shape_tensor) {
        throw Error(TENSORACLE_SIGNATURE_MISMATCH,
                    text("the network's input ", quote(tensor.name), " is a shape tensor of shape ",
                         format_shape(tensor.shape),
                         ": its values decide other shapes. Give the Range of those "
                         "values in inputs."),
                    "shape_tensor");
      }
      mismatch("the network's input ", quote(tensor.name), " has the shape ", format_shape(tensor.shape),
               "; give its Range in inputs");
    }
  }
}

}  // namespace tensoracle::core
