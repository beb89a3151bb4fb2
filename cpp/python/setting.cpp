#include "tensoracle/c/setting.h"

#include <nanobind/stl/filesystem.h>

#include "binding.hpp"

namespace tensoracle::python {
namespace {

// A path, because the environment's values are encoded as file names are, and need not be UTF-8.
bool read_flag(const char* name, const std::filesystem::path& text) {
  return detail::result_of<int32_t>(tensoracle_read_flag, name, text.c_str()) != 0;
}

const part settings([](nb::module_& m) {
  m.def("read_flag", &read_flag, "name"_a, "text"_a,
        "The meaning of an environment flag's value. Raises ArgumentError for a word that has none.");
});

}  // namespace
}  // namespace tensoracle::python
