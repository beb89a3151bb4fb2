// A kernel's declared arguments: checked against compiled code, and used to check and pack a launch's values.
#pragma once

#include <vector>

#include "cubin/image.hpp"
#include "tensoracle/c/bundle.h"

namespace tensoracle::core {

struct Parameter {
  // Throws TENSORACLE_INVALID_ARGUMENT for a type that is not one such as "*fp16" or "i32".
  Parameter(std::string name, std::string type);

  std::string name, type;
  tensoracle_dtype dtype;  // of the value or, for a pointer, of the elements; unknown for "*void"
  bool pointer;
  uint32_t element_size;  // 1 for "*void"

  uint32_t size() const { return pointer ? 8 : element_size; }
  bool is_integer() const { return !pointer && dtype >= TENSORACLE_UINT8 && dtype <= TENSORACLE_INT64; }
  bool is_real() const { return !pointer && dtype >= TENSORACLE_FLOAT16; }
  bool operator==(const Parameter& other) const {
    return name == other.name && dtype == other.dtype && pointer == other.pointer;
  }
};

using Signature = std::vector<Parameter>;

// It lets a launch keep its arguments on the stack.
inline constexpr size_t kMaxParameters = TENSORACLE_MAX_KERNEL_ARGUMENTS;

// "(y: *fp32, n: i32)"
std::string describe(const Signature& signature);

// How the signature differs from the compiled parameters, or "" if it does not.
std::string layout_difference(const Signature& signature, const std::vector<ParameterSlot>& slots);

// Checks the count, types, ranges and natural alignment, and writes each value to the low bytes of its slot.
// A signed integer is sign-extended, so a slot's low bits tell what its value is divisible by.
void pack_arguments(const std::string& kernel, const Signature& signature,
                    const tensoracle_argument* arguments, size_t count, uint64_t* slots);

// The nearest value in a 16-bit format with that many mantissa bits: 10 for fp16, 7 for bf16.
uint16_t round_to_16_bits(double value, int mantissa_bits);

}  // namespace tensoracle::core
