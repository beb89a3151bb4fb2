// Proves that the values which fill a call up to a larger shape do not reach its answer.
#pragma once

#include "execution/loaded_engine.hpp"
#include "signature/varying_axes.hpp"

namespace tensoracle::core {

// Runs a short input with and without its padding, unless a verdict is stored. `fillings` has each input's
// element. Throws TENSORACLE_INVALID_ARGUMENT, naming the output and the axis, if the answers differ.
void require_harmless_padding(const std::shared_ptr<LoadedEngine>& engine,
                              const std::shared_ptr<const tensoracle_signature>& signature,
                              const std::vector<VaryingAxis>& axes, const std::vector<uint64_t>& fillings);

}  // namespace tensoracle::core
