#include "kernel_arguments.hpp"

#include "tensoracle/c/gpu.h"

namespace tensoracle::python {
namespace {

// An element type that DLPack has and the core has not. Only a "*void" parameter accepts it.
constexpr tensoracle_dtype kForeignDtype = -1;

// CuPy's __dlpack__ costs more than a launch does, and its attributes hold the same facts.
struct cupy_arrays {
  static cupy_arrays* reader_for(nb::handle value) {
    static cupy_arrays* reader = nullptr;
    if (!reader) {
      const nb::object cupy = nb::module_::import_("sys").attr("modules").attr("get")("cupy");
      if (!nb::hasattr(cupy, "ndarray")) return nullptr;
      reader = new cupy_arrays{cupy.attr("ndarray")};
    }
    return nb::isinstance(value, reader->type) ? reader : nullptr;
  }

  tensoracle_dtype dtype_of(nb::handle array) {
    const nb::object found = array.attr(dtype);
    for (const auto& [known, code] : dtypes) {
      if (known.is(found)) return code;
    }
    const tensoracle_dtype code = tensoracle_dtype_from_name(nb::str(found).c_str());
    if (dtypes.size() == 32) dtypes.clear();
    return dtypes.emplace_back(found, code).second;
  }

  bool is_dense(nb::handle array) const {
    const nb::object known = nb::getattr(array, contiguous, nb::none());
    return (known.is_none() ? nb::object(array.attr("flags").attr("c_contiguous")) : known).ptr() == Py_True;
  }

  nb::object type;
  nb::object data = intern("data"), ptr = intern("ptr"), device_id = intern("device_id"),
             dtype = intern("dtype"), contiguous = intern("_c_contiguous");
  std::vector<std::pair<nb::object, tensoracle_dtype>> dtypes{};

  static nb::object intern(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }
};

}  // namespace

kernel_arguments::kernel_arguments(const kernel_names& names, nb::handle values,
                                   std::optional<uintptr_t> stream, int device)
    : names_(names),
      size_(static_cast<size_t>(PyTuple_Size(values.ptr()))),
      stream_(stream),
      device_(device) {
  // The core refuses a wrong count before it reads a value.
  if (size_ != names.parameters.size()) return;
  const auto item = [&](size_t index) {
    return nb::handle(PyTuple_GetItem(values.ptr(), static_cast<Py_ssize_t>(index)));
  };
  // A capsule is asked for with the stream, which a later argument may decide.
  std::vector<size_t> remaining;
  for (size_t index = 0; index < size_; ++index) {
    if (!take_without_capsule(index, item(index))) remaining.push_back(index);
  }
  for (const size_t index : remaining) {
    if (nb::hasattr(item(index), "__dlpack__")) {
      const std::string label = "argument '" + names.parameters[index] + "'";
      take_tensor(index, borrowed_.emplace_back(item(index), stream_.value_or(0), label.c_str()).tensor());
    } else {
      take_other_scalar(index, item(index));
    }
  }
}

bool kernel_arguments::take_without_capsule(size_t index, nb::handle value) {
  tensoracle_argument& argument = values_[index] = {};
  if (PyBool_Check(value.ptr())) {
    argument = {TENSORACLE_ARGUMENT_BOOL, 0, {value.ptr() == Py_True}};
  } else if (PyLong_CheckExact(value.ptr())) {
    take_integer(index, value);
  } else if (PyFloat_CheckExact(value.ptr())) {
    argument.kind = TENSORACLE_ARGUMENT_REAL;
    argument.value.real = PyFloat_AsDouble(value.ptr());
  } else if (value.is_none()) {
    argument.kind = TENSORACLE_ARGUMENT_ADDRESS;
  } else if (const dl_exchange_api* api = exchange_api_of(value)) {
    if (is_negated(value)) refuse(index, "strides", "a lazily negated view; call resolve_neg() on it");
    dl_tensor tensor;
    if (api->export_view(value.ptr(), &tensor) != 0) throw nb::python_error();
    take_tensor(index, tensor);
    follow_library_of(value);
  } else if (cupy_arrays* cupy = cupy_arrays::reader_for(value)) {
    const nb::object memory = value.attr(cupy->data);
    take_array(index, nb::cast<uintptr_t>(memory.attr(cupy->ptr)), cupy->dtype_of(value),
               nb::cast<int>(memory.attr(cupy->device_id)), cupy->is_dense(value));
    follow_library_of(value);
  } else {
    return false;
  }
  return true;
}

void kernel_arguments::take_tensor(size_t index, const dl_tensor& tensor) {
  if (!borrowed_array::is_gpu(tensor.device.device_type)) {
    refuse(index, "host_memory", "an array in host memory; move it to the GPU first");
  }
  take_array(index, reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset,
             dtype_from_dlpack(tensor.dtype), tensor.device.device_id, is_contiguous(tensor));
}

void kernel_arguments::take_array(size_t index, uintptr_t address, tensoracle_dtype dtype, int device,
                                  bool contiguous) {
  if (!contiguous) {
    refuse(index, "strides",
           "not contiguous; make it so, or pass its address if the kernel handles its strides");
  }
  // An empty CuPy array has no memory, and so no device.
  if (device >= 0 && device != device_) {
    if (device_ != -1) {
      refuse(index, "device",
             "on GPU " + std::to_string(device) + "; the launch is on GPU " + std::to_string(device_));
    }
    device_ = device;
  }
  values_[index] = {TENSORACLE_ARGUMENT_ADDRESS, dtype ? dtype : kForeignDtype, {address}};
}

void kernel_arguments::take_integer(size_t index, nb::handle value) {
  tensoracle_argument& argument = values_[index];
  if (nb::try_cast(value, argument.value.integer)) {
    argument.kind = TENSORACLE_ARGUMENT_SIGNED;
  } else if (nb::try_cast(value, argument.value.natural)) {
    argument.kind = TENSORACLE_ARGUMENT_UNSIGNED;
  } else {
    refuse(index, "range", "an integer that does not fit in 64 bits");
  }
}

// NumPy's scalars, enumerations, and cuda-python's CUdeviceptr.
void kernel_arguments::take_other_scalar(size_t index, nb::handle value) {
  const std::string type = nb::str(nb::object(value.type().attr("__name__"))).c_str();
  const bool real = nb::hasattr(value, "__float__");
  if (type == "bool" || type == "bool_") {
    take_without_capsule(index, nb::bool_(value));
  } else if (nb::hasattr(value, "__index__") || (!real && nb::hasattr(value, "__int__"))) {
    take_integer(index, nb::int_(value));
  } else if (real && type.find("complex") == std::string::npos) {
    values_[index].kind = TENSORACLE_ARGUMENT_REAL;
    values_[index].value.real = nb::cast<double>(nb::float_(value));
  } else {
    refuse(index, "type",
           "a " + type + "; pass a number, a device address, or a GPU array that supports DLPack");
  }
}

void kernel_arguments::follow_library_of(nb::handle array) {
  if (std::exchange(followed_, Py_TYPE(array.ptr())) == Py_TYPE(array.ptr())) return;
  const uintptr_t current = current_stream_of(array).value_or(0);
  if (!stream_) stream_ = current;
  if (current != *stream_)
    detail::call(tensoracle_gpu_order, device_, reinterpret_cast<void*>(current), stream());
}

void kernel_arguments::refuse(size_t index, const char* kind, const std::string& why) const {
  throw error(TENSORACLE_INVALID_ARGUMENT,
              "argument '" + names_.parameters[index] + "' of kernel '" + names_.kernel + "' is " + why,
              kind);
}

}  // namespace tensoracle::python
