// What a caller declared about the tensors, checked against a network or an engine.
#pragma once

#include "signature/signature.hpp"

namespace tensoracle::core {

// `io` is null or {name: {"dtype"?: text, "shape"?: [size or -1...]}}. It lists every output; inputs are
// optional.
void validate_declared_io(const Json& io);
void check_declared_io(const Json& io, const std::vector<TensorSpec>& tensors);

// Every ranged input and shape tensor must be declared. A fixed one may be.
void check_declared_inputs(const std::vector<Profile>& profiles, const std::vector<TensorSpec>& tensors);

// Whether `shape` has the rank of `pattern`, and its sizes wherever `pattern` is not -1.
bool fits(const Shape& shape, const Shape& pattern);

}  // namespace tensoracle::core
