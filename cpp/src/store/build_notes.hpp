// What a builder tells of its plan, for the header of the entry.
#pragma once

#include "abi/json.hpp"

namespace tensoracle::core {

// `notes`, with "log" replaced by the "activation_bytes" and "weight_bytes" that it names.
Json read_build_notes(Json notes);

}  // namespace tensoracle::core
