#include "signature/declared_io.hpp"

#include <algorithm>

namespace tensoracle::core {
namespace {

template <class... Parts>
[[noreturn]] void mismatch(const Parts&... parts) {
  fail(TENSORACLE_SIGNATURE_MISMATCH, parts...);
}

tensoracle_dtype declared_dtype(const Json& declared) {
  return tensoracle_dtype_from_name(declared.at("dtype").get<std::string>().c_str());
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
  for (const TensorSpec& tensor : tensors) {
    if (!tensor.input && !io.contains(tensor.name))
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
      for (const Shape* shape : {&range.min, &range.max}) {
        if (fits(*shape, tensor->shape)) continue;
        mismatch("inputs gives ", quote(name), " the shape ", format_shape(*shape),
                 ", but the network defines it as ", format_shape(tensor->shape),
                 "; only an axis of -1 can vary");
      }
    }
    for (const TensorSpec& tensor : tensors) {
      if (!tensor.input || !tensor.ranged() || profile.count(tensor.name)) continue;
      mismatch("the network's input ", quote(tensor.name), " has the shape ", format_shape(tensor.shape),
               "; give its Range in inputs");
    }
  }
}

}  // namespace tensoracle::core
