// Shapes, and tensors as a caller hands them over and gets them back.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "tensoracle/base.hpp"
#include "tensoracle/c/execution.h"

namespace tensoracle {

using dims = std::vector<int64_t>;

// The element type for a C++ type. Types that C++17 lacks, such as fp16, are named by their constant.
template <class T>
constexpr tensoracle_dtype dtype_of() {
  constexpr tensoracle_dtype found = std::is_same_v<T, float>     ? TENSORACLE_FLOAT32
                                     : std::is_same_v<T, double>  ? TENSORACLE_FLOAT64
                                     : std::is_same_v<T, int64_t> ? TENSORACLE_INT64
                                     : std::is_same_v<T, int32_t> ? TENSORACLE_INT32
                                     : std::is_same_v<T, int8_t>  ? TENSORACLE_INT8
                                     : std::is_same_v<T, uint8_t> ? TENSORACLE_UINT8
                                     : std::is_same_v<T, bool>    ? TENSORACLE_BOOL
                                                                  : TENSORACLE_DTYPE_UNKNOWN;
  static_assert(found != TENSORACLE_DTYPE_UNKNOWN, "give the tensoracle_dtype of this type explicitly");
  return found;
}

// An input's or output's type and shape, with -1 for a size that varies. In `io`, either may be left open.
struct tensor_spec {
  tensoracle_dtype dtype = TENSORACLE_DTYPE_UNKNOWN;
  std::optional<dims> shape = {};
};

// The shapes that an input may take: from `min` to `max` on each axis. TensorRT tunes for `opt`.
struct range {
  range() = default;
  range(dims smallest, dims usual, dims largest)
      : min(std::move(smallest)), opt(std::move(usual)), max(std::move(largest)) {}
  static range fixed(const dims& shape) { return {shape, shape, shape}; }

  dims min, opt, max;
};

namespace detail {

// As Python prints a tuple.
inline std::string shape_text(const dims& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return '(' + text + (shape.size() == 1 ? ",)" : ")");
}

inline int64_t element_count(const dims& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > INT64_MAX / 128)
      throw error(TENSORACLE_INVALID_ARGUMENT, "a tensor cannot have the shape " + shape_text(shape));
  }
  return count;
}

inline size_t byte_count(tensoracle_dtype dtype, int64_t count) {
  return (static_cast<size_t>(count) * tensoracle_dtype_bits(dtype) + 7) / 8;
}

inline std::string dtype_text(tensoracle_dtype dtype) {
  const char* name = tensoracle_dtype_name(dtype);
  return name ? name : "unknown type " + std::to_string(dtype);
}

inline dims shape_of(const tensoracle_binding& binding) {
  return {binding.shape, binding.shape + binding.rank};
}

// Whether a size is still open.
inline bool varies(const dims& shape) { return std::count(shape.begin(), shape.end(), -1) != 0; }

// The binding points to `name`.
inline tensoracle_binding make_binding(const std::string& name, const dims& shape = {}) {
  if (shape.size() > TENSORACLE_MAX_RANK) {
    throw error(TENSORACLE_INVALID_ARGUMENT,
                "'" + name + "' has the shape " + shape_text(shape) + "; a tensor has at most 8 axes");
  }
  tensoracle_binding binding{};
  binding.struct_size = sizeof binding;
  binding.name = name.c_str();
  binding.rank = static_cast<int32_t>(shape.size());
  std::copy(shape.begin(), shape.end(), binding.shape);
  return binding;
}

}  // namespace detail

// Contiguous memory in row-major order. It owns nothing.
struct tensor_view {
  const void* data = nullptr;
  tensoracle_dtype dtype = TENSORACLE_DTYPE_UNKNOWN;
  dims shape = {};
  bool on_host = true;
};

template <class T>
tensor_view on_host(const T* data, dims shape, tensoracle_dtype dtype = dtype_of<T>()) {
  return {data, dtype, std::move(shape), true};
}

template <class T>
tensor_view on_device(const T* data, dims shape, tensoracle_dtype dtype = dtype_of<T>()) {
  return {data, dtype, std::move(shape), false};
}

// A tensor that owns its host memory.
class tensor {
 public:
  // Zeros.
  tensor(tensoracle_dtype dtype, dims shape)
      : dtype_(dtype), shape_(std::move(shape)), bytes_(detail::byte_count(dtype, count())) {}
  // A copy of `data`.
  tensor(tensoracle_dtype dtype, dims shape, const void* data) : tensor(dtype, std::move(shape)) {
    if (!data && size()) throw error(TENSORACLE_INVALID_ARGUMENT, "a tensor's data is null");
    std::copy_n(static_cast<const char*>(data), size(), bytes_.begin());
  }
  // Throws unless there is one value for each element.
  template <class T>
  tensor(dims shape, const std::vector<T>& values) : tensor(dtype_of<T>(), std::move(shape)) {
    if (values.size() != static_cast<size_t>(count())) {
      throw error(
          TENSORACLE_INVALID_ARGUMENT,
          std::to_string(values.size()) + " values do not fill the shape " + detail::shape_text(shape_));
    }
    std::copy(values.begin(), values.end(), static_cast<T*>(data()));
  }
  // Without this, `tensor({2}, int64_values)` would take 2 for a type and the values for a shape.
  template <class T>
  tensor(std::initializer_list<int64_t> shape, const std::vector<T>& values) : tensor(dims(shape), values) {}

  tensoracle_dtype dtype() const { return dtype_; }
  const dims& shape() const { return shape_; }
  int64_t count() const { return detail::element_count(shape_); }
  size_t size() const { return bytes_.size(); }  // in bytes
  void* data() { return bytes_.data(); }
  const void* data() const { return bytes_.data(); }
  operator tensor_view() const { return {data(), dtype_, shape_, true}; }

  // A copy of the elements. Throws unless T is their type.
  template <class T>
  std::vector<T> values() const {
    if (dtype_of<T>() != dtype_) {
      throw error(TENSORACLE_INVALID_ARGUMENT, "the tensor holds " + detail::dtype_text(dtype_) + ", not " +
                                                   detail::dtype_text(dtype_of<T>()));
    }
    const T* first = static_cast<const T*>(data());
    return std::vector<T>(first, first + count());
  }

 private:
  tensoracle_dtype dtype_;
  dims shape_;
  std::vector<char> bytes_;
};

namespace detail {

inline tensoracle_binding bind(const std::string& name, const tensor_view& view) {
  tensoracle_binding binding = make_binding(name, view.shape);
  binding.data = const_cast<void*>(view.data);
  binding.dtype = view.dtype;
  binding.on_host = view.on_host;
  return binding;
}

}  // namespace detail
}  // namespace tensoracle
