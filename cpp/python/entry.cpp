#include "entry.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>

namespace tensoracle::python {
namespace {

nb::bytes sample_data(const held_entry& self, size_t sample, const char* name) {
  const void* data = nullptr;
  size_t size = 0;
  detail::call(tensoracle_entry_sample_data, self.handle.get(), sample, name, &data, &size);
  return nb::bytes(data, size);
}

nb::object plan(const held_entry& self) {
  size_t size = 0;
  const void* data = tensoracle_entry_plan(self.handle.get(), &size);
  return nb::ndarray<nb::numpy, const uint8_t>(data, {size}, nb::find(self)).cast();
}

const part entries([](nb::module_& m) {
  nb::class_<held_entry>(m, "Entry", nb::is_weak_referenceable())
      .def(
          "save_plan",
          [](const held_entry& self, const std::filesystem::path& path) {
            detail::call(tensoracle_entry_save_plan, self.handle.get(), path.c_str());
          },
          "path"_a, without_gil())
      .def("sample_data", &sample_data, "sample"_a, "name"_a)
      .def(
          "describe",
          [](const held_entry& self) {
            return std::string(document::from(tensoracle_entry_describe, self.handle.get()).json());
          },
          without_gil())
      .def("plan", &plan, "The plan, as a read-only NumPy array over the mapped file.")
      .def(
          "check_compatible",
          [](const held_entry& self, const char* backend, int device) {
            detail::call(tensoracle_entry_check_compatible, self.handle.get(), backend, device);
          },
          "backend"_a, "device"_a, without_gil());
  m.def(
      "open_entry",
      [](const char* query) {
        return held_entry{
            decltype(held_entry::handle)(detail::result_of<tensoracle_entry*>(tensoracle_entry_open, query))};
      },
      "query"_a, without_gil());
  m.def(
      "locate_cache",
      [](std::optional<std::string> cache_dir) {
        return std::string(
            document::from(tensoracle_cache_locate, cache_dir ? cache_dir->c_str() : nullptr).json());
      },
      "cache_dir"_a.none());
});

}  // namespace
}  // namespace tensoracle::python
