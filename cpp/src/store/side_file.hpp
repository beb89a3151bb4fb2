// Files that only save work: compiled kernels, timings, verdicts. Losing one is never an error.
#pragma once

#include <optional>
#include <string>

#include "store/engine_file.hpp"

namespace tensoracle::core {

// Empty if the file is missing, unreadable or damaged. A damaged one is reported, and removed if `removable`.
std::optional<EngineFile> read_side_file(const std::string& path, const char* kind, bool removable);

// `facts` join the header. The folder must exist. False, with a line in the log, if the file could not be
// written.
bool write_side_file(const std::string& path, const char* kind, Json facts, std::string_view data);

}  // namespace tensoracle::core
