// Shapes between Python and the C ABI.
#pragma once

#include <algorithm>

#include "binding.hpp"
#include "tensoracle/c/execution.h"

namespace tensoracle::python {

inline tensoracle_binding named_binding(const char* name) {
  tensoracle_binding binding{};
  binding.struct_size = sizeof binding;
  binding.name = name;
  return binding;
}

// A rank that is too large is kept, for the core to refuse.
template <class Size>
void set_shape(tensoracle_binding& binding, const Size* sizes, size_t rank) {
  binding.rank = static_cast<int32_t>(rank);
  std::copy_n(sizes, std::min<size_t>(rank, TENSORACLE_MAX_RANK), binding.shape);
}

inline nb::tuple shape_tuple(const tensoracle_binding& binding) {
  nb::tuple sizes = nb::steal<nb::tuple>(PyTuple_New(binding.rank));
  for (int32_t axis = 0; axis < binding.rank; ++axis)
    PyTuple_SetItem(sizes.ptr(), axis, PyLong_FromLongLong(binding.shape[axis]));
  return sizes;
}

}  // namespace tensoracle::python
