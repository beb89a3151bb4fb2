// Measures how far a candidate tensor is from a reference. The fields are described in c/compare.h.
#pragma once

#include <vector>

#include "tensoracle/base.hpp"
#include "tensoracle/c/compare.h"

namespace tensoracle {

using comparison = tensoracle_comparison;

struct compare_operand : tensoracle_compare_operand {
  // Dense host memory, until other fields are set.
  compare_operand(const void* elements, tensoracle_dtype type) : tensoracle_compare_operand{} {
    struct_size = sizeof(tensoracle_compare_operand);
    data = elements;
    dtype = type;
  }
};

struct compare_options : tensoracle_compare_options {
  compare_options() : tensoracle_compare_options{} { struct_size = sizeof(tensoracle_compare_options); }
  compare_options(double absolute_tolerance, double relative_tolerance) : compare_options() {
    atol = absolute_tolerance;
    rtol = relative_tolerance;
    has_tolerance = 1;
  }
};

// Throws for an empty shape, tensors of different kinds, or a negative or non-finite tolerance.
inline comparison compare_outputs(const compare_operand& candidate, const compare_operand& reference,
                                  const std::vector<int64_t>& shape, const compare_options& options = {}) {
  comparison result{};
  result.struct_size = sizeof result;
  detail::call(tensoracle_compare, &candidate, &reference, shape.data(), shape.size(), &options, &result);
  return result;
}

}  // namespace tensoracle
