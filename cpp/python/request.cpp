#include <nanobind/stl/optional.h>

#include <list>

#include "entry.hpp"
#include "exit_gate.hpp"
#include "host_tensors.hpp"
#include "tensoracle/callback.hpp"
#include "weights.hpp"

namespace tensoracle::python {
namespace {

struct held_request {
  explicit held_request(const char* declaration)
      : handle(detail::result_of<tensoracle_request*>(tensoracle_request_create, declaration),
               tensoracle_request_destroy) {}

  std::shared_ptr<tensoracle_request> handle;
};

// `Function` takes the request, the bindings and their count, and then `rest`.
template <auto Function, class... Rest>
void add_tensors(held_request& self, const std::vector<host_tensor>& tensors, Rest... rest) {
  const host_bindings bindings(tensors);
  detail::call(Function, self.handle.get(), bindings.data(), bindings.size(), rest...);
}

struct resolution {
  held_request& request;
  nb::handle build, fetch;
  detail::callback_barrier barrier;

  template <class Body>
  static int with_gil(void* user, Body&& body) {
    const held_gil gil;
    auto& self = *static_cast<resolution*>(user);
    return self.barrier.run([&] { body(self); });
  }
};

held_entry resolve(held_request& request, nb::handle build, nb::handle fetch) {
  resolution state{request, build, fetch, {}};
  tensoracle_request_callbacks callbacks{sizeof callbacks, &state, nullptr, nullptr, nullptr};
  callbacks.build = [](void* user, tensoracle_request*, const tensoracle_weights* weights,
                       int32_t define_only) {
    return resolution::with_gil(user, [&](resolution& self) {
      self.build(held_weights{weights_view(weights), self.request.handle}, define_only != 0);
    });
  };
  if (!fetch.is_none()) {
    callbacks.fetch = [](void* user, tensoracle_request*) {
      return resolution::with_gil(user, [](resolution& self) { self.fetch(); });
    };
  }
  callbacks.poll = [](void* user) {
    return resolution::with_gil(user, [](resolution&) {
      // This also raises a Ctrl-C that came while a line was being logged, and was put off.
      if (Py_MakePendingCalls() != 0 || PyErr_CheckSignals() != 0) throw nb::python_error();
    });
  };
  const released_gil release;
  tensoracle_entry* entry = nullptr;
  state.barrier.call(tensoracle_request_resolve, request.handle.get(), &callbacks, &entry);
  return {decltype(held_entry::handle)(entry)};
}

void set_plan(held_request& self, nb::handle plan) {
  const byte_view bytes(plan);
  const released_gil release;
  detail::call(tensoracle_request_set_plan, self.handle.get(), bytes.data(), bytes.size());
}

void set_program(held_request& self, const char* program, const nb::dict& sections) {
  std::list<byte_view> views;
  std::vector<const char*> names;
  std::vector<const void*> contents;
  std::vector<size_t> sizes;
  for (const auto& [name, content] : sections) {
    names.push_back(nb::cast<const char*>(name));
    contents.push_back(views.emplace_back(content).data());
    sizes.push_back(views.back().size());
  }
  const released_gil release;
  detail::call(tensoracle_request_set_program, self.handle.get(), program, names.data(), contents.data(),
               sizes.data(), sizes.size());
}

void set_refitted_plan(held_request& self, const held_entry& donor, nb::handle plan) {
  const byte_view bytes(plan);
  const released_gil release;
  detail::call(tensoracle_request_set_refitted_plan, self.handle.get(), donor.handle.get(), bytes.data(),
               bytes.size());
}

// The GIL is held throughout: TensorRT's bindings release it while they build.
void build_with_timings(const held_request& request, nb::handle backend) {
  struct job {
    nb::handle backend;
    nb::bytes merged;
    detail::callback_barrier barrier;
  } work{backend, {}, {}};
  tensoracle_timing_callbacks callbacks{sizeof callbacks, &work, nullptr, nullptr, nullptr};
  callbacks.attach = [](void* user, const void* data, size_t size, int32_t* accepted) {
    job& self = *static_cast<job*>(user);
    return self.barrier.run(
        [&] { *accepted = nb::cast<bool>(self.backend.attr("attach")(nb::bytes(data, size))); });
  };
  callbacks.build = [](void* user, int32_t* built) {
    job& self = *static_cast<job*>(user);
    return self.barrier.run([&] { *built = nb::cast<bool>(self.backend.attr("build")()); });
  };
  callbacks.merge = [](void* user, const void* data, size_t size, const void** merged, size_t* merged_size) {
    job& self = *static_cast<job*>(user);
    return self.barrier.run([&] {
      self.merged = nb::cast<nb::bytes>(self.backend.attr("merge")(nb::bytes(data, size)));
      *merged = self.merged.data();
      *merged_size = self.merged.size();
    });
  };
  work.barrier.call(tensoracle_request_build_with_timings, request.handle.get(), &callbacks);
}

const part requests([](nb::module_& m) {
  nb::class_<held_request>(m, "Request")
      .def(nb::init<const char*>(), "declaration"_a)
      .def("add_sample", &add_tensors<tensoracle_request_add_sample, double, double>, "tensors"_a, "atol"_a,
           "rtol"_a)
      .def("add_reference", &add_tensors<tensoracle_request_add_reference, const char*>, "tensors"_a,
           "rule"_a)
      .def("resolve", &resolve, "build"_a, "fetch"_a.none(),
           "Calls `build(weights, define_only)` and `fetch()` as needed.")
      .def("describe",
           [](const held_request& self) {
             return std::string(document::from(tensoracle_request_describe, self.handle.get()).json());
           })
      .def(
          "set_network",
          [](held_request& self, const char* network) {
            detail::call(tensoracle_request_set_network, self.handle.get(), network);
          },
          "network"_a)
      .def(
          "add_notes",
          [](held_request& self, const char* notes) {
            detail::call(tensoracle_request_add_notes, self.handle.get(), notes);
          },
          "notes"_a)
      .def("set_plan", &set_plan, "plan"_a)
      .def("set_program", &set_program, "program"_a, "sections"_a)
      .def(
          "find_donors",
          [](const held_request& self) {
            return std::string(document::from(tensoracle_request_find_donors, self.handle.get()).json());
          },
          without_gil())
      .def("set_refitted_plan", &set_refitted_plan, "donor"_a, "plan"_a)
      .def("build_with_timings", &build_with_timings, "backend"_a,
           "Calls `backend.attach(bytes) -> bool`, `.build() -> bool` and `.merge(bytes) -> bytes` as "
           "needed.");
});

}  // namespace
}  // namespace tensoracle::python
