#include "kernel/signature.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "platform/folder.hpp"

namespace tensoracle::core {
namespace {

struct TypeRow {
  const char* name;
  tensoracle_dtype dtype;
  bool scalar;
};

constexpr TypeRow kTypes[] = {
    {"bool", TENSORACLE_BOOL, true},
    {"i1", TENSORACLE_BOOL, true},
    {"i8", TENSORACLE_INT8, true},
    {"i16", TENSORACLE_INT16, true},
    {"i32", TENSORACLE_INT32, true},
    {"i64", TENSORACLE_INT64, true},
    {"u8", TENSORACLE_UINT8, true},
    {"u16", TENSORACLE_UINT16, true},
    {"u32", TENSORACLE_UINT32, true},
    {"u64", TENSORACLE_UINT64, true},
    {"fp16", TENSORACLE_FLOAT16, true},
    {"bf16", TENSORACLE_BFLOAT16, true},
    {"fp32", TENSORACLE_FLOAT32, true},
    {"fp64", TENSORACLE_FLOAT64, true},
    {"fp8e4m3", TENSORACLE_FLOAT8_E4M3FN, false},
    {"fp8e5m2", TENSORACLE_FLOAT8_E5M2, false},
    {"void", TENSORACLE_DTYPE_UNKNOWN, false},
};

std::string spell_argument(const tensoracle_argument& argument) {
  char digits[32];
  switch (argument.kind) {
    case TENSORACLE_ARGUMENT_ADDRESS: {
      const char* elements = tensoracle_dtype_name(argument.dtype);
      return argument.dtype ? text("an array of ", elements ? elements : "an unknown type") : "an address";
    }
    case TENSORACLE_ARGUMENT_SIGNED:
      return text(argument.value.integer);
    case TENSORACLE_ARGUMENT_UNSIGNED:
      return text(argument.value.natural);
    case TENSORACLE_ARGUMENT_BOOL:
      return "a boolean";
    case TENSORACLE_ARGUMENT_REAL:
      std::snprintf(digits, sizeof digits, "%g", argument.value.real);
      return text("the floating-point number ", digits);
    default:
      return text("of the unknown kind ", argument.kind);
  }
}

// One argument on its way to one parameter.
struct Conversion {
  const std::string& kernel;
  const Parameter& parameter;
  const tensoracle_argument& argument;

  [[noreturn]] void refuse(const char* kind, const std::string& why) const {
    throw Error(TENSORACLE_INVALID_ARGUMENT,
                text("argument ", quote(parameter.name), " of kernel ", quote(kernel), " is ", why), kind);
  }
  [[noreturn]] void refuse_type() const {
    refuse("type", text(spell_argument(argument), "; it is declared ", parameter.type));
  }
  [[noreturn]] void refuse_range() const {
    refuse("range", text(spell_argument(argument), ", which does not fit in ", parameter.type));
  }

  bool integral() const {
    return argument.kind == TENSORACLE_ARGUMENT_SIGNED || argument.kind == TENSORACLE_ARGUMENT_UNSIGNED;
  }
  bool negative() const { return argument.kind == TENSORACLE_ARGUMENT_SIGNED && argument.value.integer < 0; }

  uint64_t to_pointer() const {
    if (argument.kind == TENSORACLE_ARGUMENT_ADDRESS) {
      if (argument.dtype && parameter.dtype && argument.dtype != parameter.dtype) refuse_type();
    } else if (!integral() || negative()) {
      refuse_type();
    }
    if (argument.value.natural & (parameter.element_size - 1)) {
      refuse("alignment", text("an address that is not a multiple of ", parameter.element_size, ", as ",
                               parameter.type, " needs"));
    }
    return argument.value.natural;
  }

  uint64_t to_integer() const {
    if (!integral() && argument.kind != TENSORACLE_ARGUMENT_BOOL) refuse_type();
    const bool is_signed = parameter.type[0] == 'i' && parameter.dtype != TENSORACLE_BOOL;
    const uint32_t bits = parameter.dtype == TENSORACLE_BOOL ? 1 : parameter.element_size * 8 - is_signed;
    const uint64_t largest = ~uint64_t{0} >> (64 - bits), value = argument.value.natural;
    if (negative() ? !is_signed || ~value > largest : value > largest) refuse_range();
    return value;
  }

