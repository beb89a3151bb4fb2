// Lends the core a backend that is written in Python: tensoracle.runtime.backend.loaded_engine.
#include "engine.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <list>

#include "entry.hpp"
#include "reference.hpp"
#include "tensor_shape.hpp"

namespace tensoracle::python {
namespace {

// A Python object, and the list in which it puts TensorRT's objects. Only the list refers to those strongly,
// and it is emptied here, last to first: neither a traceback nor a signal can then put off their end.
struct lent_object {
  ~lent_object() {
    while (const auto count = static_cast<Py_ssize_t>(owned.size()))
      PyList_SetSlice(owned.ptr(), count - 1, count, nullptr);
  }
  nb::list owned;
  nb::object self;
};

struct lent_engine : lent_object {
  nb::object entry;
  size_t tensor_count = 0, input_count = 0;
  std::list<lent_engine> plans;  // of a program. Their TensorRT objects are in this one's list.

  void count_tensors() {
    input_count = nb::list(self.attr("inputs")).size();
    tensor_count = input_count + nb::list(self.attr("outputs")).size();
  }
};

template <class Body>
int with_gil(void* user, Body&& body) {
  const held_gil gil;
  return detail::thread_barrier::run([&] { body(*static_cast<lent_engine*>(user)); });
}

nb::handle context_of(void* context) { return static_cast<lent_object*>(context)->self; }
uintptr_t integer(const void* address) { return reinterpret_cast<uintptr_t>(address); }
nb::bytes bytes_at(const void* data, size_t size) { return nb::bytes(data, size); }

void deliver_bytes(nb::handle content, tensoracle_deliver deliver, void* sink) {
  if (content.is_none()) return;
  const byte_view bytes(content);
  deliver(sink, bytes.data(), bytes.size());
}

int load_plan(void* user, tensoracle_deliver deliver, void* sink) {
  return with_gil(user, [&](lent_engine& engine) {
    deliver_bytes(engine.self.attr("load")(engine.owned).attr("encode")(), deliver, sink);
    engine.count_tensors();
  });
}

int load_program_plan(void* user, const void* plan, size_t size, void** plan_user, tensoracle_deliver deliver,
                      void* sink) {
  return with_gil(user, [&](lent_engine& program) {
    const auto bytes = nb::ndarray<nb::numpy, const uint8_t>(plan, {size}, program.entry).cast();
    const nb::object loaded = program.self.attr("load_plan")(bytes, program.owned);
    lent_engine& added = program.plans.emplace_back();
    added.self = loaded[0];
    added.count_tensors();
    deliver_bytes(loaded[1].attr("encode")(), deliver, sink);
    *plan_user = &added;
  });
}

// `listener(name, kernel, milliseconds)` must stay alive until this thread calls again with None.
void time_launches(nb::handle listener) {
  const tensoracle_launch_report call = [](void* user, const char* name, const char* kernel, float time) {
    const held_gil gil;
    return detail::thread_barrier::run([&] { nb::handle(static_cast<PyObject*>(user))(name, kernel, time); });
  };
  tensoracle_time_launches(listener.is_none() ? nullptr : call, listener.ptr());
}

int create_context(void* user, tensoracle_strategy strategy, void** context) {
  return with_gil(user, [&](lent_engine& engine) {
    auto made = std::make_unique<lent_object>();
    const char* name = strategy == TENSORACLE_STRATEGY_LAZY    ? "LAZY"
                       : strategy == TENSORACLE_STRATEGY_EAGER ? "EAGER"
                                                               : "NONE";
    made->self = engine.self.attr("create_context")(name, made->owned);
    *context = made.release();
  });
}

int attach_context(void* user, void* context, int32_t profile, void* activations, void* stream) {
  return with_gil(user, [&](lent_engine&) {
    context_of(context).attr("attach")(profile, integer(activations), integer(stream));
  });
}

int set_context_shapes(void* user, void* context, tensoracle_binding* const* tensors) {
  return with_gil(user, [&](lent_engine& engine) {
    nb::dict shapes, values;
    for (size_t index = 0; index < engine.input_count; ++index) {
      const tensoracle_binding& input = *tensors[index];
      shapes[input.name] = shape_tuple(input);
      if (input.data) values[input.name] = integer(input.data);
    }
    const auto found =
        nb::cast<std::vector<std::vector<int64_t>>>(context_of(context).attr("set_shapes")(shapes, values));
    for (size_t index = engine.input_count; index < engine.tensor_count; ++index) {
      const std::vector<int64_t>& shape = found.at(index - engine.input_count);
      set_shape(*tensors[index], shape.data(), shape.size());
    }
  });
}

int enqueue_context(void* user, void* context, void* const* addresses, void* stream, int32_t capturing) {
  bool refused = false;
  const int failed = with_gil(user, [&](lent_engine& engine) {
    nb::list listed;
    for (size_t index = 0; index < engine.tensor_count; ++index) listed.append(integer(addresses[index]));
    refused = context_of(context).attr("enqueue")(listed, integer(stream), capturing != 0).is(Py_False);
  });
  return refused ? TENSORACLE_NOT_CAPTURABLE : failed;
}

void add_kernel_callbacks(tensoracle_backend& table) {
  table.import_kernels = [](void* user, const void* data, size_t size, int32_t* accepted) {
    return with_gil(user, [&](lent_engine& engine) {
      *accepted = engine.self.attr("import_kernels")(bytes_at(data, size)).is(Py_True);
    });
  };
  table.export_kernels = [](void* user, tensoracle_deliver deliver, void* sink) {
    return with_gil(user, [&](lent_engine& engine) {
      deliver_bytes(engine.self.attr("export_kernels")(), deliver, sink);
    });
  };
  table.merge_kernels = [](void* user, const void* one, size_t one_size, const void* other, size_t other_size,
                           tensoracle_deliver deliver, void* sink) {
    return with_gil(user, [&](lent_engine& engine) {
      deliver_bytes(engine.self.attr("merge_kernels")(bytes_at(one, one_size), bytes_at(other, other_size)),
                    deliver, sink);
    });
  };
}

template <class Lent>
void delete_with_gil(void* lent) {
  const held_gil gil;
  delete static_cast<Lent*>(lent);
}

std::unique_ptr<held_engine> load_engine(held_entry& entry, int device, const char* io, nb::object backend,
                                         bool compiles_kernels) {
  auto lent = std::make_unique<lent_engine>();
  lent->self = std::move(backend);
  lent->entry = nb::find(entry);
  tensoracle_backend table{};
  table.struct_size = sizeof table;
  table.load = load_plan;
  table.load_plan = load_program_plan;
  table.release = delete_with_gil<lent_engine>;
  table.create_context = create_context;
  table.attach = attach_context;
  table.destroy_context = [](void*, void* context) { delete_with_gil<lent_object>(context); };
  table.set_shapes = set_context_shapes;
  table.enqueue = enqueue_context;
  if (compiles_kernels) add_kernel_callbacks(table);
  auto engine = std::make_unique<held_engine>();
  engine->device = device;
  table.user = lent.release();
  with_backend([&] {
    engine->handle.reset(detail::result_of<tensoracle_engine*>(tensoracle_engine_create, entry.handle.get(),
                                                               device, io, &table));
  });
  return engine;
}

// `change()` says whether it has left the engine whole.
void change_engine(const held_engine& engine, nb::handle change) {
  const auto call_change = [](void* user, int32_t* spoiled) {
    const held_gil gil;
    return detail::thread_barrier::run([&] { *spoiled = (*static_cast<nb::handle*>(user))().is(Py_False); });
  };
  with_backend([&] { detail::call(tensoracle_engine_change, engine.handle.get(), +call_change, &change); });
}

std::unique_ptr<held_activations> make_activations(int device, uint64_t size) {
  auto made = std::make_unique<held_activations>();
  with_backend([&] {
    made->handle.reset(
        detail::result_of<tensoracle_activations*>(tensoracle_activations_create, device, size));
  });
  return made;
}

const part engines([](nb::module_& m) {
  nb::class_<held_engine>(m, "Engine")
      .def("describe",
           [](const held_engine& self) {
             return std::string(document::from(tensoracle_engine_describe, self.handle.get()).json());
           })
      .def("set_source", &set_source, "entry"_a, "answer"_a.none())
      .def("record_example", &record_example, "failure"_a)
      .def(
          "remember",
          [](const held_engine& self, const char* claim, const char* failure) {
            with_backend(
                [&] { detail::call(tensoracle_engine_remember, self.handle.get(), claim, failure); });
          },
          "claim"_a, "failure"_a)
      .def(
          "recall",
          [](const held_engine& self, const char* claim) {
            return std::string(document::from(tensoracle_engine_recall, self.handle.get(), claim).json());
          },
          "claim"_a)
      .def(
          "check_rows",
          [](const held_engine& self, const char* inputs) {
            std::string verdict;
            with_backend([&] {
              verdict = document::from(tensoracle_engine_check_rows, self.handle.get(), inputs).json();
            });
            return verdict;
          },
          "inputs"_a)
      .def(
          "check_padding",
          [](const held_engine& self, const char* pad) {
            with_backend([&] { detail::call(tensoracle_engine_check_padding, self.handle.get(), pad); });
          },
          "pad"_a)
      .def("change", &change_engine, "change"_a)
      .def("check_samples", [](const held_engine& self) {
        with_backend([&] { detail::call(tensoracle_engine_check_samples, self.handle.get()); });
      });
  nb::class_<held_activations>(m, "Activations");
  m.def("load_engine", &load_engine, "entry"_a, "device"_a, "io"_a, "backend"_a, "compiles_kernels"_a);
  m.def("time_launches", &time_launches, "listener"_a.none());
  m.def("make_activations", &make_activations, "device"_a, "size"_a);
});

}  // namespace
}  // namespace tensoracle::python
