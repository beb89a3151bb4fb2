// Execution: everything that happens in Python's world on each call.
#include <nanobind/stl/map.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <set>

#include "call_arrays.hpp"
#include "engine.hpp"
#include "tensor_shape.hpp"
#include "tensoracle/detail/extents.hpp"

namespace tensoracle::python {
namespace {

using access = call_arrays::access;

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
    input_count_ = tensoracle_signature_input_count(signature());
    const nb::object numpy_dtype = nb::module_::import_("tensoracle.core.dtypes").attr("numpy_dtype");
    for (size_t index = 0; index < tensoracle_signature_count(signature()); ++index) {
      tensoracle_binding& binding = declared_.emplace_back(named_binding(nullptr));
      detail::call(tensoracle_signature_get, signature(), index, &binding);
      if (tensoracle_signature_is_length(signature(), index)) lengths_.push_back(index);
      slots_.push_back({nb::cast<nb::str>(nb::module_::import_("sys").attr("intern")(binding.name)),
                        (index < input_count_ ? "input '" : "output '") + std::string(binding.name) + "'",
                        numpy_dtype(tensoracle_dtype_name(binding.dtype)), binding.dtype,
                        tensoracle_signature_is_shape_tensor(signature(), index) != 0,
                        tensoracle_signature_is_state(signature(), index) != 0});
    }
    live_executions().insert(this);
  }
  ~held_execution() { live_executions().erase(this); }

  nb::dict run(nb::handle inputs, nb::handle out, nb::handle stream, bool cast) {
    return issue(inputs, out, stream, cast ? conversion::dtype : conversion::none, {});
  }

  // A compiled module's call, on torch tensors that may be strided. `spares` maps the outputs' names to
  // tensors that were allocated ahead on the stream `made_on`. Those that suit the call become its results.
  nb::dict run_module(nb::handle inputs, const nb::dict& spares, uintptr_t made_on) {
    return issue(inputs, nb::none(), nb::none(), conversion::strides, {spares, made_on});
  }

  // Null if the call would have to wait. Its outputs are made while the GPU works.
  std::unique_ptr<started_call> start(nb::handle inputs) {
    const inside_gate gate;
    std::vector<nb::object> arrays(slots_.size());
    gather(inputs, true, arrays);
    auto started = std::make_unique<started_call>(ndarray_type_, device_);
    const example like = survey(started->arrays, arrays);
    std::vector<tensoracle_binding>& bindings = started->bindings =
        bind_inputs(started->arrays, arrays, conversion::none);
    int32_t began = 0;
    with_backend([&] {
      detail::call(tensoracle_execution_start, handle(), bindings.data(), bindings.size(), &began);
    });
    if (!began) return nullptr;
    started->results = bind_outputs(started->arrays, like, arrays, bindings, {});
    started->lengths = bind_lengths(bindings);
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
    return trimmed(started.results, started.bindings);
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
    return tensoracle_dtype_name(
        slots_[detail::result_of<size_t>(tensoracle_signature_find, signature(), name)].dtype);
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
    with_backend([&] { tensoracle_execution_close(handle()); });
  }

 private:
  // Results are like the first GPU array, else like the first array.
  struct example {
    nb::object array = nb::none();
    bool on_gpu = false;
  };

  enum class conversion { none, dtype, strides };

  struct spare_set {
    nb::handle tensors;
    uintptr_t stream = 0;
  };

  // A member of its own, so that the handle is destroyed this way if the constructor throws too.
  struct owner {
    ~owner() { destroy_with_backend(handle); }
    detail::owned<tensoracle_execution, tensoracle_execution_destroy> handle;
  };

  tensoracle_execution* handle() const { return owner_.handle.get(); }
  const tensoracle_signature* signature() const { return tensoracle_execution_signature(handle()); }

