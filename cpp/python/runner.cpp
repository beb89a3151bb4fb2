// Execution.run: everything that happens on each call.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <functional>
#include <mutex>

#include "call_arrays.hpp"
#include "entry.hpp"
#include "signature.hpp"
#include "tensor_shape.hpp"
#include "tensoracle/c/gpu.h"
#include "tensoracle/callback.hpp"

namespace tensoracle::python {
namespace {

class runner {
 public:
  // `make_context(profile, specialized, workspace, stream)` returns an object with `set_shapes` and
  // `enqueue`. `make_allocator(example, dtype name)` returns a function from a shape to a new array of the
  // example's kind.
  runner(const held_signature& signature, int device, uint64_t workspace_size, bool cuda_graphs,
         bool specializes, uint32_t max_shape_changes, nb::object make_context, nb::object make_allocator)
      : signature_(signature),
        device_(device),
        make_context_(std::move(make_context)),
        make_allocator_(std::move(make_allocator)) {
    const tensoracle_signature* engine = signature_.handle.get();
    input_count_ = tensoracle_signature_input_count(engine);
    const nb::object numpy_dtype = nb::module_::import_("tensoracle.core.dtypes").attr("numpy_dtype");
    for (size_t index = 0; index < tensoracle_signature_count(engine); ++index) {
      tensoracle_binding& binding = bindings_.emplace_back(named_binding(nullptr));
      detail::call(tensoracle_signature_get, engine, index, &binding);
      slots_.push_back({nb::cast<nb::str>(nb::module_::import_("sys").attr("intern")(binding.name)),
                        (index < input_count_ ? "input '" : "output '") + std::string(binding.name) + "'",
                        numpy_dtype(tensoracle_dtype_name(binding.dtype)), binding.dtype});
    }
    const tensoracle_runner_options options{sizeof options, workspace_size, device,
                                            cuda_graphs,    specializes,    max_shape_changes};
    const tensoracle_context_callbacks callbacks{sizeof callbacks, this,       create,
                                                 destroy,          set_shapes, enqueue};
    handle_.reset(
        detail::result_of<tensoracle_runner*>(tensoracle_runner_create, engine, &options, &callbacks));
  }

  nb::dict run(nb::handle inputs, nb::handle out, nb::handle stream) {
    const std::unique_lock lock = acquire();
    std::vector<nb::object> arrays(slots_.size());
    gather(inputs, "inputs", 0, input_count_, arrays);
    if (!out.is_none()) gather(out, "out", input_count_, slots_.size(), arrays);

    call_arrays call(ndarray_type_, device_);
    nb::handle example = nb::none();
    bool example_on_gpu = false;
    for (size_t index = 0; index < slots_.size(); ++index) {
      if (!arrays[index].is_valid()) {
        if (index < input_count_)
          throw error(TENSORACLE_INVALID_ARGUMENT, slots_[index].label + " is missing");
        continue;
      }
      // Results are like the first GPU array, else like the first array.
      const bool on_gpu = call.survey(arrays[index], slots_[index]);
      if (example.is_none() || (on_gpu && !example_on_gpu)) example = arrays[index], example_on_gpu = on_gpu;
    }
    const uintptr_t on =
        call.choose_stream(stream, reinterpret_cast<uintptr_t>(tensoracle_runner_stream(handle_.get())));
    for (size_t index = 0; index < input_count_; ++index)
      call.borrow(arrays[index], slots_[index], call_arrays::access::read, bindings_[index]);
    // The outputs' shapes are needed only to allocate them: the launch checks everything.
    if (!std::all_of(arrays.begin(), arrays.end(), std::mem_fn(&nb::object::is_valid))) {
      const nb::gil_scoped_release release;
      barrier_.call(tensoracle_runner_prepare, handle_.get(), bindings_.data(), bindings_.size(),
                    reinterpret_cast<void*>(on));
    }
    nb::dict results;
    for (size_t index = input_count_; index < slots_.size(); ++index) {
      const bool given = arrays[index].is_valid();
      if (!given)
        arrays[index] = allocator_for(example, example_on_gpu, index)(shape_tuple(bindings_[index]));
      call.borrow(arrays[index], slots_[index],
                  given ? call_arrays::access::write : call_arrays::access::write_new, bindings_[index]);
      results[slots_[index].name] = arrays[index];
    }
    {
      const nb::gil_scoped_release release;
      barrier_.call(tensoracle_runner_launch, handle_.get(), bindings_.data(), bindings_.size(),
                    reinterpret_cast<void*>(on));
      call.finish();
    }
    return results;
  }

  void check_samples(const held_entry& entry) {
    const std::unique_lock lock = acquire();
    const nb::gil_scoped_release release;
    barrier_.call(tensoracle_entry_check_samples, entry.handle.get(), handle_.get());
  }

  std::string statistics() {
    const std::unique_lock lock = acquire();
    return document::from(tensoracle_runner_statistics, handle_.get()).json();
  }

  uintptr_t workspace() const {
    return reinterpret_cast<uintptr_t>(tensoracle_runner_workspace(handle_.get()));
  }
  uintptr_t stream() const { return reinterpret_cast<uintptr_t>(tensoracle_runner_stream(handle_.get())); }

  void close() {
    const nb::gil_scoped_release release;
    const std::lock_guard lock(mutex_);
    handle_.reset();
  }

 private:
  // Threads that share an execution take turns. Waiting with the GIL held would block the one whose turn it
  // is.
  std::unique_lock<std::mutex> acquire() {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) {
      const nb::gil_scoped_release release;
      lock.lock();
    }
    if (!handle_) throw error(TENSORACLE_BAD_STATE, "this execution is closed", "closed");
    return lock;
  }

