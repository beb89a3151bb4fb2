// Looking through a cache for entries by name. A hit by key needs none of this.
#pragma once

#include <memory>

#include "store/entry.hpp"

namespace tensoracle::core {

// An entry of which only the header has been read.
struct Candidate {
  std::string path, key;
  Json identity;
  int64_t last_use, built;
  Json structure;
};
std::vector<Candidate> entries_named(const CacheLocation& cache, const std::string& name);

// Why there is no entry for `identity`: its differences from the nearest entry of the same name. `record` is
// that of the network whose digest is in the identity, or null.
std::string explain_miss(const CacheLocation& cache, const Json& identity, const Json& record);

// The files of the entries with this structural key, the last to be built first.
std::vector<std::string> entries_of_structure(const CacheLocation& cache, const std::string& structure);

// The one entry with this name and this start of a key (either may be empty) that `backend` can load on
// `device`. With `latest`, the last of them to be built.
std::unique_ptr<tensoracle_entry> find_entry(const CacheLocation& cache, const std::string& name,
                                             const std::string& key_prefix, bool latest,
                                             const Backend& backend, int device);

}  // namespace tensoracle::core
