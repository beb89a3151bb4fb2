// The inner loops of a floating comparison. They check no range: an overflow or an underflow shows in the
// sums, and the caller then takes that block again with more care.
#pragma once

#include "tensoracle/c/dtype.h"

namespace tensoracle::core::compare {

// A kernel's `count` is a multiple of this.
inline constexpr size_t kLanes = 8;

template <class Real>
struct Sums {
  Real error_squares = 0, candidate_squares = 0, reference_squares = 0, products = 0, max_error = 0;
  int64_t outside = 0, candidate_nonfinite = 0, reference_nonfinite = 0, matching_nonfinite = 0;
};

using Kernel = Sums<double> (*)(const void* candidate, const void* reference, size_t count, double atol,
                                double rtol);

struct Kernels {
  Kernel plain;    // faster, but a non-finite element makes error_squares non-finite and the rest meaningless
  Kernel masking;  // counts the pairs with a non-finite element, and leaves them out of the sums
};

// For float64 on both sides, on any CPU.
const Kernels* portable_kernels();

// This CPU's vector kernels for the two types, or null if there are none.
const Kernels* vector_kernels(tensoracle_dtype candidate, tensoracle_dtype reference);

}  // namespace tensoracle::core::compare
