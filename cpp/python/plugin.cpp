#include "tensoracle/c/plugin.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "binding.hpp"
#include "exit_gate.hpp"

namespace tensoracle::python {
namespace {

using list_function = nb::typed<nb::callable, nb::str()>;
using load_function = nb::typed<nb::callable, std::optional<nb::str>(nb::str)>;

// The core calls these without the GIL, so that a thread waiting for its lock does not hold the GIL.
struct registry_callbacks {
  template <class Call>
  const char* run(const char* on_failure, Call&& call) noexcept {
    const held_gil held;
    try {
      if (failure) return on_failure;
      const nb::object result = call();
      return result.is_none() ? nullptr : (answer = nb::cast<std::string>(result)).c_str();
    } catch (...) {
      failure = std::current_exception();
      return on_failure;
    }
  }

  nb::handle list, load;
  std::string answer{};
  std::exception_ptr failure{};
};

std::string register_plugins(const std::vector<std::filesystem::path>& paths, const std::string& backend,
                             bool holds_plugins, list_function list, load_function load) {
  registry_callbacks callbacks{list, load};
  const tensoracle_plugin_registry registry{
      sizeof registry,
      &callbacks,
      backend.c_str(),
      holds_plugins,
      [](void* user) {
        auto& self = *static_cast<registry_callbacks*>(user);
        return self.run(nullptr, [&] { return self.list(); });
      },
      [](void* user, const char* path) {
        auto& self = *static_cast<registry_callbacks*>(user);
        return self.run("", [&] { return self.load(nb::steal(PyUnicode_DecodeFSDefault(path))); });
      }};
  std::vector<const char*> names;
  for (const std::filesystem::path& path : paths) names.push_back(path.c_str());
  try {
    const released_gil released;
    return document::from(tensoracle_plugins_register, names.data(), names.size(), &registry).json();
  } catch (const error&) {
    if (callbacks.failure) std::rethrow_exception(callbacks.failure);
    throw;
  }
}

const part plugins([](nb::module_& m) {
  m.def(
      "check_plugin",
      [](const std::filesystem::path& path) { detail::call(tensoracle_plugin_check, path.c_str()); },
      "path"_a, without_gil());
  m.def("register_plugins", register_plugins, "paths"_a, "backend"_a, "holds_plugins"_a, "list_creators"_a,
        "load"_a);
  m.def(
      "diagnose_plugins",
      [](const std::string& messages) { detail::call(tensoracle_plugins_diagnose, messages.c_str()); },
      "messages"_a);
});

}  // namespace
}  // namespace tensoracle::python
