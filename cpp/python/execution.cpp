// Execution: everything that happens in Python's world on each call.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <set>
#include <utility>

#include "call_tensors.hpp"
#include "engine.hpp"
#include "spare_outputs.hpp"
#include "tensor_shape.hpp"
#include "tensoracle/detail/extents.hpp"

namespace tensoracle::python {
namespace {

using conversion = call_tensors::conversion;

class held_execution;

// Never destroyed, since executions may outlive the statics.
std::set<held_execution*>& live_executions() {
  static auto* const all = new std::set<held_execution*>;
  return *all;
}

std::vector<tensoracle_binding> bind_addresses(const std::map<std::string, uintptr_t>& addresses) {
  std::vector<tensoracle_binding> bindings;
  for (const auto& [name, address] : addresses)
    bindings.emplace_back(named_binding(name.c_str())).data = reinterpret_cast<void*>(address);
  return bindings;
}

// What a call holds from its start until it is collected.
struct started_call {
  started_call(nb::handle ndarray_type, int device) : arrays(ndarray_type, device) {}
  started_call(const started_call&) = delete;

  call_arrays arrays;
  std::vector<tensoracle_binding> bindings;
  nb::dict results;
  std::vector<int64_t> lengths;
};

// Threads may share it: a call keeps its state on the stack, and the core makes calls take turns.
class held_execution {
 public:
  // `hooks` has these functions:
  //   make_allocator(example, dtype name)      a function from a shape to a new array of the example's kind
  //   as_array(value, dtype name, label, lists)   an array for a value that is none
  //   cast(array, dtype name, label)           the array in that type
  //   trim(array, shape)                       the first elements of an array, in that shape
  //   save_later(execution, seconds)           has save_kernels called
  held_execution(const held_engine& engine, const held_activations* activations, int specialization,
                 bool cuda_graphs, int move_graphs, const std::string& pad, const std::string& state,
                 nb::object hooks)
      : device_(engine.device), hooks_(std::move(hooks)) {
    tensoracle_execution_options options{};
    options.struct_size = sizeof options;
    options.activations = activations ? activations->handle.get() : nullptr;
    options.specialization = specialization;
    options.no_cuda_graphs = !cuda_graphs;
    options.move_graphs = move_graphs;
    options.pad = pad.empty() ? nullptr : pad.c_str();
    options.state = state.empty() ? nullptr : state.c_str();
    with_backend([&] {
      owner_.handle.reset(detail::result_of<tensoracle_execution*>(tensoracle_execution_create,
                                                                   engine.handle.get(), &options));
    });
    tensors_.emplace(signature(), hooks_);
    live_executions().insert(this);
  }
  ~held_execution() { live_executions().erase(this); }

  nb::dict run(nb::handle inputs, nb::handle out, nb::handle stream, bool cast) {
    // The arrays' libraries release the GIL too.
    const inside_gate gate;
    check_open();
    std::vector<nb::object> arrays = tensors_->gather(inputs, out);
    call_arrays call(ndarray_type_, device_);
    const call_tensors::example like = tensors_->survey(call, arrays);
    void* const on = choose_stream(call, stream);
    std::vector<tensoracle_binding> bindings =
        tensors_->bind_inputs(call, arrays, cast ? conversion::dtype : conversion::none);
    // The outputs' shapes are needed only to allocate them: the launch checks everything.
    if (tensors_->must_allocate(arrays)) find_output_shapes(bindings, on);
    const nb::dict results = tensors_->bind_outputs(call, like, arrays, bindings, false);
    const std::vector<int64_t> lengths = tensors_->bind_lengths(bindings);
    launch(call, bindings, on);
    return tensors_->trimmed(results, bindings);
  }

  // A compiled module's call, on torch tensors that may be strided. `meanwhile`, unless it is None, is called
  // while the GPU works, before a true length is waited for.
  nb::dict run_module(nb::handle inputs, bool inference_mode, nb::handle meanwhile) {
    const inside_gate gate;
    check_open();
    return *issue_module(tensors_->gather(inputs, nb::none()), nb::none(), inference_mode, meanwhile);
  }

  // The same from the module's own arguments, as `gather_arguments` takes them, since the GPU would wait for
  // Python to sort them. Nothing runs if they are any others, or if `is_capturing` returns True.
  std::optional<nb::dict> try_module(const nb::tuple& args, const nb::dict& kwargs,
                                     const nb::tuple& positional, nb::handle type, nb::handle is_capturing,
                                     bool inference_mode, nb::handle meanwhile) {
    std::vector<nb::object> arrays = tensors_->gather_arguments(args, kwargs, positional, type);
    if (arrays.empty()) return std::nullopt;
    const inside_gate gate;
    check_open();
    return issue_module(std::move(arrays), is_capturing, inference_mode, meanwhile);
  }

