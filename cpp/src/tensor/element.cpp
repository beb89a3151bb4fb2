#include "tensor/element.hpp"

#include <cmath>
#include <limits>

namespace tensoracle::core {
namespace {

// IEEE 754, rounded to the nearest even.
std::optional<uint64_t> encode_float(double value, int exponent_bits, int fraction_bits) {
  const uint64_t sign = uint64_t{std::signbit(value)} << (exponent_bits + fraction_bits);
  const uint64_t infinity = ((uint64_t{1} << exponent_bits) - 1) << fraction_bits;
  if (std::isnan(value)) return infinity | uint64_t{1} << (fraction_bits - 1);
  if (std::isinf(value)) return sign | infinity;
  if (value == 0) return sign;
  const int lowest = 2 - (1 << (exponent_bits - 1));
  const int exponent = std::max(std::ilogb(value), lowest);
  // The leading one adds itself to the exponent's field, as does a fraction that is rounded up to two.
  const uint64_t bits =
      (static_cast<uint64_t>(exponent - lowest) << fraction_bits) +
      static_cast<uint64_t>(std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent)));
  return bits < infinity ? std::optional(sign | bits) : std::nullopt;
}

template <class Integer>
std::optional<uint64_t> encode_integer(const Json& value, double number) {
  using Limits = std::numeric_limits<Integer>;
  const bool exact = value.is_number_integer();
  if (exact ? value.is_number_unsigned() && value.get<uint64_t>() >> 63
            : number != std::trunc(number) || std::abs(number) >= 0x1p63) {
    return std::nullopt;
  }
  const int64_t whole = exact ? value.get<int64_t>() : static_cast<int64_t>(number);
  if (whole < Limits::min() || whole > Limits::max()) return std::nullopt;
  return static_cast<uint64_t>(whole) & (~uint64_t{0} >> (64 - 8 * sizeof(Integer)));
}

}  // namespace

bool is_floating(tensoracle_dtype dtype) {
  return std::string_view(tensoracle_dtype_name(dtype)).find("float") != std::string_view::npos;
}

std::optional<uint64_t> encode_element(const Json& value, tensoracle_dtype dtype) {
  const bool spelt = value == "inf" || value == "-inf" || value == "nan";
  if (!spelt && !value.is_number() && !value.is_boolean()) return std::nullopt;
  const double number = spelt                ? std::stod(value.get<std::string>())
                        : value.is_boolean() ? double(value.get<bool>())
                                             : value.get<double>();
  switch (dtype) {
    case TENSORACLE_FLOAT32:
      return encode_float(number, 8, 23);
    case TENSORACLE_FLOAT16:
      return encode_float(number, 5, 10);
    case TENSORACLE_BFLOAT16:
      return encode_float(number, 8, 7);
    case TENSORACLE_INT64:
      return encode_integer<int64_t>(value, number);
    case TENSORACLE_INT32:
      return encode_integer<int32_t>(value, number);
    case TENSORACLE_INT8:
      return encode_integer<int8_t>(value, number);
    case TENSORACLE_UINT8:
      return encode_integer<uint8_t>(value, number);
    case TENSORACLE_BOOL:
      return encode_integer<bool>(value, number);
    default:
      return number == 0 ? std::optional(uint64_t{0}) : std::nullopt;
  }
}

}  // namespace tensoracle::core
