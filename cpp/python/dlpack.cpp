#include "dlpack.hpp"

#include <cstring>

#include "tensoracle/gpu.hpp"

namespace tensoracle::python {
namespace {

struct dtype_row {
  tensoracle_dtype dtype;
  uint8_t code, bits;
};

constexpr dtype_row kDtypes[] = {
    {TENSORACLE_FLOAT32, 2, 32},        {TENSORACLE_FLOAT16, 2, 16},
    {TENSORACLE_INT32, 0, 32},          {TENSORACLE_INT64, 0, 64},
    {TENSORACLE_BFLOAT16, 4, 16},       {TENSORACLE_BOOL, 6, 8},
    {TENSORACLE_UINT8, 1, 8},           {TENSORACLE_INT8, 0, 8},
    {TENSORACLE_UINT16, 1, 16},         {TENSORACLE_INT16, 0, 16},
    {TENSORACLE_UINT32, 1, 32},         {TENSORACLE_UINT64, 1, 64},
    {TENSORACLE_FLOAT64, 2, 64},        {TENSORACLE_COMPLEX64, 5, 64},
    {TENSORACLE_FLOAT8_E4M3FN, 10, 8},  {TENSORACLE_FLOAT8_E4M3FNUZ, 11, 8},
    {TENSORACLE_FLOAT8_E5M2, 12, 8},    {TENSORACLE_FLOAT8_E5M2FNUZ, 13, 8},
    {TENSORACLE_FLOAT8_E8M0FNU, 14, 8},
};

// What one array type offers. Looked up once; the reference to the type keeps its address from being reused.
struct array_type {
  PyObject* type = nullptr;
  const dl_exchange_api* api = nullptr;
  PyObject* cupy_stream = nullptr;
  PyObject* is_neg = nullptr;
};

const array_type& type_of(nb::handle array) {
  static array_type known[16];
  static size_t next = 0;
  const nb::handle type = array.type();
  for (const array_type& candidate : known) {
    if (candidate.type == type.ptr()) return candidate;
  }
  array_type found;
  const nb::object table = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api")) {
    found.api = static_cast<const dl_exchange_api*>(PyCapsule_GetPointer(table.ptr(), "dlpack_exchange_api"));
    while (found.api && found.api->major != 1) found.api = found.api->older;
    if (found.api && !found.api->export_view) found.api = nullptr;
  }
  const nb::object cupy = nb::module_::import_("sys").attr("modules").attr("get")("cupy");
  if (!cupy.is_none() && nb::isinstance(array, cupy.attr("ndarray"))) {
    found.cupy_stream = nb::object(cupy.attr("cuda").attr("get_current_stream")).release().ptr();
  }
  if (nb::hasattr(type, "is_neg")) found.is_neg = nb::getattr(type, "is_neg").release().ptr();
  found.type = type.inc_ref().ptr();
  array_type& slot = known[next++ % std::size(known)];
  const array_type evicted = std::exchange(slot, found);
  Py_XDECREF(evicted.type);
  Py_XDECREF(evicted.cupy_stream);
  Py_XDECREF(evicted.is_neg);
  return slot;
}

uintptr_t table_stream(const dl_exchange_api& api, const dl_tensor& tensor) {
  void* stream = nullptr;
  if (api.current_stream(tensor.device.device_type, tensor.device.device_id, &stream) != 0)
    throw nb::python_error();
  return reinterpret_cast<uintptr_t>(stream);
}

}  // namespace

const dl_exchange_api* exchange_api_of(nb::handle array) { return type_of(array).api; }

bool is_negated(nb::handle array) {
  const nb::handle is_neg = type_of(array).is_neg;
  return is_neg.is_valid() && is_neg(array).is(Py_True);
}

tensoracle_dtype dtype_from_dlpack(nb::dlpack::dtype dtype) {
  for (const dtype_row& row : kDtypes) {
    if (row.code == dtype.code && row.bits == dtype.bits && dtype.lanes == 1) return row.dtype;
  }
  return TENSORACLE_DTYPE_UNKNOWN;
}

nb::dlpack::dtype dtype_to_dlpack(tensoracle_dtype dtype) {
  for (const dtype_row& row : kDtypes) {
    if (row.dtype == dtype) return {row.code, row.bits, 1};
  }
  throw error(TENSORACLE_INVALID_ARGUMENT,
              std::string("DLPack cannot carry ") + tensoracle_dtype_name(dtype));
}

std::optional<uintptr_t> current_stream_of(nb::handle array) {
  const array_type& type = type_of(array);
  if (type.api) {
    dl_tensor tensor;
    if (type.api->export_view(array.ptr(), &tensor) != 0) throw nb::python_error();
    if (!borrowed_array::is_gpu(tensor.device.device_type)) return std::nullopt;
    return table_stream(*type.api, tensor);
  }
  if (!type.cupy_stream) return std::nullopt;
  // Each device has a current stream of its own, and the array need not be on the current device.
  const nb::object current_stream = nb::borrow(type.cupy_stream);
  return nb::cast<uintptr_t>(current_stream(array.attr("data").attr("device_id")).attr("ptr"));
}

