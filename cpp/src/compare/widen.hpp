// Exact conversions of dense, possibly unaligned elements to the widest type of their kind.
#pragma once

#include "tensoracle/c/dtype.h"

namespace tensoracle::core::compare {

enum class Kind { unsupported, floating, integer, boolean };

Kind kind_of(tensoracle_dtype dtype);

void widen(tensoracle_dtype floating, const char* elements, size_t count, double* values);

// A boolean becomes 0 or 1. A uint64 keeps its bits.
void widen(tensoracle_dtype integral, const char* elements, size_t count, int64_t* values);

}  // namespace tensoracle::core::compare
