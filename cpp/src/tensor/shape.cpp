#include "tensor/shape.hpp"

#include "abi/error.hpp"

namespace tensoracle::core {

std::string format_shape(const Shape& shape) {
  std::string joined;
  for (const int64_t size : shape) joined += text(joined.empty() ? "" : ", ", size);
  return text("(", joined, shape.size() == 1 ? ",)" : ")");
}

std::optional<uint64_t> bit_count(const Shape& shape, tensoracle_dtype dtype) {
  // The other dimensions of an empty tensor must not overflow either: strides are computed from them.
  uint64_t bits = tensoracle_dtype_bits(dtype);
  bool empty = false;
  for (const int64_t size : shape) {
    empty = empty || size == 0;
    if (size < 0 || (size > 0 && __builtin_mul_overflow(bits, static_cast<uint64_t>(size), &bits))) return {};
  }
  return empty ? 0 : bits;
}

std::string format_names(const std::vector<std::string>& names) {
  std::string joined;
  for (size_t index = 0; index < names.size(); ++index) {
    if (index == 12) return text(joined, " and ", names.size() - index, " more");
    joined += text(index ? ", " : "", quote(names[index]));
  }
  return joined.empty() ? "none" : joined;
}

}  // namespace tensoracle::core
