#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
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
  m.def(
      "choose_bucket",
      [](const std::vector<std::vector<std::pair<int64_t, int64_t>>>& profiles,
         const std::vector<int64_t>& sizes) {
        std::vector<int64_t> bounds;
        for (const auto& profile : profiles) {
          if (profile.size() != sizes.size())
            throw error(TENSORACLE_INVALID_ARGUMENT, "each size needs its bounds");
          for (const auto& [least, most] : profile) bounds.insert(bounds.end(), {least, most});
        }
        const size_t index =
            tensoracle_choose_bucket(bounds.data(), profiles.size(), sizes.data(), sizes.size());
        return index < profiles.size() ? std::optional(index) : std::nullopt;
      },
      "profiles"_a, "sizes"_a);
  m.def(
      "input_names",
      [](const char* name, const std::vector<std::string>& outputs) {
        std::vector<const char*> texts;
        for (const std::string& output : outputs) texts.push_back(output.c_str());
        const document names = document::from(tensoracle_input_names, name, texts.data(), texts.size());
        return std::pair<std::string, std::string>(names.string("/in_network"), names.string("/in_model"));
      },
      "name"_a, "outputs"_a);
});

}  // namespace
}  // namespace tensoracle::python