uintptr_t stream_from(nb::handle stream) {
  nb::object value = nb::borrow(stream);
  if (!PyLong_Check(stream.ptr())) {
    if (nb::hasattr(stream, "cuda_stream")) {
      value = stream.attr("cuda_stream");
    } else if (nb::hasattr(stream, "ptr")) {
      value = stream.attr("ptr");
    } else if (nb::hasattr(stream, "__cuda_stream__")) {
      value = stream.attr("__cuda_stream__")()[1];
    } else if (nb::hasattr(stream, "stream_id") &&
               nb::str(stream.attr("device").attr("type")).equal(nb::str("cuda"))) {
      // torch.Stream, the one for any accelerator.
      value = nb::module_::import_("torch.cuda")
                  .attr("Stream")("stream_id"_a = stream.attr("stream_id"),
                                  "device_index"_a = stream.attr("device_index"),
                                  "device_type"_a = stream.attr("device_type"))
                  .attr("cuda_stream");
    } else if (nb::hasattr(stream, "getPtr")) {
      value = stream.attr("__int__")();
    }
  }
  uintptr_t handle = 0;
  if (PyBool_Check(value.ptr()) || !nb::try_cast(value, handle, false)) {
    throw error(TENSORACLE_INVALID_ARGUMENT, std::string("stream is ") + nb::repr(stream).c_str() +
                                                 "; pass a CUDA stream, or its handle as an integer");
  }
  return handle;
}

borrowed_array::borrowed_array(nb::handle array, uintptr_t stream, const char* label) {
  if (const dl_exchange_api* api = exchange_api_of(array)) {
    borrow_by_table(*api, array, stream);
  } else if (nb::hasattr(array, "__dlpack__")) {
    borrow_by_capsule(array, stream);
  } else {
    throw error(TENSORACLE_INVALID_ARGUMENT, std::string(label) + " is a " + nb::inst_name(array).c_str() +
                                                 "; pass an array that supports DLPack");
  }
  const int32_t where = tensor_.device.device_type;
  if (!on_gpu() && where != nb::device::cpu::value && where != nb::device::cuda_host::value) {
    throw error(TENSORACLE_INVALID_ARGUMENT, std::string(label) + " is on DLPack device type " +
                                                 std::to_string(where) +
                                                 ", which is neither the host nor CUDA");
  }
}

void borrowed_array::borrow_by_table(const dl_exchange_api& api, nb::handle array, uintptr_t stream) {
  if (api.export_view(array.ptr(), &tensor_) != 0) throw nb::python_error();
  owner_ = nb::borrow(array);
  if (!on_gpu()) return;
  if (const uintptr_t producer = table_stream(api, tensor_); producer != stream) {
    detail::call(tensoracle_gpu_order, device(), reinterpret_cast<void*>(producer),
                 reinterpret_cast<void*>(stream));
  }
}

void borrowed_array::borrow_by_capsule(nb::handle array, uintptr_t stream) {
  nb::object consumer = nb::none();
  // DLPack spells the default stream 1.
  if (is_gpu(nb::cast<int32_t>(nb::int_(array.attr("__dlpack_device__")()[0]))))
    consumer = nb::int_(stream ? stream : 1);
  try {
    owner_ = array.attr("__dlpack__")("stream"_a = consumer, "max_version"_a = nb::make_tuple(1, 1));
  } catch (nb::python_error& failure) {
    if (!failure.matches(PyExc_TypeError)) throw;
    owner_ = array.attr("__dlpack__")("stream"_a = consumer);
  }
  // The capsule is kept unconsumed, so that its own destructor releases the tensor.
  if (PyCapsule_IsValid(owner_.ptr(), "dltensor_versioned")) {
    const auto* managed =
        static_cast<dl_versioned_tensor*>(PyCapsule_GetPointer(owner_.ptr(), "dltensor_versioned"));
    if (managed->major != 1) throw error(TENSORACLE_INVALID_ARGUMENT, "the array does not speak DLPack 1");
    tensor_ = managed->tensor;
    // A copy made for the export counts as read-only too: writing to it would not reach the array.
    read_only_ = (managed->flags & 3) != 0;
  } else {
    const auto* managed = static_cast<dl_managed_tensor*>(PyCapsule_GetPointer(owner_.ptr(), "dltensor"));
    if (!managed) throw nb::python_error();
    tensor_ = managed->tensor;
  }
}

bool is_contiguous(const dl_tensor& tensor) {
  if (!tensor.strides) return true;
  bool dense = true;
  int64_t expected = 1;
  for (int32_t axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 0) return true;
    dense = dense && (tensor.shape[axis] == 1 || tensor.strides[axis] == expected);
    expected *= tensor.shape[axis];
  }
  return dense;
}

}  // namespace tensoracle::python
