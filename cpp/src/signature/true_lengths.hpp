// Outputs whose size depends on the data. The engine gives each at an upper bound, with its true elements
// packed at the start, and gives the true size of each such axis as an output of its own: a "length".
#pragma once

#include "signature/signature.hpp"

namespace tensoracle::core {

// Marks the tensors that are lengths. Throws unless each is an output of one int64, for an axis that exists.
void mark_lengths(std::vector<TensorSpec>& tensors);

// `tensors` holds every tensor of a finished call, with the lengths on the host. Gives each output its true
// shape. Throws TENSORACLE_EXECUTION_FAILED for a length that is past its bound.
void trim_to_lengths(const tensoracle_signature& signature, std::vector<tensoracle_binding>& tensors);

}  // namespace tensoracle::core
