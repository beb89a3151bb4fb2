#include "call_tensors.hpp"

#include <algorithm>

#include "exit_gate.hpp"
#include "tensor_shape.hpp"
#include "tensoracle/gpu.hpp"

namespace tensoracle::python {
namespace {

using access = call_arrays::access;

}  // namespace

call_tensors::call_tensors(const tensoracle_signature* signature, nb::object hooks)
    : signature_(signature),
      hooks_(std::move(hooks)),
      input_count_(tensoracle_signature_input_count(signature)) {
  const nb::object numpy_dtype = nb::module_::import_("tensoracle.core.dtypes").attr("numpy_dtype");
  for (size_t index = 0; index < tensoracle_signature_count(signature_); ++index) {
    tensoracle_binding& binding = declared_.emplace_back(named_binding(nullptr));
    detail::call(tensoracle_signature_get, signature_, index, &binding);
    if (tensoracle_signature_is_length(signature_, index)) lengths_.push_back(index);
    slots_.push_back({nb::cast<nb::str>(nb::module_::import_("sys").attr("intern")(binding.name)),
                      (index < input_count_ ? "input '" : "output '") + std::string(binding.name) + "'",
                      numpy_dtype(tensoracle_dtype_name(binding.dtype)), binding.dtype,
                      tensoracle_signature_is_shape_tensor(signature_, index) != 0,
                      tensoracle_signature_is_state(signature_, index) != 0});
  }
}

tensoracle_dtype call_tensors::dtype(const char* name) const {
  return slots_[detail::result_of<size_t>(tensoracle_signature_find, signature_, name)].dtype;
}

bool call_tensors::is_length(size_t index) const {
  return std::count(lengths_.begin(), lengths_.end(), index) != 0;
}

std::vector<int64_t> call_tensors::bind_lengths(std::vector<tensoracle_binding>& bindings) const {
  std::vector<int64_t> memory(lengths_.size());
  for (size_t number = 0; number < memory.size(); ++number) {
    bindings[lengths_[number]].data = &memory[number];
    bindings[lengths_[number]].on_host = 1;
  }
  return memory;
}

std::vector<int64_t> call_tensors::fetch_lengths(std::vector<tensoracle_binding>& bindings, int device,
                                                 void* stream) const {
  if (lengths_.empty()) return {};
  std::vector<const void*> sources;
  for (const size_t index : lengths_) sources.push_back(bindings[index].data);
  std::vector<int64_t> memory = bind_lengths(bindings);
  with_backend([&] {
    const device_scope scope(device);
    for (size_t number = 0; number < memory.size(); ++number)
      detail::call(tensoracle_gpu_copy, &memory[number], sources[number], sizeof(int64_t), stream);
  });
  return memory;
}

nb::dict call_tensors::trimmed(const nb::dict& results,
                               const std::vector<tensoracle_binding>& bindings) const {
  if (lengths_.empty()) return results;
  std::vector<tensoracle_binding> cut = bindings;
  detail::call(tensoracle_signature_trim, signature_, cut.data(), cut.size());
  nb::dict arrays;
  for (size_t index = input_count_; index < slots_.size(); ++index) {
    const nb::str& name = slots_[index].name;
    if (is_length(index) || !results.contains(name)) continue;
    const bool whole =
        std::equal(cut[index].shape, cut[index].shape + cut[index].rank, bindings[index].shape);
    arrays[name] =
        whole ? nb::object(results[name]) : hooks_.attr("trim")(results[name], shape_tuple(cut[index]));
  }
  return arrays;
}

size_t call_tensors::index_of(nb::handle name, bool input) const {
  // Names in source code are interned, so most are found by their address.
  for (size_t index = input ? 0 : input_count_; index < (input ? input_count_ : slots_.size()); ++index) {
    if (slots_[index].name.is(name)) return index;
  }
  return detail::result_of<size_t>(input ? tensoracle_signature_find_input : tensoracle_signature_find,
                                   signature_, nb::str(name).c_str());
}

void call_tensors::place(nb::handle mapping, bool inputs, std::vector<nb::object>& arrays) const {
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
      throw error(TENSORACLE_INVALID_ARGUMENT, slots_[index].label + " is a length, which run reads itself");
    if (arrays[index].is_valid())
      throw error(TENSORACLE_INVALID_ARGUMENT, slots_[index].label + " is given twice");
    arrays[index] = nb::borrow(array);
  }
}

std::vector<nb::object> call_tensors::gather(nb::handle inputs, nb::handle out) const {
  std::vector<nb::object> arrays(slots_.size());
  place(inputs, true, arrays);
  if (!out.is_none()) place(out, false, arrays);
  return arrays;
}