  // Names in source code are interned, so most are found by their address.
  size_t index_of(nb::handle name) const {
    for (size_t index = 0; index < slots_.size(); ++index) {
      if (slots_[index].name.is(name)) return index;
    }
    return signature_.find(nb::str(name).c_str());
  }

  // Puts the mapping's arrays at their tensors' places, which must be from `first` up to `end`.
  void gather(nb::handle mapping, const char* what, size_t first, size_t end,
              std::vector<nb::object>& arrays) const {
    if (!PyDict_Check(mapping.ptr()) && !nb::hasattr(mapping, "keys")) {
      throw error(TENSORACLE_INVALID_ARGUMENT, std::string(what) + " is a " + nb::inst_name(mapping).c_str() +
                                                   "; pass a mapping from tensor names to arrays");
    }
    for (const auto& [name, array] :
         PyDict_Check(mapping.ptr())
             ? nb::borrow<nb::dict>(mapping)
             : nb::borrow<nb::dict>(nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(mapping))) {
      const size_t index = index_of(name);
      if (index < first || index >= end)
        throw error(TENSORACLE_INVALID_ARGUMENT, slots_[index].label + " does not belong in " + what);
      arrays[index] = nb::borrow(array);
    }
  }

  nb::handle allocator_for(nb::handle example, bool on_gpu, size_t index) {
    if (!allocator_type_.is(example.type()) || allocators_on_gpu_ != on_gpu) {
      allocators_.assign(slots_.size(), nb::object());
      allocator_type_ = nb::borrow(example.type());
      allocators_on_gpu_ = on_gpu;
    }
    if (!allocators_[index].is_valid())
      allocators_[index] = make_allocator_(example, tensoracle_dtype_name(slots_[index].dtype));
    return allocators_[index];
  }

  template <class Body>
  static int with_gil(void* user, Body&& body) {
    const nb::gil_scoped_acquire gil;
    auto& self = *static_cast<runner*>(user);
    return self.barrier_.run([&] { body(self); });
  }

  static int create(void* user, int32_t profile, int32_t specialized, void* workspace, void* stream,
                    void** context) {
    return with_gil(user, [&](runner& self) {
      *context = self.make_context_(profile, specialized != 0, reinterpret_cast<uintptr_t>(workspace),
                                    reinterpret_cast<uintptr_t>(stream))
                     .release()
                     .ptr();
    });
  }

  static void destroy(void*, void* context) {
    const nb::gil_scoped_acquire gil;
    Py_DECREF(static_cast<PyObject*>(context));
  }

  static int set_shapes(void* user, void* context, tensoracle_binding* bindings) {
    return with_gil(user, [&](runner& self) {
      nb::dict inputs;
      for (size_t index = 0; index < self.input_count_; ++index)
        inputs[self.slots_[index].name] = shape_tuple(bindings[index]);
      const nb::object shapes = nb::handle(static_cast<PyObject*>(context)).attr("set_shapes")(inputs);
      for (size_t index = self.input_count_; index < self.slots_.size(); ++index) {
        const auto shape = nb::cast<std::vector<int64_t>>(shapes[self.slots_[index].name]);
        set_shape(bindings[index], shape.data(), shape.size());
      }
    });
  }

  static int enqueue(void* user, void* context, void* const* addresses, void* stream, int32_t capturing) {
    bool enqueued = false;
    const int failed = with_gil(user, [&](runner& self) {
      nb::dict named;
      for (size_t index = 0; index < self.slots_.size(); ++index)
        named[self.slots_[index].name] = reinterpret_cast<uintptr_t>(addresses[index]);
      const nb::handle target(static_cast<PyObject*>(context));
      enqueued = !target.attr(capturing ? "capture" : "enqueue")(named, reinterpret_cast<uintptr_t>(stream))
                      .is(Py_False);
    });
    return failed || !enqueued;
  }

  const held_signature signature_;
  const int device_;
  const nb::object make_context_, make_allocator_;
  const nb::object ndarray_type_ = nb::module_::import_("numpy").attr("ndarray");
  size_t input_count_;
  std::vector<tensor_slot> slots_;
  std::vector<tensoracle_binding> bindings_;
  nb::object allocator_type_;
  bool allocators_on_gpu_ = false;
  std::vector<nb::object> allocators_;
  std::mutex mutex_;
  detail::callback_barrier barrier_;
  detail::owned<tensoracle_runner, tensoracle_runner_destroy> handle_;
};

const part runners([](nb::module_& m) {
  nb::class_<runner>(m, "Runner")
      .def(nb::init<const held_signature&, int, uint64_t, bool, bool, uint32_t, nb::object, nb::object>(),
           "signature"_a, "device"_a, "workspace_size"_a, "cuda_graphs"_a, "specializes"_a,
           "max_shape_changes"_a, "make_context"_a, "make_allocator"_a)
      .def("run", &runner::run, "inputs"_a.none(), "out"_a.none(), "stream"_a.none())
      .def("check_samples", &runner::check_samples, "entry"_a)
      .def("statistics", &runner::statistics)
      .def("workspace", &runner::workspace)
      .def("stream", &runner::stream)
      .def("close", &runner::close);
  m.def("stream_handle", &stream_from, "stream"_a.none());
  m.def(
      "stream_synchronize",
      [](uintptr_t stream) { detail::call(tensoracle_gpu_synchronize, reinterpret_cast<void*>(stream)); },
      "stream"_a, without_gil());
});

}  // namespace
}  // namespace tensoracle::python
