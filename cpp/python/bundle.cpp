#include "tensoracle/bundle.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>

#include "kernel_arguments.hpp"

namespace tensoracle::python {
namespace {

using optional_device = std::optional<int>;
using report = nb::typed<nb::dict, nb::str, nb::any>;

struct named_kernel {
  explicit named_kernel(kernel found) : code(std::move(found)) {
    const document description = code.describe();
    names.kernel = description.string("/name");
    nb::list pairs;
    for (size_t index = 0; index < description.size("/signature"); ++index) {
      const std::string pair = "/signature/" + std::to_string(index);
      names.parameters.push_back(description.string(pair + "/0"));
      pairs.append(nb::make_tuple(names.parameters.back(), description.string(pair + "/1")));
    }
    signature = nb::tuple(pairs);
  }

  kernel code;
  kernel_names names;
  nb::tuple signature;
};

report to_dict(const document& value) {
  return nb::borrow<report>(nb::module_::import_("json").attr("loads")(value.json()));
}

extent extent_from(nb::handle value, const char* what) {
  uint32_t sizes[3] = {1, 1, 1};
  const auto read = [](nb::handle item, uint32_t& size) {
    return !PyBool_Check(item.ptr()) && PyIndex_Check(item.ptr()) && nb::try_cast(item, size);
  };
  bool valid = false;
  if (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) {
    const nb::tuple items(value);
    valid = items.size() >= 1 && items.size() <= 3;
    for (size_t axis = 0; valid && axis < items.size(); ++axis) valid = read(items[axis], sizes[axis]);
  } else {
    valid = read(value, sizes[0]);
  }
  if (!valid) {
    throw error(TENSORACLE_INVALID_ARGUMENT,
                std::string(what) + " is " + nb::repr(value).c_str() +
                    "; pass one to three whole numbers, such as 256 or (16, 16)");
  }
  return {sizes[0], sizes[1], sizes[2]};
}

uint32_t count_from(int64_t value, const char* what) {
  if (value < 0 || value > UINT32_MAX) {
    throw error(TENSORACLE_INVALID_ARGUMENT, std::string(what) + " cannot be " + std::to_string(value));
  }
  return static_cast<uint32_t>(value);
}

void launch(const named_kernel& self, nb::args values, nb::handle grid, nb::handle block, nb::handle stream,
            int64_t shared_memory, optional_device device) {
  launch_options options{extent_from(grid, "grid"), extent_from(block, "block")};
  options.shared_memory = count_from(shared_memory, "shared_memory");
  const kernel_arguments arguments(self.names, values,
                                   stream.is_none() ? std::nullopt : std::optional(stream_from(stream)),
                                   device.value_or(-1));
  options.stream = arguments.stream();
  options.device = arguments.device();
  // A launch blocks when the GPU's queue is full.
  const released_gil released;
  self.code.launch_packed(options, arguments.data(), arguments.size());
}

report select(const named_kernel& self, nb::args values, std::optional<int> compute_capability,
              optional_device device) {
  const kernel_arguments arguments(self.names, values, std::nullopt, device.value_or(-1));
  return to_dict(document::from(tensoracle_kernel_select, self.code.get(), arguments.data(), arguments.size(),
                                compute_capability.value_or(0), arguments.device()));
}

void bind_kernel(nb::module_& m) {
  nb::class_<named_kernel>(m, "Kernel", "All variants of one kernel of a bundle. It keeps its code loaded.")
      .def_prop_ro("name", [](const named_kernel& self) { return self.names.kernel; })
      .def_prop_ro(
          "signature", [](const named_kernel& self) { return self.signature; },
          nb::sig("def signature(self) -> tuple[tuple[str, str], ...]"))
      .def("__repr__", [](const named_kernel& self) { return "<Kernel '" + self.names.kernel + "'>"; })
      .def("launch", launch, "arguments"_a, "grid"_a, "block"_a, "stream"_a = nb::none(),
           "shared_memory"_a = 0, "device"_a = nb::none(),
           nb::sig(
               "def launch(self, *arguments: object, grid: int | collections.abc.Sequence[int], "
               "block: int | collections.abc.Sequence[int], stream: object = None, shared_memory: int = 0, "
               "device: int | None = None) -> None"),
           "Queues the most specialised variant that accepts the arguments, and does not wait. Raises "
           "ArgumentError "
           "before the launch for a wrong count, type or alignment.")
      .def("select", select, "arguments"_a, "compute_capability"_a = nb::none(), "device"_a = nb::none(),
           nb::sig("def select(self, *arguments: object, compute_capability: int | None = None, "
                   "device: int | None = None) -> dict[str, typing.Any]"),
           "The `variant`, `architecture` and `file` that a launch would use. Given a compute capability "
           "such as 86, "
           "it needs no GPU.")
      .def(
          "load",
          [](const named_kernel& self, optional_device device) { self.code.load(device.value_or(-1)); },
          "device"_a = nb::none(), without_gil(), "Loads every variant now instead of at its first launch.")
      .def(
          "attributes",
          [](const named_kernel& self, const std::string& variant, optional_device device) {
            std::optional<document> found;
            {
              const released_gil released;
              found = self.code.attributes(variant, device.value_or(-1));
            }
            return to_dict(*found);
          },
          nb::kw_only(), "variant"_a = "", "device"_a = nb::none(),
          "The driver's facts about a variant; by default the most specialised one.")
      .def(
          "active_blocks",
          [](const named_kernel& self, int64_t threads, int64_t shared_memory, const std::string& variant,
             optional_device device) {
            return self.code.active_blocks(count_from(threads, "threads"),
                                           count_from(shared_memory, "shared_memory"), variant,
                                           device.value_or(-1));
          },
          "threads"_a, "shared_memory"_a = 0, nb::kw_only(), "variant"_a = "", "device"_a = nb::none(),
          without_gil(), "How many blocks of `threads` threads one multiprocessor runs at once.")
      .def(
          "available_shared_memory",
          [](const named_kernel& self, int64_t threads, int64_t blocks, const std::string& variant,
             optional_device device) {
            return self.code.available_shared_memory(
                count_from(threads, "threads"), count_from(blocks, "blocks"), variant, device.value_or(-1));
          },
          "threads"_a, "blocks"_a = 1, nb::kw_only(), "variant"_a = "", "device"_a = nb::none(),
          without_gil(),
          "The dynamic shared memory that each block may have if `blocks` of them share a multiprocessor.");
}

void bind_bundle(nb::module_& m) {
  nb::class_<bundle>(m, "VerifiedBundle")
      .def_prop_ro("digest", &bundle::digest)
      .def("manifest", [](const bundle& self) { return to_dict(self.manifest()); })
      .def(
          "kernel", [](const bundle& self, const std::string& name) { return named_kernel(self[name]); },
          "name"_a)
      .def(
          "check_plugin",
          [](const bundle& self, const std::filesystem::path& path) { self.check_plugin(path); }, "path"_a,
          without_gil())
      .def(
          "check_plugin_bytes",
          [](const bundle& self, nb::bytes library, const std::string& label) {
            detail::call(tensoracle_bundle_check_plugin_bytes, self.get(), library.data(), library.size(),
                         label.c_str());
          },
          "library"_a, "label"_a);
  m.def(
      "open_bundle", [](const std::filesystem::path& root) { return load_bundle(root); }, "root"_a,
      without_gil());
  m.def(
      "read_bundle",
      [](nb::typed<nb::callable, std::optional<nb::bytes>(nb::str, int)> read, const std::string& label) {
        nb::object held;
        const auto supply = [&](const char* name, uint64_t limit) -> std::optional<std::string_view> {
          held = read(name, limit);
          if (held.is_none()) return std::nullopt;
          const auto bytes = nb::cast<nb::bytes>(held);
          return std::string_view(bytes.c_str(), bytes.size());
        };
        return bundle(supply, label);
      },
      "read"_a, "label"_a);
  m.def(
      "describe_cubin",
      [](nb::bytes code, const std::string& label) {
        return to_dict(document::from(tensoracle_cubin_describe, code.data(), code.size(), label.c_str()));
      },
      "code"_a, "label"_a);
  m.def(
      "check_cubin",
      [](const std::string& declaration, std::optional<nb::bytes> code, const std::string& label) {
        detail::call(tensoracle_cubin_check, declaration.c_str(), code ? code->data() : nullptr,
                     code ? code->size() : 0, label.c_str());
      },
      "declaration"_a, "code"_a = nb::none(), "label"_a = "");
}

const part bundles([](nb::module_& m) {
  bind_kernel(m);
  bind_bundle(m);
});

}  // namespace
}  // namespace tensoracle::python