std::vector<nb::object> call_tensors::gather_arguments(const nb::tuple& args, const nb::dict& kwargs,
                                                       const nb::tuple& positional, nb::handle type) const {
  if (args.size() + kwargs.size() != input_count_ || args.size() > positional.size()) return {};
  std::vector<nb::object> arrays(slots_.size());
  for (size_t index = 0; index < input_count_; ++index) {
    PyObject* const name = slots_[index].name.ptr();
    PyObject* found = PyDict_GetItem(kwargs.ptr(), name);
    for (Py_ssize_t place = 0; place < PyTuple_Size(args.ptr()); ++place) {
      if (PyTuple_GetItem(positional.ptr(), place) == name) found = PyTuple_GetItem(args.ptr(), place);
    }
    if (!found || !nb::handle(found).type().is(type)) return {};
    arrays[index] = nb::borrow(found);
  }
  return arrays;
}

bool call_tensors::has_shape_tensors() const {
  return std::any_of(slots_.begin(), slots_.end(), [](const tensor_slot& slot) { return slot.shape_tensor; });
}

call_tensors::example call_tensors::survey(call_arrays& call, std::vector<nb::object>& arrays) const {
  using location = call_arrays::place;
  example like;
  for (size_t index = 0; index < slots_.size(); ++index) {
    const tensor_slot& slot = slots_[index];
    if (!arrays[index].is_valid()) {
      if (index < input_count_ && !slot.state)
        throw error(TENSORACLE_INVALID_ARGUMENT, slot.label + " is missing");
      continue;
    }
    const location found = call.survey(arrays[index], slot);
    if (found == location::not_an_array && index < input_count_) {
      arrays[index] = hooks_.attr("as_array")(arrays[index], tensoracle_dtype_name(slot.dtype), slot.label,
                                              slot.shape_tensor);
    } else if (found != location::not_an_array &&
               (like.array.is_none() || (found == location::gpu && !like.on_gpu))) {
      like = {arrays[index], found == location::gpu};
    }
  }
  return like;
}

std::vector<tensoracle_binding> call_tensors::bind_inputs(call_arrays& call, std::vector<nb::object>& arrays,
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

std::vector<tensoracle_binding> call_tensors::bind_shapes(
    const std::map<std::string, std::vector<int64_t>>& shapes) const {
  std::vector<tensoracle_binding> bindings = declared_;
  for (const auto& [name, shape] : shapes) {
    tensoracle_binding& binding = bindings[index_of(nb::str(name.c_str()), true)];
    if (shape.size() != static_cast<size_t>(binding.rank))
      throw error(TENSORACLE_INVALID_ARGUMENT, "the shape of '" + name + "' has another rank than the input");
    std::copy(shape.begin(), shape.end(), binding.shape);
  }
  return bindings;
}

bool call_tensors::must_allocate(const std::vector<nb::object>& arrays) const {
  for (size_t index = input_count_; index < slots_.size(); ++index) {
    if (!arrays[index].is_valid() && !slots_[index].state && !is_length(index)) return true;
  }
  return false;
}

nb::dict call_tensors::bind_outputs(call_arrays& call, const example& like, std::vector<nb::object>& arrays,
                                    std::vector<tensoracle_binding>& bindings, bool with_lengths) {
  nb::dict results;
  for (size_t index = input_count_; index < slots_.size(); ++index) {
    const bool given = arrays[index].is_valid();
    if (!given && (slots_[index].state || (is_length(index) && !with_lengths))) continue;
    if (given) {
      call.borrow(arrays[index], slots_[index], access::write, bindings[index]);
    } else {
      arrays[index] = allocator_for(like, index)(shape_tuple(bindings[index]));
      call.borrow(arrays[index], slots_[index], access::write_new, bindings[index]);
    }
    results[slots_[index].name] = arrays[index];
  }
  return results;
}

nb::object call_tensors::allocator_for(const example& like, size_t index) {
  if (allocator_type_.is(like.array.type()) && allocators_on_gpu_ == like.on_gpu &&
      allocators_[index].is_valid())
    return allocators_[index];
  // Another thread may run during this call, so the cache is looked at again after it.
  const nb::object made =
      hooks_.attr("make_allocator")(like.array, tensoracle_dtype_name(slots_[index].dtype));
  std::vector<nb::object> outdated(slots_.size());
  if (!allocator_type_.is(like.array.type()) || allocators_on_gpu_ != like.on_gpu) allocators_.swap(outdated);
  allocators_on_gpu_ = like.on_gpu;
  allocators_[index] = made;
  allocator_type_ = nb::borrow(like.array.type());
  return made;
}

}  // namespace tensoracle::python