  // Null if the call would have to wait. Its outputs are made while the GPU works.
  std::unique_ptr<started_call> start(nb::handle inputs) {
    const inside_gate gate;
    std::vector<nb::object> arrays = tensors_->gather(inputs, nb::none());
    auto started = std::make_unique<started_call>(ndarray_type_, device_);
    const call_tensors::example like = tensors_->survey(started->arrays, arrays);
    std::vector<tensoracle_binding>& bindings = started->bindings =
        tensors_->bind_inputs(started->arrays, arrays, conversion::none);
    int32_t began = 0;
    with_backend([&] {
      detail::call(tensoracle_execution_start, handle(), bindings.data(), bindings.size(), &began);
    });
    if (!began) return nullptr;
    started->results = tensors_->bind_outputs(started->arrays, like, arrays, bindings, false);
    started->lengths = tensors_->bind_lengths(bindings);
    return started;
  }

  bool wait(double seconds) {
    int32_t finished = 0;
    with_backend([&] { detail::call(tensoracle_execution_wait, handle(), seconds, &finished); });
    return finished != 0;
  }

  nb::dict collect(const started_call& started) {
    with_backend([&] {
      detail::call(tensoracle_execution_collect, handle(), started.bindings.data(), started.bindings.size());
    });
    remind_to_save();
    return tensors_->trimmed(started.results, started.bindings);
  }

  // Makes the context that a call of these shapes will need. It runs nothing.
  void prepare(const std::map<std::string, std::vector<int64_t>>& shapes) {
    check_open();
    std::vector<tensoracle_binding> bindings = tensors_->bind_shapes(shapes);
    with_backend([&] {
      detail::call(tensoracle_execution_prepare, handle(), bindings.data(), bindings.size(),
                   tensoracle_execution_stream(handle()));
    });
  }

  size_t warm_up() {
    size_t left = 0;
    with_backend([&] { detail::call(tensoracle_execution_warm_up, handle(), &left); });
    return left;
  }

  void reset() {
    with_backend([&] { detail::call(tensoracle_execution_reset, handle()); });
  }

  void clear_shapes() {
    with_backend([&] { detail::call(tensoracle_execution_clear_shapes, handle()); });
  }

  void set_shapes(const detail::named_extents& extents) {
    const std::vector<tensoracle_binding> inputs = detail::bind_extents(signature(), extents);
    with_backend(
        [&] { detail::call(tensoracle_execution_set_shapes, handle(), inputs.data(), inputs.size()); });
  }

  nb::tuple shape(const char* name) {
    tensoracle_binding tensor = named_binding(nullptr);
    with_backend([&] { detail::call(tensoracle_execution_get_tensor, handle(), name, &tensor); });
    return shape_tuple(tensor);
  }

  const char* dtype(const char* name) const {
    check_open();
    return tensoracle_dtype_name(tensors_->dtype(name));
  }

  void enqueue(const std::map<std::string, uintptr_t>& addresses, nb::handle stream) {
    const std::vector<tensoracle_binding> bindings = bind_addresses(addresses);
    void* const on = reinterpret_cast<void*>(stream_from(stream));
    with_backend(
        [&] { detail::call(tensoracle_execution_enqueue, handle(), bindings.data(), bindings.size(), on); });
    remind_to_save();
  }

  uintptr_t capture(const std::map<std::string, uintptr_t>& addresses) {
    const std::vector<tensoracle_binding> bindings = bind_addresses(addresses);
    void* graph = nullptr;
    with_backend([&] {
      detail::call(tensoracle_execution_capture, handle(), bindings.data(), bindings.size(), &graph);
    });
    return reinterpret_cast<uintptr_t>(graph);
  }

  std::string statistics() {
    std::string text;
    with_backend([&] { text = document::from(tensoracle_execution_statistics, handle()).json(); });
    return text;
  }

  void save_kernels() {
    with_backend([&] { detail::call(tensoracle_execution_save_kernels, handle()); });
  }

  void check_open() const { detail::call(tensoracle_execution_check_open, handle()); }

  void close() {
    spares_ = {};
    with_backend([&] { tensoracle_execution_close(handle()); });
  }

 private:
  // A member of its own, so that the handle is destroyed this way if the constructor throws too.
  struct owner {
    ~owner() { destroy_with_backend(handle); }
    detail::owned<tensoracle_execution, tensoracle_execution_destroy> handle;
  };

  tensoracle_execution* handle() const { return owner_.handle.get(); }
  const tensoracle_signature* signature() const { return tensoracle_execution_signature(handle()); }

  void* choose_stream(call_arrays& call, nb::handle requested) const {
    const auto own = reinterpret_cast<uintptr_t>(tensoracle_execution_stream(handle()));
    return reinterpret_cast<void*>(call.choose_stream(requested, own));
  }

  void find_output_shapes(std::vector<tensoracle_binding>& bindings, void* stream) {
    with_backend([&] {
      detail::call(tensoracle_execution_prepare, handle(), bindings.data(), bindings.size(), stream);
    });
  }

  void launch(const call_arrays& call, const std::vector<tensoracle_binding>& bindings, void* stream) {
    with_backend([&] {
      detail::call(tensoracle_execution_launch, handle(), bindings.data(), bindings.size(), stream);
      call.finish();
    });
    remind_to_save();
  }

