#include "compare/widen.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

namespace tensoracle::core::compare {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

template <class Stored, class Wide, class Decode>
void convert(const char* elements, size_t count, Wide* __restrict values, Decode decode) {
  for (size_t i = 0; i < count; ++i) {
    Stored stored;
    std::memcpy(&stored, elements + i * sizeof stored, sizeof stored);
    values[i] = decode(stored);
  }
}

template <class Stored, class Wide>
void cast(const char* elements, size_t count, Wide* values) {
  convert<Stored>(elements, count, values, [](Stored stored) { return static_cast<Wide>(stored); });
}

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Free of branches, so that it vectorises, and of subnormal operands, which are slow.
float from_float16(uint16_t half) {
  const uint32_t exponent = half & 0x7c00u;
  const uint32_t special = -static_cast<uint32_t>(exponent == 0x7c00u);
  const uint32_t subnormal = -static_cast<uint32_t>(exponent == 0);
  const uint32_t bits =
      ((half & 0x7fffu) << 13) + (112u << 23) + (special & 112u << 23) + (subnormal & 1u << 23);
  const float magnitude = bit_cast<float>(bits) - bit_cast<float>(subnormal & 113u << 23);
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) | (half & 0x8000u) << 16);
}

double from_float8(tensoracle_dtype dtype, int byte) {
  if (dtype == TENSORACLE_FLOAT8_E8M0FNU) return byte == 0xff ? kNan : std::ldexp(1.0, byte - 127);
  if (dtype == TENSORACLE_FLOAT8_E5M2) return from_float16(static_cast<uint16_t>(byte << 8));
  const bool fn = dtype == TENSORACLE_FLOAT8_E4M3FN;
  if (fn ? (byte & 0x7f) == 0x7f : byte == 0x80) return kNan;
  const int digits = dtype == TENSORACLE_FLOAT8_E5M2FNUZ ? 2 : 3;
  const int bias = fn ? 7 : digits == 3 ? 8 : 16;
  const int exponent = (byte & 0x7f) >> digits, fraction = byte & ((1 << digits) - 1);
  const double magnitude = exponent ? std::ldexp(fraction + (1 << digits), exponent - bias - digits)
                                    : std::ldexp(fraction, 1 - bias - digits);
  return byte & 0x80 ? -magnitude : magnitude;
}

const double* float8_table(tensoracle_dtype dtype) {
  constexpr tensoracle_dtype kFirst = TENSORACLE_FLOAT8_E4M3FN, kLast = TENSORACLE_FLOAT8_E8M0FNU;
  static const auto tables = [] {
    std::array<std::array<double, 256>, kLast - kFirst + 1> all;
    for (tensoracle_dtype type = kFirst; type <= kLast; ++type) {
      for (int byte = 0; byte < 256; ++byte) all[type - kFirst][byte] = from_float8(type, byte);
    }
    return all;
  }();
  return tables[dtype - kFirst].data();
}

}  // namespace

Kind kind_of(tensoracle_dtype dtype) {
  if (dtype == TENSORACLE_BOOL) return Kind::boolean;
  if (dtype >= TENSORACLE_UINT8 && dtype <= TENSORACLE_INT64) return Kind::integer;
  if (dtype >= TENSORACLE_FLOAT16 && dtype <= TENSORACLE_FLOAT8_E8M0FNU) return Kind::floating;
  return Kind::unsupported;
}

void widen(tensoracle_dtype floating, const char* elements, size_t count, double* values) {
  switch (floating) {
    case TENSORACLE_FLOAT64:
      return cast<double>(elements, count, values);
    case TENSORACLE_FLOAT32:
      return cast<float>(elements, count, values);
    case TENSORACLE_FLOAT16:
      return convert<uint16_t>(elements, count, values, [](uint16_t bits) { return from_float16(bits); });
    case TENSORACLE_BFLOAT16:
      return convert<uint16_t>(elements, count, values,
                               [](uint32_t bits) { return bit_cast<float>(bits << 16); });
    default:
      const double* table = float8_table(floating);
      return convert<uint8_t>(elements, count, values, [table](uint8_t byte) { return table[byte]; });
  }
}

void widen(tensoracle_dtype integral, const char* elements, size_t count, int64_t* values) {
  switch (integral) {
    case TENSORACLE_BOOL:
      return convert<uint8_t>(elements, count, values, [](uint8_t byte) { return byte != 0; });
    case TENSORACLE_UINT8:
      return cast<uint8_t>(elements, count, values);
    case TENSORACLE_INT8:
      return cast<int8_t>(elements, count, values);
    case TENSORACLE_UINT16:
      return cast<uint16_t>(elements, count, values);
    case TENSORACLE_INT16:
      return cast<int16_t>(elements, count, values);
    case TENSORACLE_UINT32:
      return cast<uint32_t>(elements, count, values);
    case TENSORACLE_INT32:
      return cast<int32_t>(elements, count, values);
    default:
      return cast<int64_t>(elements, count, values);
  }
}

}  // namespace tensoracle::core::compare
