// A large made-up input, stored as a seed and a small pool of values.
//
//   element i = pool[(high 32 bits of splitmix64(seed, i)) * pool size >> 32]
//
// splitmix64(seed, i) is output i, from 0, of SplitMix64 with that seed. So every machine draws the same
// tensor, and its rows do not repeat.
#pragma once

#include <string>

#include "tensor/shape.hpp"

namespace tensoracle::core {

// Throws unless `pool` holds at least one whole element.
std::string drawn_tensor(std::string_view pool, tensoracle_dtype dtype, const Shape& shape, uint64_t seed);

}  // namespace tensoracle::core
