// Proves that an engine computes each row of a batch alone, so that the rows of several callers may be
// joined.
#pragma once

#include "execution/loaded_engine.hpp"

namespace tensoracle::core {

// The rows are the first axis of the inputs `batched`, and of every output. Gives how they affect each other,
// or "" if they do not. Where the build has asked the source, which is exact, its verdict stands. Otherwise
// rows are run together and apart, unless a verdict is stored.
std::string how_rows_mix(const std::shared_ptr<LoadedEngine>& engine,
                         const std::shared_ptr<const tensoracle_signature>& signature,
                         const std::vector<size_t>& batched);

}  // namespace tensoracle::core
