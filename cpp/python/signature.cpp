#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "tensor_shape.hpp"
#include "tensoracle/detail/extents.hpp"

namespace tensoracle::python {
namespace {

const part signatures([](nb::module_& m) {
  m.def(
      "select_profile",
      [](const char* description, const detail::named_extents& extents) {
        const detail::owned<tensoracle_signature, tensoracle_signature_destroy> signature(
            detail::result_of<tensoracle_signature*>(tensoracle_signature_create, description));
        const std::vector<tensoracle_binding> inputs = detail::bind_extents(signature.get(), extents);
        return detail::result_of<int32_t>(tensoracle_signature_select, signature.get(), inputs.data(),
                                          inputs.size());
      },
      "description"_a, "shapes"_a);
  m.def(
      "best_pattern",
      [](const std::vector<std::string>& patterns, const char* name) {
        std::vector<const char*> texts;
        for (const std::string& pattern : patterns) texts.push_back(pattern.c_str());
        const size_t index =
            detail::result_of<size_t>(tensoracle_best_pattern, texts.data(), texts.size(), name);
        return index < patterns.size() ? std::optional(patterns[index]) : std::nullopt;
      },
      "patterns"_a, "name"_a);
});

}  // namespace
}  // namespace tensoracle::python
