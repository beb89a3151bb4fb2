// A dense tensor that owns its bytes, and the ways to cut, fill and pick from one.
#pragma once

#include <functional>
#include <string>

#include "tensor/shape.hpp"
#include "tensoracle/c/execution.h"

namespace tensoracle::core {

struct HostTensor {
  // A copy of a binding in host memory.
  static HostTensor copy_of(const tensoracle_binding& tensor);

  // It points into this object, and to `name`.
  tensoracle_binding binding(const char* name) const;

  // Element (i, j, ...) of the result is element (source(0, i), source(1, j), ...) of this, or `filling` if
  // one of those is outside it. The type must have whole bytes.
  HostTensor gathered(const Shape& result, const std::function<int64_t(size_t axis, int64_t index)>& source,
                      uint64_t filling = 0) const;
  // Cut, or filled at the end of each axis.
  HostTensor resized(const Shape& result, uint64_t filling = 0) const;
  // Cut, or repeated along each axis.
  HostTensor repeated(const Shape& result) const;

  tensoracle_dtype dtype;
  Shape shape;
  std::string bytes;
};

}  // namespace tensoracle::core
