// Python objects as a kernel's arguments.
#pragma once

#include <optional>
#include <vector>

#include "dlpack.hpp"
#include "tensoracle/c/bundle.h"

namespace tensoracle::python {

struct kernel_names {
  std::string kernel;
  std::vector<std::string> parameters;
};

// The values of one launch, and the device and stream that its arrays imply. Needs the GIL at both ends.
class kernel_arguments {
 public:
  // With no `stream`, it is the current stream of the arrays' library, or else the default stream. Either way
  // the arrays' content is valid for work issued to it.
  kernel_arguments(const kernel_names& names, nb::handle values, std::optional<uintptr_t> stream, int device);

  const tensoracle_argument* data() const { return values_; }
  size_t size() const { return size_; }
  void* stream() const { return reinterpret_cast<void*>(stream_.value_or(0)); }
  int device() const { return device_; }

 private:
  bool take_without_capsule(size_t index, nb::handle value);
  void take_tensor(size_t index, const dl_tensor& tensor);
  void take_array(size_t index, uintptr_t address, tensoracle_dtype dtype, int device, bool contiguous);
  void take_integer(size_t index, nb::handle value);
  void take_other_scalar(size_t index, nb::handle value);
  void follow_library_of(nb::handle array);
  [[noreturn]] void refuse(size_t index, const char* kind, const std::string& why) const;

  const kernel_names& names_;
  tensoracle_argument values_[TENSORACLE_MAX_KERNEL_ARGUMENTS];
  size_t size_;
  std::optional<uintptr_t> stream_;
  int device_;
  PyTypeObject* followed_ = nullptr;
  std::vector<borrowed_array> borrowed_;
};

}  // namespace tensoracle::python
