// Tensors in host memory, from Python to the C ABI.
#pragma once

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "tensor_shape.hpp"

namespace tensoracle::python {

// Its name, type, shape and bytes.
using host_tensor = std::tuple<std::string, tensoracle_dtype, std::vector<int64_t>, nb::object>;

// The bindings point into `tensors`, which must outlive them. Needs the GIL at both ends.
class host_bindings {
 public:
  explicit host_bindings(const std::vector<host_tensor>& tensors) {
    for (const auto& [name, dtype, shape, content] : tensors) {
      tensoracle_binding& binding = bindings_.emplace_back(named_binding(name.c_str()));
      set_shape(binding, shape.data(), shape.size());
      binding.dtype = dtype;
      binding.data = const_cast<void*>(contents_.emplace_back(content).data());
      binding.on_host = 1;
    }
  }

  const tensoracle_binding* data() const { return bindings_.data(); }
  size_t size() const { return bindings_.size(); }

 private:
  std::deque<byte_view> contents_;
  std::vector<tensoracle_binding> bindings_;
};

}  // namespace tensoracle::python
