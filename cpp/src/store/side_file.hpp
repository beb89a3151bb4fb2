// Files that only save work: compiled kernels, timings, verdicts. Losing one is never an error.
#pragma once

#include <optional>
#include <string>

#include "store/engine_file.hpp"
#include "tensoracle/c/store.h"

struct tensoracle_blob {
  tensoracle::core::EngineFile file;
  std::string_view bytes;
};

namespace tensoracle::core {

// Empty if the file is missing, unreadable or damaged. A damaged one is reported, and removed if `removable`.
std::optional<EngineFile> read_side_file(const std::string& path, const char* kind, bool removable);

// `facts` join the header. The folder must exist. False, with a line in the log, if the file could not be
// written.
bool write_side_file(const std::string& path, const char* kind, Json facts, std::string_view data);

// Null for an empty `file`.
tensoracle_blob* make_blob(std::optional<EngineFile> file);

}  // namespace tensoracle::core
