// Compares the record of a network that an entry keeps with the network that a graph defines now.
#pragma once

#include <string>

#include "identity/network.hpp"
#include "store/engine_file.hpp"

namespace tensoracle::core {

Json stored_record(const EngineFile& file, const std::string& path);

// Where two records first differ; empty if they do not. If one is of format 1, a field that only one side has
// is skipped.
std::string first_network_difference(const Json& stored, const Json& current);

// The same for a record that has the digest of every constant, as that of an entry with a version does.
std::string first_network_difference(const Json& stored, const Network& current);

// What `current` has that a record of format 1 from Python, in which no difference was found, could not hold,
// and that could change an answer. Empty if there is nothing.
std::string first_unrecorded(const Json& stored, const Network& current);

}  // namespace tensoracle::core