  nb::dict issue(nb::handle inputs, nb::handle out, nb::handle stream, conversion convert, spare_set spares) {
    // The arrays' libraries release the GIL too.
    const inside_gate gate;
    check_open();
    std::vector<nb::object> arrays(slots_.size());
    gather(inputs, true, arrays);
    if (!out.is_none()) gather(out, false, arrays);

    call_arrays call(ndarray_type_, device_);
    const example like = survey(call, arrays);
    void* const on = reinterpret_cast<void*>(
        call.choose_stream(stream, reinterpret_cast<uintptr_t>(tensoracle_execution_stream(handle()))));
    std::vector<tensoracle_binding> bindings = bind_inputs(call, arrays, convert);
    // The outputs' shapes are needed only to allocate them: the launch checks everything.
    bool allocates = false;
    for (size_t index = input_count_; index < slots_.size(); ++index)
      allocates = allocates || (!arrays[index].is_valid() && !slots_[index].state && !is_length(index));
    if (allocates)
      with_backend([&] {
        detail::call(tensoracle_execution_prepare, handle(), bindings.data(), bindings.size(), on);
      });
    const bool spares_suit = like.on_gpu && reinterpret_cast<uintptr_t>(on) == spares.stream;
    nb::dict results =
        bind_outputs(call, like, arrays, bindings, spares_suit ? spares.tensors : nb::handle());
    const std::vector<int64_t> lengths = bind_lengths(bindings);
    with_backend([&] {
      detail::call(tensoracle_execution_launch, handle(), bindings.data(), bindings.size(), on);
      call.finish();
    });
    remind_to_save();
    return trimmed(results, bindings);
  }

  bool is_length(size_t index) const { return std::count(lengths_.begin(), lengths_.end(), index) != 0; }

  // The true sizes of axes that depend on the data come to the memory that this returns.
  std::vector<int64_t> bind_lengths(std::vector<tensoracle_binding>& bindings) const {
    std::vector<int64_t> memory(lengths_.size());
    for (size_t number = 0; number < memory.size(); ++number) {
      bindings[lengths_[number]].data = &memory[number];
      bindings[lengths_[number]].on_host = 1;
    }
    return memory;
  }

  nb::dict trimmed(const nb::dict& results, const std::vector<tensoracle_binding>& bindings) const {
    if (lengths_.empty()) return results;
    std::vector<tensoracle_binding> cut = bindings;
    detail::call(tensoracle_signature_trim, signature(), cut.data(), cut.size());
    nb::dict arrays;
    for (size_t index = input_count_; index < slots_.size(); ++index) {
      const nb::str& name = slots_[index].name;
      if (!results.contains(name)) continue;
      const bool whole =
          std::equal(cut[index].shape, cut[index].shape + cut[index].rank, bindings[index].shape);
      arrays[name] =
          whole ? nb::object(results[name]) : hooks_.attr("trim")(results[name], shape_tuple(cut[index]));
    }
    return arrays;
  }

  void remind_to_save() {
    if (const double seconds = tensoracle_execution_save_delay(handle()); seconds > 0)
      hooks_.attr("save_later")(nb::find(*this), seconds);
  }

  size_t index_of(nb::handle name, bool input) const {
    // Names in source code are interned, so most are found by their address.
    for (size_t index = input ? 0 : input_count_; index < (input ? input_count_ : slots_.size()); ++index) {
      if (slots_[index].name.is(name)) return index;
    }
    return detail::result_of<size_t>(input ? tensoracle_signature_find_input : tensoracle_signature_find,
                                     signature(), nb::str(name).c_str());
  }

  // Puts the mapping's arrays at their tensors' places.
  void gather(nb::handle mapping, bool inputs, std::vector<nb::object>& arrays) const {
    const char* const what = inputs ? "inputs" : "out";
    if (!PyDict_Check(mapping.ptr()) && !nb::hasattr(mapping, "keys")) {
      throw error(TENSORACLE_INVALID_ARGUMENT, std::string(what) + " is a " + nb::inst_name(mapping).c_str() +
                                                   "; pass a mapping from tensor names to arrays");
    }
    for (const auto& [name, array] :
         PyDict_Check(mapping.ptr())
             ? nb::borrow<nb::dict>(mapping)
             : nb::borrow<nb::dict>(nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(mapping))) {
      const size_t index = index_of(name, inputs);
      if ((index < input_count_) != inputs)
        throw error(TENSORACLE_INVALID_ARGUMENT, slots_[index].label + " does not belong in " + what);
      if (is_length(index))
        throw error(TENSORACLE_INVALID_ARGUMENT,
                    slots_[index].label + " is a length, which run reads itself");
      if (arrays[index].is_valid())
        throw error(TENSORACLE_INVALID_ARGUMENT, slots_[index].label + " is given twice");
      arrays[index] = nb::borrow(array);
    }
  }