  uint64_t to_real() const {
    if (!integral() && argument.kind != TENSORACLE_ARGUMENT_REAL) refuse_type();
    const double value = !integral()  ? argument.value.real
                         : negative() ? static_cast<double>(argument.value.integer)
                                      : static_cast<double>(argument.value.natural);
    uint64_t bits = 0;
    bool infinite = false;
    if (parameter.dtype == TENSORACLE_FLOAT64) {
      std::memcpy(&bits, &value, sizeof value);
    } else if (parameter.dtype == TENSORACLE_FLOAT32) {
      const auto narrow = static_cast<float>(value);
      std::memcpy(&bits, &narrow, sizeof narrow);
      infinite = std::isinf(narrow);
    } else {
      const int mantissa_bits = parameter.dtype == TENSORACLE_FLOAT16 ? 10 : 7;
      bits = round_to_16_bits(value, mantissa_bits);
      infinite = (bits & 0x7fff) == round_to_16_bits(INFINITY, mantissa_bits);
    }
    if (infinite && std::isfinite(value)) refuse_range();
    return bits;
  }
};

}  // namespace

Parameter::Parameter(std::string name_, std::string type_)
    : name(std::move(name_)), type(std::move(type_)), pointer(starts_with(type, "*")) {
  std::string scalars, pointers;
  for (const TypeRow& row : kTypes) {
    if (type.compare(pointer, std::string::npos, row.name) == 0 && (pointer || row.scalar)) {
      dtype = row.dtype;
      element_size = std::max(tensoracle_dtype_bits(dtype) / 8, 1u);
      return;
    }
    (row.scalar ? scalars : pointers) += text(row.scalar ? " " : " *", row.name);
  }
  fail(TENSORACLE_INVALID_ARGUMENT, "argument ", quote(name), " has the type ", quote(type), "; use one of",
       scalars, ", one of those after * for a pointer, or one of", pointers);
}

std::string describe(const Signature& signature) {
  std::string joined;
  for (const Parameter& parameter : signature) {
    joined += text(joined.empty() ? "" : ", ", parameter.name, ": ", parameter.type);
  }
  return "(" + joined + ")";
}

std::string layout_difference(const Signature& signature, const std::vector<ParameterSlot>& slots) {
  if (signature.size() != slots.size()) {
    return text(signature.size(), " arguments are declared, and the code takes ", slots.size());
  }
  uint64_t end = 0;
  for (size_t index = 0; index < slots.size(); ++index) {
    const Parameter& parameter = signature[index];
    const ParameterSlot& slot = slots[index];
    const uint64_t size = parameter.size(), offset = (end + size - 1) / size * size;
    end = offset + size;
    const std::string declared = text(quote(parameter.name), " is declared ", parameter.type);
    if (slot.size != size || slot.offset != offset) {
      return text(declared, " (", size, " bytes at offset ", offset, "), and the code takes ", slot.size,
                  " bytes at offset ", slot.offset);
    }
    // Compilers pass 16-bit floats as integers or as structs.
    const bool real = slot.holds == ParameterSlot::Holds::real;
    if (slot.holds != ParameterSlot::Holds::unknown && size >= 4 && real != parameter.is_real()) {
      return text(declared, ", and the code takes ",
                  real ? "a floating-point number" : "an integer or a pointer");
    }
  }
  return "";
}

void pack_arguments(const std::string& kernel, const Signature& signature,
                    const tensoracle_argument* arguments, size_t count, uint64_t* slots) {
  if (count != signature.size()) {
    throw Error(TENSORACLE_INVALID_ARGUMENT,
                text("kernel ", quote(kernel), " takes ", signature.size(), " arguments ",
                     describe(signature), ", and was given ", count),
                "count");
  }
  if (count) required(arguments, "arguments");
  for (size_t index = 0; index < count; ++index) {
    const Parameter& parameter = signature[index];
    const Conversion conversion{kernel, parameter, arguments[index]};
    slots[index] = parameter.pointer     ? conversion.to_pointer()
                   : parameter.is_real() ? conversion.to_real()
                                         : conversion.to_integer();
  }
}

uint16_t round_to_16_bits(double value, int mantissa_bits) {
  const int bias = (1 << (14 - mantissa_bits)) - 1;
  const int64_t infinity = int64_t{2 * bias + 1} << mantissa_bits;
  const double magnitude = std::fabs(value);
  int64_t bits = std::isnan(value) ? infinity | 1 << (mantissa_bits - 1) : std::isinf(value) ? infinity : 0;
  if (std::isfinite(value) && magnitude > 0) {
    const int exponent = std::max(std::ilogb(magnitude), 1 - bias);
    // The leading bit, and a carry out of the mantissa, add themselves to the exponent field.
    const int64_t steps = std::llrint(std::ldexp(magnitude, mantissa_bits - exponent));
    bits = std::min((int64_t{exponent + bias - 1} << mantissa_bits) + steps, infinity);
  }
  return static_cast<uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

}  // namespace tensoracle::core
