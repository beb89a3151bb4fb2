#include "execution/trial_inputs.hpp"

#include <algorithm>

#include "store/drawn_tensor.hpp"
#include "tensor/element.hpp"

namespace tensoracle::core {
namespace {

std::vector<double> floats_of(Magnitude magnitude) {
  constexpr int kCount = 64;
  const double scale = magnitude == Magnitude::loud ? 30 : 0.01;
  std::vector<double> values;
  for (int step = 1; step <= kCount; ++step) {
    const double share = static_cast<double>(step) / kCount;
    values.push_back(magnitude == Magnitude::usual ? share : scale * (2 * share - 1.5));
  }
  return values;
}

void append_element(std::string& bytes, const Json& value, tensoracle_dtype dtype) {
  const uint64_t bits = encode_element(value, dtype).value_or(0);
  bytes.append(reinterpret_cast<const char*>(&bits), tensoracle_dtype_bits(dtype) / 8);
}

bool is_named_as_mask(const TensorSpec& input) {
  std::string name = input.name;
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char one) { return std::tolower(one); });
  return name.find("mask") != name.npos;
}

}  // namespace

HostTensor drawn_from(const std::vector<double>& values, tensoracle_dtype dtype, const Shape& shape,
                      uint64_t seed) {
  std::string pool;
  for (const double value : values) append_element(pool, value, dtype);
  // A packed type has no whole element.
  if (pool.empty()) return {dtype, shape, std::string((bit_count(shape, dtype).value_or(0) + 7) / 8, '\0')};
  return {dtype, shape, drawn_tensor(pool, dtype, shape, seed)};
}

TrialInputs::TrialInputs(const tensoracle_entry& entry, const tensoracle_signature& signature)
    : signature_(signature) {
  if (entry.file.header().contains("samples")) sample_ = Sample::read(entry.file, 0);
}

HostTensor TrialInputs::make_one(const TensorSpec& input, const Shape& extent, Magnitude magnitude,
                                 uint64_t seed) const {
  if (input.shape_tensor) {
    HostTensor values{input.dtype, input.shape, ""};
    for (const int64_t value : extent) append_element(values.bytes, value, input.dtype);
    return values;
  }
  if (input.state || tensoracle_dtype_bits(input.dtype) < 8)
    return drawn_from({0}, input.dtype, extent, seed);
  const bool is_mask = is_named_as_mask(input), is_data = is_floating(input.dtype) && !is_mask;
  if (!sample_ || (is_data && magnitude != Magnitude::usual)) {
    const std::vector<double> plain = is_mask ? std::vector<double>{1} : std::vector<double>{0, 1};
    return drawn_from(is_data ? floats_of(magnitude) : plain, input.dtype, extent, seed);
  }
  const HostTensor stored = HostTensor::copy_of(sample_->tensor(input.name));
  if (seed < signature_.input_count || is_mask || stored.bytes.empty()) return stored.repeated(extent);
  return {input.dtype, extent, drawn_tensor(stored.bytes, input.dtype, extent, seed)};
}

std::vector<HostTensor> TrialInputs::make(const std::vector<Shape>& extents, Magnitude magnitude,
                                          uint64_t seed) const {
  std::vector<HostTensor> inputs;
  for (size_t index = 0; index < extents.size(); ++index)
    inputs.push_back(
        make_one(signature_.tensors[index], extents[index], magnitude, seed * extents.size() + index));
  return inputs;
}

}  // namespace tensoracle::core
