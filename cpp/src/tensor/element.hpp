#pragma once

#include <cstdint>
#include <optional>

#include "abi/json.hpp"
#include "tensoracle/c/dtype.h"

namespace tensoracle::core {

bool is_floating(tensoracle_dtype dtype);

// The bits of `value` as one element of `dtype`. `value` is a number, a boolean, "inf", "-inf" or "nan". It
// may be rounded; nothing is given if it does not fit. Of the 8-bit floats and packed types, only zero fits.
std::optional<uint64_t> encode_element(const Json& value, tensoracle_dtype dtype);

}  // namespace tensoracle::core
