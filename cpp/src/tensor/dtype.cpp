#include "tensoracle/c/dtype.h"

#include <cstring>
#include <iterator>

namespace {

struct Row {
  const char* name;
  const char* safetensors_name;
  uint32_t bits;
};

// Indexed by tensoracle_dtype.
constexpr Row kRows[] = {
    {nullptr, nullptr, 0},
    {"bool", "BOOL", 8},
    {"uint8", "U8", 8},
    {"int8", "I8", 8},
    {"uint16", "U16", 16},
    {"int16", "I16", 16},
    {"uint32", "U32", 32},
    {"int32", "I32", 32},
    {"uint64", "U64", 64},
    {"int64", "I64", 64},
    {"float16", "F16", 16},
    {"bfloat16", "BF16", 16},
    {"float32", "F32", 32},
    {"float64", "F64", 64},
    {"float8_e4m3fn", "F8_E4M3", 8},
    {"float8_e5m2", "F8_E5M2", 8},
    {"float8_e4m3fnuz", "F8_E4M3FNUZ", 8},
    {"float8_e5m2fnuz", "F8_E5M2FNUZ", 8},
    {"float8_e8m0fnu", "F8_E8M0", 8},
    {"complex64", "C64", 64},
    {"float4_e2m1fn", "F4", 4},
    {"float6_e2m3fn", "F6_E2M3", 6},
    {"float6_e3m2fn", "F6_E3M2", 6},
    {"int4", nullptr, 4},
};
constexpr auto kCount = static_cast<tensoracle_dtype>(std::size(kRows));

const Row& row(tensoracle_dtype dtype) { return kRows[dtype > 0 && dtype < kCount ? dtype : 0]; }

}  // namespace

const char* tensoracle_dtype_name(tensoracle_dtype dtype) { return row(dtype).name; }
const char* tensoracle_dtype_safetensors_name(tensoracle_dtype dtype) { return row(dtype).safetensors_name; }
uint32_t tensoracle_dtype_bits(tensoracle_dtype dtype) { return row(dtype).bits; }

tensoracle_dtype tensoracle_dtype_from_name(const char* name) {
  for (tensoracle_dtype dtype = 1; name && dtype < kCount; ++dtype) {
    for (const char* known : {kRows[dtype].name, kRows[dtype].safetensors_name}) {
      if (known && std::strcmp(known, name) == 0) return dtype;
    }
  }
  return TENSORACLE_DTYPE_UNKNOWN;
}
