#include "weights.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace tensoracle::python {
namespace {

held_weights open_weights(const std::vector<std::filesystem::path>& paths, const std::string& variant) {
  const auto opened = std::make_shared<const weights>(paths, variant);
  return {*opened, opened};
}

std::tuple<std::string, std::vector<int64_t>, nb::object> get(const held_weights& self,
                                                              const std::string& name) {
  const weight found = self.view.at(name);
  nb::ndarray<nb::numpy, const uint8_t> bytes(found.data, {found.size}, nb::find(self));
  return {tensoracle_dtype_name(found.dtype), found.shape, bytes.cast()};
}

const part weight_files([](nb::module_& m) {
  nb::class_<held_weights>(m, "Weights")
      .def("names", [](const held_weights& self) { return self.view.names(); })
      .def(
          "contains",
          [](const held_weights& self, const std::string& name) { return self.view.contains(name); },
          "name"_a)
      .def("describe", [](const held_weights& self) { return std::string(self.view.describe().json()); })
      .def("get", &get, "name"_a, "The dtype's name, the shape, and the bytes as a read-only NumPy array.");
  m.def("open_weights", &open_weights, "paths"_a, "variant"_a = "", without_gil());
});

}  // namespace
}  // namespace tensoracle::python
