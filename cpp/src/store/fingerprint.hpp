// The record of a network that an entry keeps, to catch a graph that changed without a new version.
#pragma once

#include <string>

#include "abi/json.hpp"

namespace tensoracle::core {

// Where two networks first differ; empty if they do not. Each is {"tensors": [...], "layers": [{field:
// text}...]}. A field that only one side has is skipped, since Python and C++ can read different properties
// of a layer.
std::string first_network_difference(const Json& stored, const Json& current);

}  // namespace tensoracle::core
