// The arrays of one call to `run`: borrowed, checked, and ordered against the stream that the call runs on.
#pragma once

#include <optional>
#include <vector>

#include "dlpack.hpp"
#include "tensoracle/c/execution.h"

namespace tensoracle::python {

// What the runner keeps for one of the engine's tensors.
struct tensor_slot {
  nb::str name;
  std::string label;  // "input 'ids'"
  nb::object numpy_dtype;
  tensoracle_dtype dtype;
  bool shape_tensor, state;
};

class call_arrays {
 public:
  // read_strided is for torch's tensors, and reads a copy of one that is not contiguous.
  enum class access { read, read_strided, write, write_new };
  enum class place { host, gpu, not_an_array };

  call_arrays(nb::handle ndarray_type, int device) : ndarray_type_(ndarray_type), device_(device) {}
  ~call_arrays();

  bool is_numpy(nb::handle array) const {
    return PyType_IsSubtype(Py_TYPE(array.ptr()), reinterpret_cast<PyTypeObject*>(ndarray_type_.ptr())) != 0;
  }

  // Looks at a value before the stream is chosen, and says where it is.
  place survey(nb::handle array, const tensor_slot& slot);
  // The caller's stream if there is one, else the one that the arrays' library is using, else `own`.
  uintptr_t choose_stream(nb::handle requested, uintptr_t own);
  void borrow(nb::handle array, const tensor_slot& slot, access mode, tensoracle_binding& binding);
  // Makes the results safe to read, and the inputs safe to free, for the libraries that own them.
  void finish() const;

 private:
  place survey_foreign(nb::handle array);
  void borrow_foreign(nb::handle array, const tensor_slot& slot, access mode, tensoracle_binding& binding);
  void borrow_numpy(nb::handle array, const tensor_slot& slot, access mode, tensoracle_binding& binding);

  nb::handle ndarray_type_;
  int device_;
  uintptr_t stream_ = 0;
  std::vector<uintptr_t> library_streams_;
  // A library that does not name its stream cannot be made to wait for this call, so the host does.
  bool host_must_wait_ = false;
  std::vector<nb::object> owners_;
  std::vector<Py_buffer> buffers_;
};

}  // namespace tensoracle::python
