// Borrowing other libraries' arrays through DLPack, without importing those libraries.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "binding.hpp"
#include "tensoracle/c/dtype.h"

namespace tensoracle::python {

using dl_tensor = nb::dlpack::dltensor;

// The layouts below are DLPack 1.3's ABI.
struct dl_managed_tensor {
  dl_tensor tensor;
  void* context;
  void (*deleter)(dl_managed_tensor*);
};

struct dl_versioned_tensor {
  uint32_t major, minor;
  void* context;
  void (*deleter)(dl_versioned_tensor*);
  uint64_t flags;
  dl_tensor tensor;
};

// The function table in `type(array).__dlpack_c_exchange_api__`. It does in nanoseconds what `__dlpack__`
// does in microseconds, and leaves stream ordering to the caller.
struct dl_exchange_api {
  uint32_t major, minor;
  const dl_exchange_api* older;
  int (*allocate)(dl_tensor* prototype, dl_versioned_tensor** result, void* error_context,
                  void (*set_error)(void* error_context, const char* kind, const char* message));
  int (*export_owned)(void* object, dl_versioned_tensor** result);
  int (*import_owned)(dl_versioned_tensor* tensor, void** object);
  int (*export_view)(void* object, dl_tensor* result);
  int (*current_stream)(int32_t device_type, int32_t device, void** stream);
};

// Null if the array's type has no usable table.
const dl_exchange_api* exchange_api_of(nb::handle array);

// TENSORACLE_DTYPE_UNKNOWN for a type that the core does not have.
tensoracle_dtype dtype_from_dlpack(nb::dlpack::dtype dtype);
nb::dlpack::dtype dtype_to_dlpack(tensoracle_dtype dtype);

// Whether it is one of torch's lazily negated views, whose memory holds the values without their sign. DLPack
// cannot say so, and torch exports them all the same.
bool is_negated(nb::handle array);

bool is_contiguous(const dl_tensor& tensor);

// The stream that the array's library is issuing work to (0 is the default stream). Empty for a library that
// does not say, such as JAX. Meaningful for GPU arrays only.
std::optional<uintptr_t> current_stream_of(nb::handle array);

// A stream as users name it: an integer, a torch.Stream, or an object with `__cuda_stream__`, `cuda_stream`
// or `ptr`.
uintptr_t stream_from(nb::handle stream);

// A view of an array's memory that keeps the array alive. Create and destroy it with the GIL held.
class borrowed_array {
 public:
  // A GPU array's content is valid for work issued to `stream` after this returns. The host does not wait.
  // Throws TENSORACLE_INVALID_ARGUMENT, naming `label`, for an object that is not a DLPack array.
  borrowed_array(nb::handle array, uintptr_t stream, const char* label);

  const dl_tensor& tensor() const { return tensor_; }
  void* data() const { return static_cast<char*>(tensor_.data) + tensor_.byte_offset; }
  tensoracle_dtype dtype() const { return dtype_from_dlpack(tensor_.dtype); }
  // Device or managed memory. Otherwise the memory is the host's, pinned or not.
  bool on_gpu() const { return is_gpu(tensor_.device.device_type); }
  int device() const { return tensor_.device.device_id; }
  bool read_only() const { return read_only_; }
  bool contiguous() const { return is_contiguous(tensor_); }
  const nb::object& owner() const { return owner_; }

  static bool is_gpu(int32_t device_type) {
    return device_type == nb::device::cuda::value || device_type == nb::device::cuda_managed::value;
  }

 private:
  void borrow_by_table(const dl_exchange_api& api, nb::handle array, uintptr_t stream);
  void borrow_by_capsule(nb::handle array, uintptr_t stream);

  dl_tensor tensor_;
  nb::object owner_;
  bool read_only_ = false;
};

}  // namespace tensoracle::python