  std::optional<nb::dict> issue_module(std::vector<nb::object> arrays, nb::handle is_capturing,
                                       bool inference_mode, nb::handle meanwhile) {
    call_arrays call(ndarray_type_, device_);
    const call_tensors::example like = tensors_->survey(call, arrays);
    void* const on = choose_stream(call, nb::none());
    // The default stream cannot be captured.
    if (on && !is_capturing.is_none() && is_capturing().is(Py_True)) return std::nullopt;
    std::vector<tensoracle_binding> bindings = tensors_->bind_inputs(call, arrays, conversion::strides);
    // The launch would wait for a length that is bound to the host.
    const bool lengths_on_gpu = like.on_gpu;
    const auto bind_new_outputs = [&](std::vector<tensoracle_binding>& own) {
      std::vector<nb::object> none_given(own.size());
      return tensors_->bind_outputs(call, like, none_given, own, lengths_on_gpu);
    };

    const call_setting setting{like.on_gpu, on, inference_mode};
    spare_outputs last = std::exchange(spares_, {});
    const bool is_expected = last.expects(setting, bindings) && !tensors_->has_shape_tensors();
    if (!is_expected) find_output_shapes(bindings, on);
    const bool repeats = is_expected || last.has_shapes_of(setting, bindings);
    const nb::dict results = repeats && last.has_arrays() ? last.take(bindings) : bind_new_outputs(bindings);
    std::vector<int64_t> lengths;
    if (!lengths_on_gpu) lengths = tensors_->bind_lengths(bindings);
    launch(call, bindings, on);

    spare_outputs next(setting, bindings, tensors_->input_count());
    if (repeats) next.allocate(bind_new_outputs);
    spares_ = std::move(next);
    if (!meanwhile.is_none()) meanwhile();
    if (lengths_on_gpu) lengths = tensors_->fetch_lengths(bindings, device_, on);
    return tensors_->trimmed(results, bindings);
  }

  void remind_to_save() {
    if (const double seconds = tensoracle_execution_save_delay(handle()); seconds > 0)
      hooks_.attr("save_later")(nb::find(*this), seconds);
  }

  const int device_;
  const nb::object hooks_;
  const nb::object ndarray_type_ = nb::module_::import_("numpy").attr("ndarray");
  owner owner_;
  std::optional<call_tensors> tensors_;
  spare_outputs spares_;
};

// Saves their kernels, and ends TensorRT's background threads before its statics go.
void close_live_executions() {
  while (!live_executions().empty()) {
    held_execution* const execution = live_executions().extract(live_executions().begin()).value();
    const nb::object alive = nb::find(*execution);
    try {
      execution->close();
    } catch (nb::python_error& failure) {
      raise_later(failure);
    } catch (const std::exception& failure) {
      tensoracle_log(TENSORACLE_LOG_WARNING, failure.what());
    }
  }
}

const part executions([](nb::module_& m) {
  when_gate_shuts(close_live_executions);
  nb::class_<started_call>(m, "StartedCall");
  nb::class_<held_execution>(m, "Execution", nb::is_weak_referenceable())
      .def(nb::init<const held_engine&, const held_activations*, int, bool, int, const std::string&,
                    const std::string&, nb::object>(),
           "engine"_a, "activations"_a.none(), "specialization"_a, "cuda_graphs"_a, "move_graphs"_a, "pad"_a,
           "state"_a, "hooks"_a)
      .def("run", &held_execution::run, "inputs"_a.none(), "out"_a.none(), "stream"_a.none(), "cast"_a)
      .def("run_module", &held_execution::run_module, "inputs"_a, "inference_mode"_a, "meanwhile"_a.none())
      .def("try_module", &held_execution::try_module, "args"_a, "kwargs"_a, "positional"_a, "type"_a,
           "is_capturing"_a, "inference_mode"_a, "meanwhile"_a)
      .def("start", &held_execution::start, "inputs"_a,
           nb::sig("def start(self, inputs: object) -> StartedCall | None"))
      .def("wait", &held_execution::wait, "seconds"_a)
      .def("collect", &held_execution::collect, "started"_a)
      .def("prepare", &held_execution::prepare, "shapes"_a)
      .def("warm_up", &held_execution::warm_up)
      .def("reset", &held_execution::reset)
      .def("clear_shapes", &held_execution::clear_shapes)
      .def("set_shapes", &held_execution::set_shapes, "shapes"_a)
      .def("shape", &held_execution::shape, "name"_a)
      .def("dtype", &held_execution::dtype, "name"_a)
      .def("enqueue", &held_execution::enqueue, "addresses"_a, "stream"_a.none())
      .def("capture", &held_execution::capture, "addresses"_a)
      .def("statistics", &held_execution::statistics)
      .def("save_kernels", &held_execution::save_kernels)
      .def("check_open", &held_execution::check_open)
      .def("close", &held_execution::close);
});

}  // namespace
}  // namespace tensoracle::python
