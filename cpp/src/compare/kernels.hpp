// The inner loop of a floating comparison. It checks nothing: a non-finite element, an overflow or an
// underflow shows in the sums, and the caller then takes that block again with more care.
#pragma once

#include "tensoracle/c/dtype.h"

namespace tensoracle::core::compare {

// A kernel's `count` is a multiple of this.
inline constexpr size_t kLanes = 8;

template <class Real>
struct Sums {
  Real error_squares = 0, candidate_squares = 0, reference_squares = 0, products = 0, max_error = 0;
  int64_t outside = 0;
};

using Kernel = Sums<double> (*)(const void* candidate, const void* reference, size_t count, double atol,
                                double rtol);

// For float64 on both sides, on any CPU.
Sums<double> portable_kernel(const void* candidate, const void* reference, size_t count, double atol,
                             double rtol);

// This CPU's vector kernel for the two types, or null if there is none.
Kernel vector_kernel(tensoracle_dtype candidate, tensoracle_dtype reference);

}  // namespace tensoracle::core::compare
