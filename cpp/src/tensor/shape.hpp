#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensoracle/c/dtype.h"

namespace tensoracle::core {

using Shape = std::vector<int64_t>;

// As Python prints a tuple: (8, 64), (3,), ().
std::string format_shape(const Shape& shape);

// The bits that a tensor takes. Empty for a negative dimension or on overflow.
std::optional<uint64_t> bit_count(const Shape& shape, tensoracle_dtype dtype);

// "'a', 'b', 'c'", cut short after a dozen.
std::string format_names(const std::vector<std::string>& names);

}  // namespace tensoracle::core
