#include "signature.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include "tensor_shape.hpp"

namespace tensoracle::python {
namespace {

int select_profile(const held_signature& self, const std::map<std::string, std::vector<int64_t>>& shapes) {
  std::vector<tensoracle_binding> inputs;
  for (const auto& [name, shape] : shapes)
    set_shape(inputs.emplace_back(named_binding(name.c_str())), shape.data(), shape.size());
  return detail::result_of<int32_t>(tensoracle_signature_select, self.handle.get(), inputs.data(),
                                    inputs.size());
}

void check_addresses(const held_signature& self, const std::map<std::string, uintptr_t>& addresses) {
  std::vector<tensoracle_binding> bindings;
  for (const auto& [name, address] : addresses)
    bindings.emplace_back(named_binding(name.c_str())).data = reinterpret_cast<void*>(address);
  detail::call(tensoracle_signature_check_addresses, self.handle.get(), bindings.data(), bindings.size());
}

const part signatures([](nb::module_& m) {
  nb::class_<held_signature>(m, "Signature")
      .def(nb::init<const char*>(), "description"_a)
      .def("find", &held_signature::find, "name"_a)
      .def("select_profile", &select_profile, "shapes"_a)
      .def("check_addresses", &check_addresses, "addresses"_a);
});

}  // namespace
}  // namespace tensoracle::python
