#include "call_arrays.hpp"

#include "tensor_shape.hpp"
#include "tensoracle/gpu.hpp"

namespace tensoracle::python {
namespace {

[[noreturn]] void refuse(const tensor_slot& slot, const std::string& why) {
  throw error(TENSORACLE_INVALID_ARGUMENT, slot.label + " " + why);
}

// Runs an array's library, which refuses to export what has no dense memory: meta and sparse tensors, for
// some.
template <class Export>
auto exporting(const tensor_slot& slot, Export&& body) {
  try {
    return body();
  } catch (const nb::python_error& failure) {
    for (PyObject* kind : {PyExc_BufferError, PyExc_RuntimeError, PyExc_ValueError, PyExc_TypeError}) {
      if (!failure.matches(kind)) continue;
      const std::string why = nb::str(failure.value()).c_str();
      refuse(slot, "cannot be read as dense memory on the host or a GPU (" + why.substr(0, why.find('\n')) +
                       "); pass an ordinary array");
    }
    throw;
  }
}

}  // namespace

call_arrays::~call_arrays() {
  for (Py_buffer& buffer : buffers_) PyBuffer_Release(&buffer);
}

call_arrays::place call_arrays::survey(nb::handle array, const tensor_slot& slot) {
  return is_numpy(array) ? place::host : exporting(slot, [&] { return survey_foreign(array); });
}

call_arrays::place call_arrays::survey_foreign(nb::handle array) {
  if (const std::optional<uintptr_t> stream = current_stream_of(array)) {
    if (std::find(library_streams_.begin(), library_streams_.end(), *stream) == library_streams_.end())
      library_streams_.push_back(*stream);
    return place::gpu;
  }
  if (exchange_api_of(array)) return place::host;
  if (!nb::hasattr(array, "__dlpack_device__")) return place::not_an_array;
  const bool on_gpu =
      borrowed_array::is_gpu(nb::cast<int32_t>(nb::int_(array.attr("__dlpack_device__")()[0])));
  host_must_wait_ = host_must_wait_ || on_gpu;
  return on_gpu ? place::gpu : place::host;
}

uintptr_t call_arrays::choose_stream(nb::handle requested, uintptr_t own) {
  return stream_ = !requested.is_none()       ? stream_from(requested)
                   : library_streams_.empty() ? own
                                              : library_streams_.front();
}

void call_arrays::borrow(nb::handle array, const tensor_slot& slot, access mode,
                         tensoracle_binding& binding) {
  if (is_numpy(array)) return borrow_numpy(array, slot, mode, binding);
  if (mode != access::write_new && is_negated(array)) {
    if (mode == access::write) refuse(slot, "is a lazily negated view; pass an ordinary tensor");
    return borrow_foreign(array.attr("resolve_neg")(), slot, mode, binding);
  }
  borrow_foreign(array, slot, mode, binding);
}

void call_arrays::borrow_foreign(nb::handle array, const tensor_slot& slot, access mode,
                                 tensoracle_binding& binding) {
  const borrowed_array borrowed =
      exporting(slot, [&] { return borrowed_array(array, stream_, slot.label.c_str()); });
  if (borrowed.on_gpu() && borrowed.device() != device_) {
    refuse(slot, "is on GPU " + std::to_string(borrowed.device()) + "; this engine is on GPU " +
                     std::to_string(device_));
  }
  if (mode == access::read_strided && !borrowed.contiguous())
    return borrow_foreign(array.attr("detach")().attr("contiguous")(), slot, access::read, binding);
  if (!borrowed.contiguous())
    refuse(slot,
           "is a strided view; pass a contiguous array (torch: .contiguous(), CuPy: ascontiguousarray)");
  // JAX does not mark its exports as read-only, but its arrays are immutable; `at` is how they are updated.
  if (mode == access::write &&
      (borrowed.read_only() || (!exchange_api_of(array) && nb::hasattr(array.type(), "at")))) {
    refuse(slot, "is read-only");
  }
  set_shape(binding, borrowed.tensor().shape, static_cast<size_t>(borrowed.tensor().ndim));
  binding.dtype = borrowed.dtype();
  binding.data = borrowed.data();
  binding.on_host = !borrowed.on_gpu();
  owners_.push_back(borrowed.owner());
}

// Through the buffer protocol, since NumPy's DLPack export knows neither bf16 nor fp8.
void call_arrays::borrow_numpy(nb::handle array, const tensor_slot& slot, access mode,
                               tensoracle_binding& binding) {
  const nb::object dtype = array.attr("dtype");
  binding.dtype = slot.dtype;
  if (!dtype.is(slot.numpy_dtype) && !dtype.equal(slot.numpy_dtype)) {
    binding.dtype = tensoracle_dtype_from_name(nb::str(dtype.attr("name")).c_str());
    if (binding.dtype == slot.dtype) refuse(slot, "is not in this machine's byte order. Convert it first.");
    if (!binding.dtype)
      refuse(slot, std::string("is ") + nb::str(dtype).c_str() + "; this engine has " +
                       tensoracle_dtype_name(slot.dtype));
  }
  if (tensoracle_dtype_bits(slot.dtype) < 8)
    refuse(slot, "has a packed type, which NumPy stores unpacked; use enqueue");
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_ND | (mode == access::read ? 0 : PyBUF_WRITABLE)) != 0) {
    PyErr_Clear();
    if (mode != access::read) refuse(slot, "is read-only or strided; pass a writable, contiguous array");
    if (PyObject_GetBuffer(array.attr("copy")("C").ptr(), &buffer, PyBUF_ND) != 0) throw nb::python_error();
  }
  buffers_.push_back(buffer);
  set_shape(binding, buffer.shape, static_cast<size_t>(buffer.ndim));
  binding.data = buffer.buf;
  binding.on_host = 1;
}

void call_arrays::finish() const {
  for (const uintptr_t reader : library_streams_) {
    if (reader != stream_)
      detail::call(tensoracle_gpu_order, device_, reinterpret_cast<void*>(stream_),
                   reinterpret_cast<void*>(reader));
  }
  if (!host_must_wait_) return;
  const device_scope scope(device_);
  detail::call(tensoracle_gpu_synchronize, reinterpret_cast<void*>(stream_));
}

}  // namespace tensoracle::python
