#include "tensoracle/c/dtype.h"

#include <nanobind/stl/optional.h>

#include "binding.hpp"

namespace tensoracle::python {
namespace {

std::optional<std::string> optional_text(const char* text) {
  return text ? std::optional<std::string>(text) : std::nullopt;
}

const part dtypes([](nb::module_& m) {
  m.def("dtype_name", [](int code) { return optional_text(tensoracle_dtype_name(code)); }, "code"_a);
  m.def(
      "dtype_safetensors_name",
      [](int code) { return optional_text(tensoracle_dtype_safetensors_name(code)); }, "code"_a);
  m.def("dtype_from_name", &tensoracle_dtype_from_name, "name"_a);
  m.def("dtype_bits", &tensoracle_dtype_bits, "code"_a);
});

}  // namespace
}  // namespace tensoracle::python
