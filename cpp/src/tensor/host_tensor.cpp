#include "tensor/host_tensor.hpp"

#include <algorithm>

namespace tensoracle::core {

HostTensor HostTensor::copy_of(const tensoracle_binding& tensor) {
  const Shape shape(tensor.shape, tensor.shape + tensor.rank);
  const size_t size = (bit_count(shape, tensor.dtype).value_or(0) + 7) / 8;
  return {tensor.dtype, shape, size ? std::string(static_cast<const char*>(tensor.data), size) : ""};
}

tensoracle_binding HostTensor::binding(const char* name) const {
  tensoracle_binding made{};
  made.struct_size = sizeof made;
  made.name = name;
  made.dtype = dtype;
  made.rank = static_cast<int32_t>(shape.size());
  std::copy_n(shape.begin(), std::min<size_t>(shape.size(), TENSORACLE_MAX_RANK), made.shape);
  made.data = const_cast<char*>(bytes.data());
  made.on_host = 1;
  return made;
}

HostTensor HostTensor::gathered(const Shape& result, const std::function<int64_t(size_t, int64_t)>& source,
                                uint64_t filling) const {
  // For each axis, the byte offset that each index adds, or -1.
  const size_t size = bit_count({}, dtype).value_or(0) / 8;
  std::vector<Shape> offsets(result.size());
  auto stride = static_cast<int64_t>(size);
  for (size_t axis = result.size(); axis-- > 0; stride *= shape[axis]) {
    for (int64_t index = 0; index < result[axis]; ++index) {
      const int64_t own = source(axis, index);
      offsets[axis].push_back(own < 0 || own >= shape.at(axis) ? -1 : own * stride);
    }
  }
  HostTensor made{dtype, result, ""};
  made.bytes.reserve(bit_count(result, dtype).value_or(0) / 8);
  const auto append = [&](const auto& self, size_t axis, int64_t offset) -> void {
    if (axis == result.size()) {
      made.bytes.append(offset < 0 ? reinterpret_cast<const char*>(&filling) : bytes.data() + offset, size);
      return;
    }
    for (const int64_t own : offsets[axis]) self(self, axis + 1, offset < 0 || own < 0 ? -1 : offset + own);
  };
  append(append, 0, 0);
  return made;
}

HostTensor HostTensor::resized(const Shape& result, uint64_t filling) const {
  if (result == shape) return *this;
  return gathered(result, [](size_t, int64_t index) { return index; }, filling);
}

HostTensor HostTensor::repeated(const Shape& result) const {
  if (result == shape) return *this;
  return gathered(result,
                  [&](size_t axis, int64_t index) { return index % std::max<int64_t>(shape[axis], 1); });
}

}  // namespace tensoracle::core
