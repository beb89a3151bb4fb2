#include "tensoracle/c/cache.h"

#include <nanobind/stl/filesystem.h>

#include "binding.hpp"

namespace tensoracle::python {
namespace {

template <auto Function, class... Arguments>
std::string json_from(Arguments... arguments) {
  return document::from(Function, arguments...).json();
}

struct held_staged_file {
  held_staged_file(const std::filesystem::path& cache_dir, const std::string& file) {
    if (file.find('\0') != file.npos) throw error(TENSORACLE_INVALID_ARGUMENT, "a file name holds a NUL");
    handle.reset(detail::result_of<tensoracle_staged_file*>(tensoracle_staged_file_create, cache_dir.c_str(),
                                                            file.c_str()));
  }

  detail::owned<tensoracle_staged_file, tensoracle_staged_file_destroy> handle;
};

void write_staged(held_staged_file& self, nb::handle data) {
  const byte_view bytes(data);
  const released_gil release;
  detail::call(tensoracle_staged_file_write, self.handle.get(), bytes.data(), bytes.size());
}

const part caches([](nb::module_& m) {
  m.def("cache_list", &json_from<tensoracle_cache_list, const char*>, "options"_a, without_gil());
  m.def("cache_diff", &json_from<tensoracle_cache_diff, const char*, const char*>, "before"_a, "after"_a);
  m.def("cache_plan_prune", &json_from<tensoracle_cache_plan_prune, const char*>, "options"_a, without_gil());
  m.def("cache_prune", &json_from<tensoracle_cache_prune, const char*>, "plan"_a, without_gil());
  m.def(
      "cache_inspect",
      [](const std::filesystem::path& path, bool verify) {
        return json_from<tensoracle_cache_inspect>(path.c_str(), int32_t{verify});
      },
      "path"_a, "verify"_a, without_gil());
  nb::class_<held_staged_file>(m, "StagedFile")
      .def(nb::init<const std::filesystem::path&, const std::string&>(), "cache_dir"_a, "file"_a)
      .def("write", &write_staged, "data"_a)
      .def(
          "verify",
          [](held_staged_file& self) { return json_from<tensoracle_staged_file_verify>(self.handle.get()); },
          without_gil())
      .def(
          "commit",
          [](held_staged_file& self) { detail::call(tensoracle_staged_file_commit, self.handle.get()); },
          without_gil())
      .def(
          "close", [](held_staged_file& self) { self.handle.reset(); },
          "Discards the file unless it was committed.");
});

}  // namespace
}  // namespace tensoracle::python