  // Also makes arrays of the inputs that are scalars.
  example survey(call_arrays& call, std::vector<nb::object>& arrays) const {
    using place = call_arrays::place;
    example like;
    for (size_t index = 0; index < slots_.size(); ++index) {
      const tensor_slot& slot = slots_[index];
      if (!arrays[index].is_valid()) {
        if (index < input_count_ && !slot.state)
          throw error(TENSORACLE_INVALID_ARGUMENT, slot.label + " is missing");
        continue;
      }
      const place found = call.survey(arrays[index], slot);
      if (found == place::not_an_array && index < input_count_) {
        arrays[index] = hooks_.attr("as_array")(arrays[index], tensoracle_dtype_name(slot.dtype), slot.label,
                                                slot.shape_tensor);
      } else if (found != place::not_an_array &&
                 (like.array.is_none() || (found == place::gpu && !like.on_gpu))) {
        like = {arrays[index], found == place::gpu};
      }
    }
    return like;
  }

  std::vector<tensoracle_binding> bind_inputs(call_arrays& call, std::vector<nb::object>& arrays,
                                              conversion convert) const {
    std::vector<tensoracle_binding> bindings = declared_;
    for (size_t index = 0; index < input_count_; ++index) {
      const tensor_slot& slot = slots_[index];
      if (!arrays[index].is_valid()) continue;
      if (convert == conversion::dtype)
        arrays[index] = hooks_.attr("cast")(arrays[index], tensoracle_dtype_name(slot.dtype), slot.label);
      call.borrow(arrays[index], slot, convert == conversion::strides ? access::read_strided : access::read,
                  bindings[index]);
    }
    return bindings;
  }

  // Makes those that were not given, in the shapes that `bindings` has.
  nb::dict bind_outputs(call_arrays& call, const example& like, std::vector<nb::object>& arrays,
                        std::vector<tensoracle_binding>& bindings, nb::handle spares) {
    nb::dict results;
    for (size_t index = input_count_; index < slots_.size(); ++index) {
      const bool given = arrays[index].is_valid();
      if (!given && (slots_[index].state || is_length(index))) continue;
      if (!given && spares) arrays[index] = take_spare(call, spares, slots_[index], bindings[index]);
      if (given) {
        call.borrow(arrays[index], slots_[index], access::write, bindings[index]);
      } else if (!arrays[index].is_valid()) {
        arrays[index] = allocator_for(like, index)(shape_tuple(bindings[index]));
        call.borrow(arrays[index], slots_[index], access::write_new, bindings[index]);
      }
      results[slots_[index].name] = arrays[index];
    }
    return results;
  }

  // Binds and returns the output's spare. Null unless there is one of the binding's shape.
  static nb::object take_spare(call_arrays& call, nb::handle spares, const tensor_slot& slot,
                               tensoracle_binding& binding) {
    nb::object spare = nb::borrow(PyDict_GetItem(spares.ptr(), slot.name.ptr()));
    if (!spare.is_valid()) return {};
    tensoracle_binding found = binding;
    call.borrow(spare, slot, access::write_new, found);
    if (!std::equal(found.shape, found.shape + found.rank, binding.shape, binding.shape + binding.rank))
      return {};
    binding = found;
    return spare;
  }

  nb::object allocator_for(const example& like, size_t index) {
    if (allocator_type_.is(like.array.type()) && allocators_on_gpu_ == like.on_gpu &&
        allocators_[index].is_valid())
      return allocators_[index];
    // Another thread may run during this call, so the cache is looked at again after it.
    const nb::object made =
        hooks_.attr("make_allocator")(like.array, tensoracle_dtype_name(slots_[index].dtype));
    std::vector<nb::object> outdated(slots_.size());
    if (!allocator_type_.is(like.array.type()) || allocators_on_gpu_ != like.on_gpu)
      allocators_.swap(outdated);
    allocators_on_gpu_ = like.on_gpu;
    allocators_[index] = made;
    allocator_type_ = nb::borrow(like.array.type());
    return made;
  }

  const int device_;
  const nb::object hooks_;
  const nb::object ndarray_type_ = nb::module_::import_("numpy").attr("ndarray");
  owner owner_;
  size_t input_count_ = 0;
  std::vector<tensor_slot> slots_;
  std::vector<size_t> lengths_;  // the outputs that are lengths
  std::vector<tensoracle_binding> declared_;
  nb::object allocator_type_;
  bool allocators_on_gpu_ = false;
  std::vector<nb::object> allocators_;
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
      .def("run_module", &held_execution::run_module, "inputs"_a, "spares"_a, "made_on"_a)
      .def("start", &held_execution::start, "inputs"_a,
           nb::sig("def start(self, inputs: object) -> StartedCall | None"))
      .def("wait", &held_execution::wait, "seconds"_a)
      .def("collect", &held_execution::collect, "started"_a)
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
